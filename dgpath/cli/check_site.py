"""`dgpath check-site`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from dgpath.allocator import keep_freed_memory
from dgpath.cli import flags
from dgpath.cli.predict import Input, ModelFolder, ModelsMpp


def command(
    model: ModelFolder,
    data: Input,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the report and `to_label.csv`.")],
    suggest: Annotated[
        int | None, Option(metavar="N", help="Patients to suggest for labelling. Default: 10.")
    ] = None,
    assignments: flags.Set = None,
    plugins: flags.PluginFiles = None,
    mpp: ModelsMpp = None,
    level: flags.Level = None,
    max_patches: flags.MaxPatches = None,
    regions: flags.Regions = None,
    path_column: flags.PathColumn = None,
    site_column: flags.SiteColumn = None,
    patient_column: flags.PatientColumn = None,
    slide_column: flags.SlideColumn = None,
    clinical: flags.Clinical = None,
    where: flags.Where = None,
    root: flags.Root = None,
    workers: flags.Workers = None,
    device: flags.Device = None,
    cache: flags.Cache = None,
) -> None:
    """Say which of a new site's slides are unfamiliar to a model, and whom to label. Needs no labels.

    Example: `dgpath check-site study/final/erm ours.csv --out check`
    """
    given = flags.given(**locals())
    keep_freed_memory()

    from dgpath.plugin.settings import parse_assignments
    from dgpath.receiving.check import check_site

    check_site(settings=parse_assignments(given.pop("assignments", ())), **given)
