"""`dgpath adapt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dgpath.allocator import keep_freed_memory
from dgpath.cli import flags
from dgpath.cli.predict import ModelFolder, ModelsMpp


def command(
    model: ModelFolder,
    data: Annotated[
        str,
        Argument(metavar="LABELLED", help="`to_label.csv` from `check-site`, filled in, or any manifest."),
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the new model.")],
    adapter: Annotated[
        str | None,
        Option(metavar="NAME", help="How to adapt; `dgpath plugins` lists the ways. Default: anchored."),
    ] = None,
    assignments: flags.Set = None,
    plugins: flags.PluginFiles = None,
    mpp: ModelsMpp = None,
    level: flags.Level = None,
    max_patches: flags.MaxPatches = None,
    regions: flags.Regions = None,
    path_column: flags.PathColumn = None,
    label_column: flags.LabelColumn = None,
    site_column: flags.SiteColumn = None,
    patient_column: flags.PatientColumn = None,
    slide_column: flags.SlideColumn = None,
    time_column: flags.TimeColumn = None,
    event_column: flags.EventColumn = None,
    clinical: flags.Clinical = None,
    where: flags.Where = None,
    merge: flags.Merge = None,
    root: flags.Root = None,
    workers: flags.Workers = None,
    device: flags.Device = None,
    cache: flags.Cache = None,
) -> None:
    """Make a new model for one site, from a few of its labelled patients. The original stays as it is.

    Example: `dgpath adapt study/final/erm check/to_label.csv --out adapted`
    """
    given = flags.given(**locals())
    keep_freed_memory()

    from dgpath.plugin.settings import parse_assignments
    from dgpath.receiving.adapt import adapt

    adapt(settings=parse_assignments(given.pop("assignments", ())), **given)
