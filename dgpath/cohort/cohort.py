"""The cohort: who, where and which label. Every kind of input becomes one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from dgpath.cohort.patients import patients_of
from dgpath.cohort.targets import TARGETS
from dgpath.messages import Notice, counted
from dgpath.tables.titles import no_column, titles_for

ItemKind = Literal["slides", "patches", "features"]
LabelLevel = Literal["slide", "patch"]
TaskName = Literal["classification", "regression", "survival"]


@dataclass(frozen=True)
class LeftOut:
    """How many rows were left out for one ``reason``, and how many patients had no other row."""

    reason: str
    rows: int
    patients: int


@dataclass
class Cohort:
    """One row per item: a slide, a patch file, or a file of one slide's features.

    ``items`` has these columns, all text but the last, with ``""`` (or NaN) where unknown:

    - ``id``: unique; a slide's id, or a patch's path as the user gave it
    - ``path``: absolute
    - ``site``, ``label``: never empty, except in data to predict on
    - ``patient``, ``slide``: a slide's id is unique across sites, and is a slide or feature file's ``id``
    - ``mpp``: µm per pixel, where the user stated it

    Under the ``task`` regression, ``label`` is a float. Under survival it is ``""``, beside ``time``
    (a float) and ``event`` (0 or 1).

    ``covariates`` holds the other columns of the user's tables as text, ``""`` where missing, with the index
    of ``items``. When ``items`` is replaced, the covariates follow its rows. ``titles`` says what those
    tables call the columns of ``items``.

    An optional ``split`` column (``train``, ``validation`` or ``test``) replaces the random split.
    ``settings`` are the study settings that suit this data, as in a study file; the user's own come first.
    ``left_out`` counts the rows of the user's table that are not among ``items``, and names nobody.
    ``feature_titles`` name the columns that gave the features, where a table's own did.
    """

    name: str
    kind: ItemKind
    items: pd.DataFrame
    warnings: list[str] = field(default_factory=list)
    synthetic: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)
    task: str = "classification"
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame)
    titles: Mapping[str, str] = field(default_factory=dict)
    left_out: list[LeftOut] = field(default_factory=list)
    feature_titles: Sequence[str] = ()
    # The covariates and the items that they were last lined up with, which `dataclasses.replace` carries on.
    _lined_up: tuple[pd.DataFrame, pd.DataFrame] | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        self._line_up()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("items", "covariates") and "_lined_up" in vars(self):
            self._line_up()

    def _line_up(self) -> None:
        items, covariates = self.items, self.covariates
        if not isinstance(items, pd.DataFrame):  # `dgpath check-plugin` says what is wrong with it.
            return
        if covariates.columns.empty:
            covariates = pd.DataFrame(index=items.index)
        elif self._lined_up and self._lined_up[0] is covariates:
            covariates = _follow(covariates, self._lined_up[1], items)
        elif not covariates.index.equals(items.index):
            covariates = covariates.reindex(items.index, fill_value="")
        vars(self).update(covariates=covariates, _lined_up=(covariates, items))

    def column(self, name: str) -> pd.Series:
        """The covariate or column of ``items`` called ``name``, whatever its letter case and punctuation.

        The user's own titles come first: with ``--label-column age``, ``label`` is still the table's column
        of that name. Raises `InputError`, listing the columns, if there is none.
        """
        if (found := self.find_column(name)) is None:
            raise no_column(name, self.column_names)
        is_covariate, title = found
        return (self.covariates if is_covariate else self.items)[title]

    def find_column(self, name: str) -> tuple[bool, str] | None:
        """Whether the `column` called ``name`` is a covariate, and its title there. None if there is none."""
        places = [
            *((title, True, title) for title in self.covariates),
            *((title, False, role) for role, title in self.titles.items() if role in self.items),
            *((role, False, role) for role in self.items),
        ]
        titles = titles_for(name, (str(place[0]) for place in places))
        fitting = [place for place in places if str(place[0]) in titles]
        # The one that is spelt as asked comes first.
        fitting.sort(key=lambda place: str(place[0]).casefold() != name.strip().casefold())
        return fitting[0][1:] if fitting else None

    @property
    def column_names(self) -> list[str]:
        """What `column` finds."""
        roles = [role for role in self.items if role not in ("id", "missing") and str(role)[0] != "_"]
        own = [self.titles.get(role, role) for role in roles]
        return list(dict.fromkeys(map(str, [*own, *self.covariates])))

    @property
    def sites(self) -> list[str]:
        return sorted(self.items["site"].unique())

    @property
    def classes(self) -> list[str]:
        return sorted(self.items["label"].unique())

    @property
    def label_level(self) -> LabelLevel:
        """Labels count as per slide when every slide is known and none mixes labels."""
        slides = self.items["slide"]
        if (slides == "").any():
            return "patch"
        truth = self.items.groupby("slide")[list(TARGETS[self.task].columns)]
        return "patch" if (truth.nunique() > 1).any(axis=None) else "slide"


def leave_out(cohort: Cohort, unwanted: np.ndarray | pd.Series, reason: str, details: str = "") -> Cohort:
    """``cohort`` without the ``unwanted`` rows, which are counted. The rest keep their index.

    With ``details``, which may name patients and files, the user is also warned.
    """
    unwanted, items = np.asarray(unwanted), cohort.items
    if not unwanted.any():
        return cohort
    # After a join, a row of the manifest is repeated for each of its patient's rows in the clinical table.
    rows = items.index.nunique() - items.index[~unwanted].nunique()
    people = patients_of(items)
    patients = people.nunique() - people[~unwanted].nunique()
    notice = Notice(f"Left out {counted(rows, 'row')}: {reason}.", details)
    return replace(
        cohort,
        items=items[~unwanted],
        covariates=cohort.covariates[~unwanted],
        left_out=[*cohort.left_out, LeftOut(reason, rows, patients)] if rows else cohort.left_out,
        warnings=[*cohort.warnings, notice] if rows and details else cohort.warnings,
    )


def _follow(covariates: pd.DataFrame, old: pd.DataFrame, new: pd.DataFrame) -> pd.DataFrame:
    """The ``covariates`` of the rows ``old``, for the rows ``new``, which may have been renumbered."""
    for key in ("path", "id") if old.index.equals(covariates.index) else ():
        if key in old and key in new:
            if old is new or old[key].equals(new[key]):
                return covariates
            known = pd.Index(old[key])
            # Paths may have been rewritten, which leaves the ids. Rows with new ids were added.
            if known.is_unique and (all if key == "path" else any)(
                (places := known.get_indexer(new[key])) >= 0
            ):
                return covariates.reset_index(drop=True).reindex(places, fill_value="").set_axis(new.index)
    return covariates.reindex(new.index, fill_value="")


def counted_items(count: int, kind: ItemKind) -> str:
    """It speaks of slides and not of files, since features may come from one array."""
    items = counted(count, "patch" if kind == "patches" else "slide")
    return f"features of {items}" if kind == "features" else items
