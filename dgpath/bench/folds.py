"""What a fold's source sites settle: its classes, its patch size and its splits."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from dgpath.bench.options import PAPER, StudyOptions
from dgpath.bench.prepared import Prepared
from dgpath.data.cleaning import spelling_key
from dgpath.data.patch_files import common_size
from dgpath.data.splits import DROPPED, HOLDOUT, TRAIN, VALIDATION, groups_of, split_fold
from dgpath.errors import InputError, unknown_name
from dgpath.training.backbone import Backbone
from dgpath.training.card import Geometry


@dataclass(frozen=True)
class Fold:
    """``sites`` are those with training data. ``splits`` has a row for each site, group and side."""

    holdout: str | None
    seed: int
    shares: tuple[float, float]
    classes: list[str]
    sites: list[str]
    geometry: Geometry | None
    mpp: float | None
    has_validation: bool
    splits: pd.DataFrame

    @property
    def title(self) -> str:
        return f"With {self.holdout} held out" if self.holdout else "With all sites"


def choose_holdouts(sites: list[str], wanted: list[str]) -> list[str]:
    if len(sites) < 2:
        raise InputError(
            f"The data has one site ({sites[0]}), so none can be held out. Add sites, or name the column "
            "that holds the hospital with --site-column."
        )
    spellings = {spelling_key(site): site for site in sites} | {site: site for site in sites}
    chosen = set()
    for name in wanted:
        site = spellings.get(name) or spellings.get(spelling_key(name))
        if site is None:
            raise unknown_name("site", name, sites)
        chosen.add(site)
    return sorted(chosen) or sites


def make_fold(
    cohort: Prepared,
    holdout: str | None,
    seed: int,
    options: StudyOptions,
    backbone: Backbone | None,
    tile_size: int,
) -> Fold:
    items = cohort.items
    shares = options.validation_share, options.test_share if holdout else 0.0
    sides = split_fold(items, holdout, seed, shares)
    is_source = (sides != HOLDOUT) & (sides != DROPPED)
    geometry = None
    if backbone and is_source.any():
        size = (
            tile_size if cohort.kind == "slides" else common_size(items["path"][is_source].to_numpy(object))
        )
        geometry = make_geometry(size, options, backbone)
    mpps = items["mpp"][is_source].dropna()
    groups = groups_of(items)
    splits = pd.DataFrame({"site": items["site"], "group": groups, "split": sides.copy()})
    splits.loc[is_source & (groups == ""), "split"] = "by patch"
    return Fold(
        holdout,
        seed,
        shares,
        sorted(items["label"][is_source].unique(), key=lambda name: (name.casefold(), name)),
        sorted(items["site"][sides == TRAIN].unique()),
        geometry,
        float(np.median(mpps)) if len(mpps) else None,
        bool((sides == VALIDATION).any()),
        splits.drop_duplicates(),
    )


def make_geometry(patch_size: int, options: StudyOptions, backbone: Backbone) -> Geometry:
    if options.crop and options.crop > patch_size:
        raise InputError(f"--crop {options.crop} is larger than the patches ({patch_size} px). Lower it.")
    is_papers = options.preset == "paper" and backbone.name == PAPER["backbone"]
    size = options.input_size or backbone.fixed_size or options.crop or patch_size
    if is_papers and not options.input_size:
        size = PAPER["tile.size"]
    if backbone.fixed_size not in (None, size):
        raise InputError(
            f"This backbone takes only {backbone.fixed_size} px, not {size}. Leave out --input-size."
        )
    if size < backbone.min_size:
        raise InputError(
            f"{backbone.name} needs at least {backbone.min_size} px, not {size}. "
            f"Pass --input-size {backbone.min_size}."
        )
    return Geometry(patch_size, options.crop, size)
