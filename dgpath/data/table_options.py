"""How to read a user's table."""

from pathlib import Path

from dgpath.data.cohort import ItemKind
from dgpath.plugin.base import Configurable
from dgpath.plugin.options import option


class TableOptions(Configurable):
    """Which columns to use and where the files are. The defaults recognise the usual names."""

    name = "table"

    path_column: str | None = option(None, "Column with the file")
    label_column: str | None = option(None, "Column with the class")
    site_column: str | None = option(None, "Column with the hospital")
    patient_column: str | None = option(None, "Column with the patient")
    slide_column: str | None = option(None, "Column with the slide's id")
    clinical: Path | None = option(None, "A second table, joined by patient")
    root: Path | None = option(None, "Folder with the files, in place of the table's own")
    kind: ItemKind | None = option(
        None, "slides, patches or features. By default images over 2,048 px a side are tiled as slides"
    )
