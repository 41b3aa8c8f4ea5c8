"""Flags that a command hands on to its Python call, and those that several commands share."""

from collections.abc import Callable, Mapping
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option


def flag(
    name: str, kind: Any, metavar: str | None, help: str, panel: str | None = None, *, keyword: str = ""
) -> Parameter:
    """An optional flag, for `taking`. By default its ``keyword`` is its name, as in ``max_patches``."""
    # Without a metavar, typer would show <bool> beside a switch, as if it took a value.
    option = Option(name, metavar=metavar or "", help=help, rich_help_panel=panel)
    keyword = keyword or name.removeprefix("--").replace("-", "_")
    return Parameter(keyword, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option])


def taking(*flags: Parameter) -> Callable[[Any], Any]:
    """Show typer ``flags`` in place of a command's ``**values``. Of two with one name, the later counts."""

    def declare(command: Any) -> Any:
        *own, _values = signature(command).parameters.values()
        parameters = {each.name: each for each in (*own, *flags)}
        command.__signature__ = signature(command).replace(parameters=list(parameters.values()))
        command.__annotations__ = {name: each.annotation for name, each in parameters.items()}
        return command

    return declare


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """The flags that the user gave, as keywords of a Python call."""
    keywords = {name: value for name, value in values.items() if value is not None}
    if "settings" in keywords:
        from dgpath.plugin.settings import parse_assignments

        keywords["settings"] = parse_assignments(keywords["settings"])
    return keywords


Json = Annotated[bool, Option("--json", metavar="", help="Print JSON.")]
PLUGIN = flag(
    "--plugin", list[Path], "FILE.py", "Load the plugins in this file. Repeatable.", keyword="plugins"
)
SET = flag(
    "--set",
    list[str],
    "NAME.KEY=VALUE",
    "Set any option; `dgpath plugins` lists them. Repeatable.",
    keyword="settings",
)

PATCHES = (
    flag("--mpp", float, "X", "Patch resolution in µm/px. Default: 0.5.", "Tiling"),
    flag("--level", int, "N", "Tile this pyramid level, in place of --mpp.", "Tiling"),
    flag("--max-patches", int, "N", "Most patches per slide.", "Tiling"),
    flag(
        "--regions",
        Path,
        "PATH",
        "Tile only within annotations: QuPath's GeoJSON, ASAP's or ImageScope's XML, or a folder of them.",
        "Tiling",
    ),
)
TILING = (
    flag("--size", int, "PX", "Patch side. Default: 227.", "Tiling"),
    *PATCHES,
    flag("--sampler", str, "NAME", "How to choose a slide's patches. Default: otsu.", "Tiling"),
    flag("--strict", bool, None, "Fail if any slide fails.", "Tiling"),
)

FILES = (
    flag("--root", Path, "DIR", "Folder with the files, where the table has only their names.", "Table"),
    flag("--path-column", str, "NAME", "Column with the file.", "Table"),
    flag("--slide-column", str, "NAME", "Column with the slide's id.", "Table"),
)
PATIENTS = (
    flag("--label-column", str, "NAME", "Column with the class or number.", "Table"),
    flag("--site-column", str, "NAME", "Column with the site, such as the hospital.", "Table"),
    flag("--patient-column", str, "NAME", "Column with the patient.", "Table"),
    flag("--clinical", Path, "FILE", "A second table, joined by patient.", "Table"),
)
TABLE = (
    flag("--where", list[str], "COLUMN=A[,B...]", "Keep only these rows. Repeatable.", "Table"),
    flag("--merge", list[str], "COLUMN:NEW=A,B...", "Merge classes or sites. Repeatable.", "Table"),
    *FILES,
    flag("--features", Path, "FILE", "One file with every row's features.", "Table"),
    flag("--feature-columns", str, "GLOB", "The table's own columns of features, as in 'feat_*'.", "Table"),
    *PATIENTS,
    flag("--time-column", str, "NAME", "Column with the follow-up time.", "Table"),
    flag("--event-column", str, "NAME", "Column that marks the event.", "Table"),
)
TASK = flag("--task", str, "NAME", "classification (default), regression or survival.", "Table")

EXECUTOR = flag("--executor", str, "local|slurm", "Where jobs run. Default: local.", "Execution")
WORKERS = flag(
    "--workers", int, "N", "Jobs at a time. Default: as many as the machine can hold.", "Execution"
)
DEVICE = flag(
    "--device", str, "auto|cpu|cuda", "The default, auto, takes a GPU if there is one.", "Execution"
)
PRECISION = flag(
    "--precision", str, "auto|bf16|fp32", "The default, auto, is bf16 where faster.", "Execution"
)
CACHE = flag(
    "--cache",
    Path,
    "DIR",
    "Where patches, features and weights are kept. Default: DGPATH_CACHE, or your user's cache folder.",
    "Execution",
)

FOR_A_MODEL = (
    SET,
    PLUGIN,
    *PATCHES,
    flag("--mpp", float, "X", "Patch resolution in µm/px. Default: the model's.", "Tiling"),
    *TABLE,
    WORKERS,
    DEVICE,
    CACHE,
)
