"""Batches balanced by site and class. Each depends on the seed and its step alone."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from dgpath.data.samples import Units
from dgpath.seeding import stream

Job = TypeVar("Job")
Result = TypeVar("Result")


def balanced_size(wanted: int, num_sites: int, num_classes: int) -> int:
    """The nearest batch size that gives every site and class the same number of samples."""
    cells = num_sites * num_classes
    return cells * max(1, round(wanted / cells))


class BalancedSampler:
    """Walks through each site and class in shuffled epochs. A site that lacks a class draws its others."""

    def __init__(self, units: Units, batch_size: int, num_classes: int, seed: int) -> None:
        self._seed = seed
        self._cells: dict[int, list[tuple[int, np.ndarray]]] = {}
        for site, label, members in units.cells():
            self._cells.setdefault(site, []).append((label, members))
        self._per_site = balanced_size(batch_size, len(self._cells), num_classes) // len(self._cells)
        self._epochs: dict[tuple[int, int], tuple[int, np.ndarray]] = {}

    def units_at(self, step: int) -> np.ndarray:
        """Indices of the step's units, ordered by site."""
        chosen = []
        for site, cells in self._cells.items():
            # A site's draws go round its classes, and carry on from one step to the next.
            for draw in range(step * self._per_site, (step + 1) * self._per_site):
                position, turn = divmod(draw, len(cells))
                label, members = cells[turn]
                epoch, index = divmod(position, len(members))
                chosen.append(self._order(site, label, epoch, members)[index])
        return np.array(chosen)

    def _order(self, site: int, label: int, epoch: int, members: np.ndarray) -> np.ndarray:
        known = self._epochs.get((site, label))
        if known is None or known[0] != epoch:
            order = stream(self._seed, "epoch", site, label, epoch).permutation(members)
            known = self._epochs[site, label] = epoch, order
        return known[1]


def read_units(
    units: Units, rng: np.random.Generator, bag_size: int | None, *, augmented: bool
) -> np.ndarray:
    """One random sample of each unit; or a random bag of each, as (N, bag, D) padded with zeros."""
    if bag_size is None:
        return _read_views(units, units.starts + rng.integers(units.counts), rng, augmented)
    sizes = np.minimum(units.counts, bag_size)
    offsets = [
        np.sort(rng.choice(count, size, replace=False))
        for count, size in zip(units.counts, sizes, strict=True)
    ]
    rows = _read_views(units, np.repeat(units.starts, sizes) + np.concatenate(offsets), rng, augmented)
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
