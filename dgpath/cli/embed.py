"""`dgpath embed`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dgpath.allocator import keep_freed_memory
from dgpath.cli import flags
from dgpath.cli.flags import flag
from dgpath.cli.tile import Slides, refuse_failures


@flags.taking(
    flag(
        "--weights",
        str,
        "none|PATH",
        "A weights file, a folder of LoRA weights, or none for random. Default: pretrained.",
    ),
    flag("--input-size", int, "PX", "The side that the encoder sees. Default: its own, or else --size."),
    flag("--coords", str, "px|um", "Level-0 pixels (the default) for CLAM and TRIDENT, or µm for STAMP."),
    flag("--pt-files", bool, None, "Also write pt_files/, from which CLAM trains."),
    flags.SET,
    flags.PLUGIN,
    *flags.TILING,
    flag("--size", int, "PX", "Patch side. Default: the side that the encoder sees, or 227.", "Tiling"),
    *flags.FILES,
    *flags.PATIENTS,
    flags.DEVICE,
    flags.PRECISION,
    flag("--batch-size", int, "N", "Patches in one forward pass.", "Execution"),
    flags.CACHE,
)
def command(
    slides: Slides,
    backbone: Annotated[str, Option(metavar="NAME", help="An encoder's name, hf:ORG/REPO or timm:NAME.")],
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the .h5 files and manifest.csv.")],
    **values: Any,
) -> None:
    """Turn slides into feature files for `bench`, CLAM, TRIDENT and STAMP. Run it again to resume.

    Example: `dgpath embed slides.csv --backbone uni2 --out features`
    """
    keep_freed_memory()

    from dgpath.features.embed.run import embed

    strict = values.pop("strict")
    refuse_failures(embed(slides, out, backbone=backbone, **flags.given(values)), strict)
