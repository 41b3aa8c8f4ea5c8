"""Batches balanced by class and site. Each depends on the seed and its step alone."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Literal, TypeVar

import numpy as np

from dgpath.cohort.samples import Units, starts_of
from dgpath.seeding import stream

Job = TypeVar("Job")
Result = TypeVar("Result")
Balance = Literal["classes", "sites"]

_STEPS_AT_ONCE = 50
_SHUFFLED_AT_ONCE = 1024


class BalancedSampler:
    """Chooses each step's units from the strata (a site's units of one class), each in shuffled epochs.

    Groups of strata take turns to fill a batch, and the strata of a group take turns too. Under ``classes``
    each class is a group, and under ``sites`` each site. The turns carry on from one step to the next, so
    every site has its share even where a batch is too small to hold them all. There a class takes its
    sites in a new order each round, so that any two meet. Strata that are ``proportional``, such as the bins
    of a number, take turns as often as they occur.
    """

    def __init__(
        self,
        units: Units,
        batch_size: int,
        seed: int,
        balance: Balance = "classes",
        *,
        proportional: bool = False,
    ) -> None:
        self._seed, self._size, self._sites = seed, batch_size, units.sites
        self._strata = list(units.strata())
        sites, labels = (
            np.unique([stratum[at] for stratum in self._strata], return_inverse=True)[1] for at in (0, 1)
        )
        groups = sites if balance == "sites" else np.zeros_like(sites) if proportional else labels
        turns = [len(members) if proportional else 1 for _, _, members in self._strata]
        self._is_crowded = batch_size < len(self._strata)
        self._reorders = self._is_crowded and balance == "classes" and not proportional
        rounds = [_round(np.flatnonzero(groups == group), turns) for group in range(groups.max() + 1)]
        self._turns, self._lengths = np.concatenate(rounds), np.array([len(each) for each in rounds])
        self._orders: dict[int, tuple[int, np.ndarray]] = {}
        self._batches = lru_cache(maxsize=1)(self._draw)

    def units_at(self, step: int) -> np.ndarray:
        """Indices of the step's units, ordered by site."""
        return self._batches(step // _STEPS_AT_ONCE)[step % _STEPS_AT_ONCE]

    def _draw(self, block: int) -> np.ndarray:
        """The batches of many steps, which take hardly longer to draw than one."""
        count = _STEPS_AT_ONCE * self._size
        group_draws, groups = np.divmod(np.arange(block * count, (block + 1) * count), len(self._lengths))
        rounds, turns = np.divmod(group_draws, self._lengths[groups])
        if self._is_crowded:  # The groups start at different strata, so that a batch holds a mix.
            turns = (turns + groups) % self._lengths[groups]
        if self._reorders:
            turns = self._reordered(groups, rounds, turns)
        strata, earlier, per_round = self._turns[starts_of(self._lengths)[groups] + turns].T
        draws, units = rounds * per_round + earlier, np.empty(count, np.int64)
        for stratum in np.unique(strata).tolist():
            units[strata == stratum] = self._members(stratum, draws[strata == stratum])
        batches, groups = units.reshape(-1, self._size), groups.reshape(-1, self._size)
        return np.take_along_axis(batches, np.lexsort((groups, self._sites[batches])), axis=1)

    def _reordered(self, groups: np.ndarray, rounds: np.ndarray, turns: np.ndarray) -> np.ndarray:
        """The turns under each round's own order, which the groups share as far as their lengths allow."""
        numbers, rows = np.unique(rounds, return_inverse=True)
        keys = np.stack(
            [stream(self._seed, "round", at).random(self._lengths.max()) for at in numbers.tolist()]
        )
        reordered = np.empty_like(turns)
        for group, length in enumerate(self._lengths):
            own = groups == group
            reordered[own] = keys[:, :length].argsort(1)[rows[own], turns[own]]
        return reordered

    def _members(self, stratum: int, draws: np.ndarray) -> np.ndarray:
        """The units at these ascending places of a stratum's endless series of epochs."""
        site, label, members = self._strata[stratum]
        epochs = max(1, _SHUFFLED_AT_ONCE // len(members))
        shuffles, places = np.divmod(draws, epochs * len(members))
        chosen = []
        for shuffle in np.unique(shuffles).tolist():
            if self._orders.get(stratum, (None,))[0] != shuffle:
                rng = stream(self._seed, "epoch", site, label, shuffle)
                self._orders[stratum] = shuffle, rng.permuted(np.tile(members, (epochs, 1)), axis=1).ravel()
            chosen.append(self._orders[stratum][1][places[shuffles == shuffle]])
        return np.concatenate(chosen)


def _round(strata: np.ndarray, turns: list[int]) -> np.ndarray:
    """One round of a group, with each stratum's turns evenly spaced.

    A row gives the stratum, the turns that it has had in this round, and the turns that it has in all.
    """
    rows = [(stratum, turn, turns[stratum]) for stratum in strata for turn in range(turns[stratum])]
    return np.array(sorted(rows, key=lambda row: (row[1] + 0.5) / row[2]))


def read_units(
    units: Units,
    rng: np.random.Generator,
    bag_size: int | None,
    *,
    augmented: bool,
    coordinates: bool = False,
) -> np.ndarray:
    """One random sample of each unit; or a random bag of each, as (N, bag, D) padded with zeros.

    With ``coordinates``, each row of a bag ends in its x and y. The array is new, so it may be changed.
    """
    if bag_size is None:
        return _read_views(units, units.starts + rng.integers(units.counts), rng, augmented)
    sizes = np.minimum(units.counts, bag_size)
    offsets = [
        np.sort(rng.choice(count, bag_size, replace=False)) if count > bag_size else np.arange(count)
        for count in units.counts.tolist()
    ]
    positions = np.repeat(units.starts, sizes) + np.concatenate(offsets)
    rows = _read_views(units, positions, rng, augmented)
    if coordinates:
        rows = np.hstack([rows, units.views[0].coordinates(positions)])
    if (sizes == sizes[0]).all():
        return rows.reshape(len(units), -1, rows.shape[1])
    bags = np.zeros((len(units), sizes.max(), rows.shape[1]), rows.dtype)
    bags[np.arange(sizes.max()) < sizes[:, None]] = rows
    return bags


def _read_views(units: Units, positions: np.ndarray, rng: np.random.Generator, augmented: bool) -> np.ndarray:
    if not augmented or len(units.views) == 1:
        return units.views[0].read(positions)
    views = rng.integers(len(units.views), size=len(positions))
    pieces = [units.views[view].read(positions[views == view]) for view in np.unique(views)]
    return np.concatenate(pieces)[np.argsort(np.argsort(views, kind="stable"))]


def prefetch(read: Callable[[Job], Result], jobs: Iterable[Job], threads: int) -> Iterator[Result]:
    """``map(read, jobs)``, computed a few jobs ahead. With no threads it is plain `map`."""
    if not threads:
        yield from map(read, jobs)
        return
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[Result]] = deque()
        for job in jobs:
            ahead.append(pool.submit(read, job))
            if len(ahead) > threads + 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
