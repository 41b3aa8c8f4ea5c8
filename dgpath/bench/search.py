"""Random search: the recipes that one run tries."""

import random
from dataclasses import asdict
from functools import reduce
from operator import getitem

from dgpath.bench.arms import Arm, Recipe
from dgpath.plugin.options import Uniform
from dgpath.seeding import derive_seed


def draw_trials(arm: Arm, count: int, seed: int) -> list[Recipe]:
    """The arm as it is, then random draws. Arms with an option in common draw the same values for it."""
    trials = [arm.recipe]
    for trial in range(1, count):
        tree = asdict(arm.recipe)
        for (*owner, key), span in arm.ranges.items():
            options = reduce(getitem, owner, tree)
            value = span.draw(random.Random(derive_seed(seed, "search", trial, *owner, key)))
            is_whole = isinstance(span, Uniform) and isinstance(options[key], int)
            options[key] = round(value) if is_whole else value
        trials.append(Recipe(**tree))
    return trials
