from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dgpath.allocator import keep_freed_memory
from dgpath.cli import flags

ModelFolder = Annotated[
    Path,
    Argument(metavar="MODEL", help="A model's folder: a study's `final/<arm>`, a run's, or from `adapt`."),
]
Input = Annotated[
    str, Argument(metavar="INPUT", help="A slide, patch or feature file, a folder of them, or a manifest.")
]
ModelsMpp = Annotated[
    float | None, Option(help="Patch resolution in µm/px. Default: the model's.", rich_help_panel="Tiling")
]


def command(
    model: ModelFolder,
    data: Input,
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the table, heat maps and GeoJSON.")],
    labels: Annotated[
        str | None,
        Option(
            metavar="slide|patch|patient", help="What gets a row. Default: what the model's labels were for."
        ),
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
    """Apply a trained model: predictions, heat maps and GeoJSON for QuPath. For research, not diagnosis.

    Example: `dgpath predict study/final/erm slides/ --out predicted`
    """
    given = flags.given(**locals())
    keep_freed_memory()

    from dgpath.plugin.settings import parse_assignments
    from dgpath.prediction.run import predict

    settings = parse_assignments(given.pop("assignments", ()))
    predict(settings=settings, **given)
