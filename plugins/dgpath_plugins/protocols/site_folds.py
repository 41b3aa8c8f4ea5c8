from types import MappingProxyType

import numpy as np

from dgpath import Fold, InputError, Protocol, Splitter, option

_STARTS = 20
_COST_OF_A_MISSING_CLASS = 10


class SiteFolds(Protocol):
    """Whole sites in K folds with about a Kth of every class each, the same for every seed."""

    name = "site-folds"
    check_settings = MappingProxyType({"count": 3})

    count: int = option(5, "Number of folds", ge=2)
    small_sites: bool = option(True, "Put the small sites into folds too. --min-site-size turns this off")

    def folds(self, cohort: Splitter, seed: int) -> list[Fold]:
        sites = cohort.sites if self.small_sites else cohort.large_sites
        if len(sites) < self.count:
            raise InputError(
                f"--folds {self.count} needs as many sites to hold out, and there are {len(sites)}. Lower it."
            )
        sizes = cohort.rows.pivot_table("size", "site", "stratum", "sum", fill_value=0).loc[sites]
        sizes = sizes.loc[:, sizes.sum() > 0]
        places = balanced_groups((sizes / sizes.sum()).to_numpy(), self.count)
        for name, held in sizes.groupby(places).sum().items():
            if lacking := int((held == 0).sum()):
                cohort.warnings.append(f"{name} is missing from {lacking} of the {self.count} folds.")
        return [
            cohort.hold_out(list(sizes.index[places == at]), seed, f"fold{at + 1}")
            for at in range(self.count)
        ]


def balanced_groups(shares: np.ndarray, count: int) -> np.ndarray:
    """A group for each row of ``shares`` (sites, classes): the best of some local searches."""
    rng = np.random.default_rng(0)
    searches = (_improved(rng.permutation(len(shares)) % count, shares, count) for _ in range(_STARTS))
    places = min(searches, key=lambda found: found[0])[1]
    # Numbered in the order of their first sites.
    return np.argsort(np.argsort(np.unique(places, return_index=True)[1]))[places]


def _improved(places: np.ndarray, shares: np.ndarray, count: int) -> tuple[float, np.ndarray]:
    """Swap two sites, or move one, for as long as that evens out the groups."""

    def cost(totals: np.ndarray) -> np.ndarray:
        missing = totals < 1e-12
        by_class = (totals - 1 / count) ** 2 + _COST_OF_A_MISSING_CLASS * missing
        return by_class.sum(-1) + 1e6 * missing.all(-1)

    # A move is a swap with an empty site, of which each group keeps one.
    shares = np.vstack([shares, np.zeros((count, shares.shape[1]))])
    gained = shares[None] - shares[:, None]
    while True:
        groups = np.concatenate([places, np.arange(count)])
        totals = np.eye(count)[groups].T @ shares
        change = cost(totals[groups][:, None] + gained) - cost(totals)[groups][:, None]
        change = (change + change.T) * (groups[:, None] != groups)
        one, other = np.unravel_index(change.argmin(), change.shape)
        if change[one, other] > -1e-9:
            return float(cost(totals).sum()), places
        groups[[one, other]] = groups[[other, one]]
        places = groups[:-count]
