"""How to read a user's table."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from dgpath.cohort.cohort import ItemKind, TaskName
from dgpath.messages import InputError
from dgpath.plugin.base import Configurable
from dgpath.plugin.options import option


def _one_rule(value: Any) -> Any:
    """A lone ``sex=male,female`` is one rule, not a list of two."""
    return [value] if isinstance(value, str) and "=" in value and not value.startswith('["') else value


Rules = Annotated[list[str], BeforeValidator(_one_rule)]


class TableOptions(Configurable):
    """Which columns to use and where the files are. The defaults recognise the usual names."""

    name = "table"

    path_column: str | None = option(None, "Column with the file")
    label_column: str | None = option(None, "Column with the class, or the number to predict")
    site_column: str | None = option(None, "Column with the site, such as the hospital")
    patient_column: str | None = option(None, "Column with the patient")
    slide_column: str | None = option(None, "Column with the slide's id")
    clinical: Path | None = option(None, "A second table, joined by patient")
    features: Path | None = option(None, "One file with every row's features, joined by id or by position")
    feature_columns: str | None = option(None, "The table's own columns of features, such as feat_*")
    root: Path | None = option(None, "Folder with the files, in place of the table's own")
    kind: ItemKind | None = option(
        None, "slides, patches or features. By default images over 2,048 px a side are tiled as slides"
    )
    task: TaskName | None = option(
        None, "classification, regression or survival. By default the dataset's own, or classification"
    )
    time_column: str | None = option(
        None, "Column with the time to the event or last follow-up. Of A,B the first that is filled in"
    )
    event_column: str | None = option(None, "Column that says whether the event was seen")
    where: Rules = option([], "Keep only the rows with these values: COLUMN=A,B")
    merge: Rules = option([], "Give several values one name: COLUMN:NEW=A,B")
    missing_values: list[str] | None = option(
        None, "The texts that mean no value, in place of NA, [Not Available], not reported, -- and the like"
    )

    def named_columns(self, task: str) -> dict[str, str]:
        """The columns that the user named, by role."""
        roles = ("path", "slide", "patient", "label", "site", "time", "event")
        named = {role: name for role in roles if (name := getattr(self, f"{role}_column"))}
        for role in ("time", "event"):
            if role in named and task != "survival":
                raise InputError(f"--{role}-column is for survival. Add --task survival, or leave it out.")
        if "label" in named and task == "survival":
            raise InputError("Survival has no --label-column. Use --time-column and --event-column.")
        return named
