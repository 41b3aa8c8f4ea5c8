"""What a cohort holds, and what in it would distort a benchmark."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from dgpath.data.cohort import Cohort, ItemKind, LabelLevel
from dgpath.data.file_checks import check_files
from dgpath.data.wording import PLACEHOLDERS, counted, some

Counts = dict[str, dict[str, int]]
_FEW_SAMPLES = 10
_FEW_GROUPS = 3
_CONFOUNDED_SHARE = 0.25  # Of the way from chance to a perfect score.


@dataclass(frozen=True)
class Inspection:
    """A cohort in figures. Counts are by site, then by label.

    ``counts`` are rows; ``patients``, ``slides`` and ``patches`` are None where unknown. ``resolutions``
    counts slides by site, then by µm/px. ``site_only_score`` is the best balanced accuracy that the site
    alone can give.
    """

    name: str
    kind: ItemKind
    synthetic: bool
    label_level: LabelLevel
    counts: Counts
    patients: Counts | None
    slides: Counts | None
    patches: Counts | None
    resolutions: Counts
    site_only_score: float
    missing: list[str]
    warnings: list[str]


def inspect_cohort(cohort: Cohort, *, every_slide: bool = False) -> Inspection:
    """Count and check a labelled cohort. Resolutions come from 20 slides a site, unless ``every_slide``."""
    items, level = cohort.items, cohort.label_level
    # A million patches come down to a few thousand such groups, on which the rest is quick.
    groups = items.groupby(["site", "label", "patient", "slide"]).size().rename("rows").reset_index()
    rows = _by_site_and_label(groups, "rows", "sum")
    patients, slides = (
        _by_site_and_label(groups.assign(name=groups[role].mask(groups[role] == "")), "name", "nunique")
        for role in ("patient", "slide")
    )
    scored = slides if level == "slide" else rows
    site_only_score = float((scored / scored.sum()).max(axis="columns").sum() / scored.shape[1])
    files = check_files(cohort, every_slide)
    patches = rows if cohort.kind == "patches" else None
    if files.patches is not None:
        patches = _by_site_and_label(items.assign(patches=files.patches), "patches", "sum")
    warnings = [
        *cohort.warnings,
        *files.warnings,
        *_placeholder_warnings(groups),
        *_class_warnings(scored, level),
        *_confounding_warnings(scored, site_only_score),
        *_grouping_warnings(groups, cohort.kind),
    ]
    return Inspection(
        name=cohort.name,
        kind=cohort.kind,
        synthetic=cohort.synthetic,
        label_level=level,
        counts=_as_counts(rows) or {},
        patients=_as_counts(patients),
        slides=_as_counts(slides),
        patches=_as_counts(patches),
        resolutions=files.resolutions,
        site_only_score=site_only_score,
        missing=files.missing,
        warnings=warnings,
    )


def _by_site_and_label(table: pd.DataFrame, column: str, how: str) -> pd.DataFrame:
    return table.groupby(["site", "label"])[column].agg(how).unstack(fill_value=0)


def _as_counts(table: pd.DataFrame | None) -> Counts | None:
    if table is None or not table.to_numpy().any():
        return None
    return {site: {label: int(n) for label, n in row.items() if n} for site, row in table.iterrows()}


def _placeholder_warnings(groups: pd.DataFrame) -> Iterator[str]:
    for role, effect in {
        "label": "is learnt and scored as a class",
        "patient": "counts as one person",
    }.items():
        for text in groups[role].unique():
            if text.casefold() in PLACEHOLDERS:
                yield f"The {role} '{text}' {effect}. If it means that none is known, empty those cells."


def _class_warnings(scored: pd.DataFrame, unit: str) -> Iterator[str]:
    present = scored > 0
    if len(scored) < 2:
        yield "There is only one site, so none can be held out. A benchmark needs two or more."
    if scored.shape[1] < 2:
        yield "There is only one class, so there is nothing to learn. A benchmark needs two or more."
    if min(scored.shape) < 2:
        return
    is_local = present.sum() == 1
    if local := [f"'{label}' at {present[label].idxmax()}" for label in scored.columns[is_local]]:
        yield (
            f"A class is found at only one site: {some(local, 5)}. When that site is held out the model has "
            "no output for the class, so all its samples count as wrong."
        )
    if lone := list(scored.index[present.sum(axis="columns") == 1]):
        yield (
            f"A site has only one class: {some(lone, 5)}. Its balanced accuracy is that class's recall, "
            "which a constant guess can make perfect, and its AUC is undefined."
        )
    cells = scored.stack()
    shared = scored.loc[:, ~is_local].stack()
    if gaps := [f"'{label}' at {site}" for site, label in shared.index[shared == 0]]:
        yield (
            f"A class is missing at a site: {some(gaps, 5)}. That site is scored on the classes it has, "
            "so its score is not comparable with the others'."
        )
    few = cells[(cells > 0) & (cells < _FEW_SAMPLES)].sort_values(kind="stable")
    if len(few):
        listed = [f"'{label}' at {site} has {counted(n, unit)}" for (site, label), n in few.items()]
        swing = max(1 / (n * present.loc[site].sum()) for (site, _), n in few.items())
        yield (
            f"Few samples of a class: {some(listed)}. One {unit} can move a site's balanced accuracy by "
            f"{100 * swing:.0f} points."
        )


def _confounding_warnings(scored: pd.DataFrame, score: float) -> Iterator[str]:
    chance = 1 / scored.shape[1]
    if chance < 1 and score - chance >= _CONFOUNDED_SHARE * (1 - chance):
        yield (
            f"The site alone predicts the label with {score:.0%} balanced accuracy (chance is {chance:.0%}). "
            "A model can learn the site in place of the disease, which lifts validation scores but not "
            "held-out ones."
        )


def _grouping_warnings(groups: pd.DataFrame, kind: ItemKind) -> Iterator[str]:
    has_patient, has_slide = groups["patient"] != "", groups["slide"] != ""
    for lacking, what, effect in (
        (~has_patient & ~has_slide, "patient or slide", "Each patch is split alone; if some share a slide"),
        (~has_patient & has_slide, "patient", "Splits go by slide; if a patient has several slides"),
    ):
        if lacking.any():
            share = counted(groups["rows"][lacking].sum(), "patch" if kind == "patches" else "slide")
            yield (
                f"No {what} is given{'' if lacking.all() else f' for {share}'}. {effect}, validation scores "
                "are too high and intervals too narrow."
            )

    sites = groups[has_patient].drop_duplicates(["patient", "site"])
    travellers = sites[sites.duplicated("patient", keep=False)].groupby("patient")["site"].agg(", ".join)
    if len(travellers):
        yield (
            f"{counted(len(travellers), 'patient')} at two sites or more: "
            f"{some([f'{patient} ({at})' for patient, at in travellers.items()])}. They are left out of "
            "training when one of their sites is held out. If they are namesakes, change their ids."
        )

    owners = groups.assign(owner=groups["patient"].where(has_patient, "slide " + groups["slide"]))
    units = owners[has_patient | has_slide].groupby("site")["owner"].nunique()
    loose = groups[~has_patient & ~has_slide].groupby("site")["rows"].sum()
    units = units.add(loose, fill_value=0).astype(int)
    if len(small := units[units < _FEW_GROUPS]):
        listed = [f"{site} has {n}" for site, n in small.items()]
        yield (
            f"Too few patients or slides to split a site: {some(listed, 5)}. "
            "Validation there is thin or absent, and its score says little about its other patients."
        )
