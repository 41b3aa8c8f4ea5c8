"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

Set = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="NAME.KEY=VALUE", help="Set any option; `dgpath plugins` lists them. Repeatable."
    ),
]
PluginFiles = Annotated[
    list[Path] | None,
    Option("--plugin", metavar="FILE.py", help="Load the plugins in this file. Repeatable."),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

_TILING = "Tiling"
Sampler = Annotated[str | None, Option(help="Patch sampler. Default: otsu.", rich_help_panel=_TILING)]
Size = Annotated[int | None, Option(metavar="PX", help="Patch side. Default: 227.", rich_help_panel=_TILING)]
Mpp = Annotated[
    float | None, Option(help="Patch resolution in µm/px. Default: 0.5.", rich_help_panel=_TILING)
]
Level = Annotated[
    int | None, Option(help="Tile this pyramid level, in place of --mpp.", rich_help_panel=_TILING)
]
MaxPatches = Annotated[int | None, Option(help="Most patches per slide.", rich_help_panel=_TILING)]
Regions = Annotated[
    Path | None,
    Option(
        help="QuPath GeoJSON to tile within: a file, or a folder of `<slide>.geojson`.",
        rich_help_panel=_TILING,
    ),
]
Strict = Annotated[bool, Option("--strict", help="Fail if any slide fails.", rich_help_panel=_TILING)]

_TABLE = "Table"
PathColumn = Annotated[str | None, Option(help="Column with the file.", rich_help_panel=_TABLE)]
LabelColumn = Annotated[str | None, Option(help="Column with the class or number.", rich_help_panel=_TABLE)]
SiteColumn = Annotated[str | None, Option(help="Column with the hospital.", rich_help_panel=_TABLE)]
PatientColumn = Annotated[str | None, Option(help="Column with the patient.", rich_help_panel=_TABLE)]
SlideColumn = Annotated[str | None, Option(help="Column with the slide's id.", rich_help_panel=_TABLE)]
Task = Annotated[
    str | None,
    Option(metavar="classification|regression|survival", help="What is predicted.", rich_help_panel=_TABLE),
]
TimeColumn = Annotated[str | None, Option(help="Column with the follow-up time.", rich_help_panel=_TABLE)]
EventColumn = Annotated[str | None, Option(help="Column that marks the event.", rich_help_panel=_TABLE)]
Where = Annotated[
    list[str] | None,
    Option(metavar="COLUMN=A[,B...]", help="Keep only these rows. Repeatable.", rich_help_panel=_TABLE),
]
Merge = Annotated[
    list[str] | None,
    Option(metavar="COLUMN:NEW=A,B...", help="Merge classes or sites. Repeatable.", rich_help_panel=_TABLE),
]
Clinical = Annotated[Path | None, Option(help="A second table, joined by patient.", rich_help_panel=_TABLE)]
Root = Annotated[
    Path | None,
    Option(
        help="Folder with the slides or features, where the table has only their names.",
        rich_help_panel=_TABLE,
    ),
]

_EXECUTION = "Execution"
ExecutorName = Annotated[
    str | None,
    Option(
        "--executor",
        metavar="local|slurm",
        help="Where jobs run. Default: local.",
        rich_help_panel=_EXECUTION,
    ),
]
Workers = Annotated[
    int | None, Option(help="Jobs at a time. Default: what fits.", rich_help_panel=_EXECUTION)
]
Device = Annotated[
    str | None,
    Option(metavar="auto|cpu|cuda", help="auto is cuda where there is one.", rich_help_panel=_EXECUTION),
]
Cache = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="For patches, features and weights. Default: DGPATH_CACHE or the user's.",
        rich_help_panel=_EXECUTION,
    ),
]


def given(**values: Any) -> dict[str, Any]:
    """The flags that the user gave."""
    return {name: value for name, value in values.items() if value is not None and value is not False}
