from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dgpath.allocator import keep_freed_memory
from dgpath.cli import flags
from dgpath.errors import InputError


def command(
    slides: Annotated[
        list[Path], Argument(metavar="SLIDE|FOLDER|MANIFEST", help="Slides and folders, or one manifest.")
    ],
    backbone: Annotated[str, Option(metavar="NAME", help="An encoder's name, hf:ORG/REPO or timm:NAME.")],
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the .h5 files and manifest.csv.")],
    weights: Annotated[
        str | None, Option(metavar="pretrained|none|FILE", help="Its weights. Default: pretrained.")
    ] = None,
    input_size: Annotated[
        int | None, Option(metavar="PX", help="Resize patches to this. Default: the encoder's size.")
    ] = None,
    coords: Annotated[
        str | None,
        Option(metavar="px|um", help="Level-0 pixels (the default) for CLAM and TRIDENT, or µm for STAMP."),
    ] = None,
    assignments: flags.Set = None,
    plugins: flags.PluginFiles = None,
    sampler: flags.Sampler = None,
    size: Annotated[
        int | None,
        Option(
            metavar="PX", help="Patch side. Default: the encoder's size, or 227.", rich_help_panel="Tiling"
        ),
    ] = None,
    mpp: flags.Mpp = None,
    level: flags.Level = None,
    max_patches: flags.MaxPatches = None,
    regions: flags.Regions = None,
    strict: flags.Strict = False,
    path_column: flags.PathColumn = None,
    label_column: flags.LabelColumn = None,
    site_column: flags.SiteColumn = None,
    patient_column: flags.PatientColumn = None,
    slide_column: flags.SlideColumn = None,
    clinical: flags.Clinical = None,
    root: flags.Root = None,
    device: flags.Device = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="auto|bf16|fp32", help="auto is bf16 where that is faster.", rich_help_panel="Execution"
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="Patches in one forward pass.", rich_help_panel="Execution")
    ] = None,
    cache: flags.Cache = None,
) -> None:
    """Turn slides into feature files for `bench`, CLAM, TRIDENT and STAMP. Run it again to resume.

    Example: `dgpath embed slides.csv --backbone uni2 --out features`
    """
    given = flags.given(**locals())
    keep_freed_memory()

    from dgpath.embedding.run import embed
    from dgpath.plugin.settings import parse_assignments

    given.pop("strict", None)
    results = embed(settings=parse_assignments(given.pop("assignments", ())), **given)
    failed = [result for result in results if result.status == "failed"]
    if failed and (strict or len(failed) == len(results)):
        first = failed[0]
        raise InputError(
            f"{len(failed):,} of {len(results):,} slides have no features. {first.id}: {first.reason}"
        )
