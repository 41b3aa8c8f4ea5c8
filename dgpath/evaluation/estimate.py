"""The mean of runs over seeds and sites, with the variance that patients, seeds and sites give it."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from dgpath.evaluation.jackknife import ROUNDING, Jackknife

# Runs by held-out site and then by seed: of one arm, or the differences between two.
Runs = Mapping[str, Mapping[int, Jackknife]]
# A site and a part of the metric, such as a class.
Cell = tuple[str, Hashable]


@dataclass(frozen=True)
class SiteTerm:
    """What one site adds to the mean. Variances and weights are on the scale of the mean."""

    weight: float
    patients: int
    concentration: float  # The sum of the patients' squared weights.
    sample_concentration: float
    patient_variance: float
    patient_freedom: float
    # By seed and fold. Scaled so that their squares sum to the variance from seeds.
    seed_deviations: dict[tuple[int, Hashable], float]
    overlap: float  # The variance that both count: patients whose result changes from seed to seed.
    residual: float  # Its distance from the other sites. The squares sum to the variance between sites.


@dataclass(frozen=True)
class Estimate:
    value: float
    sites: dict[str, SiteTerm]


def cell_weights(weights: Mapping[Cell, float]) -> dict[Cell, float]:
    """Each cell's weight in the mean: parts weigh the same, and share their weight out among their sites."""
    totals: dict[Hashable, float] = defaultdict(float)
    for (_, part), weight in weights.items():
        totals[part] += weight
    return {cell: weight / totals[cell[1]] / len(totals) for cell, weight in weights.items()}


def estimate(runs: Runs, *, is_difference: bool = False) -> Estimate | None:
    """Average each part over seeds, then over the sites that have it, then the parts. None without any."""
    cells = defaultdict(list)
    for site, seeds in runs.items():
        for run in seeds.values():
            for key, part in run.parts.items():
                cells[site, key].append(part)
    if not cells:
        return None
    values = {cell: fmean(part.value for part in parts) for cell, parts in cells.items()}
    weights = cell_weights({cell: fmean(part.weight for part in parts) for cell, parts in cells.items()})
    residuals = _residuals(values, weights)
    terms = {}
    for site, seeds in runs.items():
        if scored := {seed: run for seed, run in seeds.items() if run.parts}:
            own = {
                key: _Cell(values[site, key], weights[site, key], len(cells[site, key]))
                for run in scored.values()
                for key in run.parts
            }
            terms[site] = _site_term(scored, own, residuals[site], is_difference)
    return Estimate(float(_exact(sum(weights[cell] * value for cell, value in values.items()))), terms)


@dataclass(frozen=True)
class _Cell:
    value: float
    weight: float
    seeds: int


def _residuals(values: Mapping[Cell, float], weights: Mapping[Cell, float]) -> dict[str, float]:
    means: dict[Hashable, float] = defaultdict(float)
    parts = len({part for _, part in values})
    for cell, value in values.items():
        means[cell[1]] += weights[cell] * parts * value
    residuals: dict[str, float] = defaultdict(float)
    for (site, part), value in values.items():
        others = 1 - weights[site, part] * parts
        # A part that only one site has could be anything elsewhere, so all of it counts as that site's own.
        distance = (value - means[part]) / np.sqrt(others) if others > ROUNDING else value
        residuals[site] += weights[site, part] * distance
    return residuals


def _site_term(
    runs: Mapping[int, Jackknife], cells: Mapping[Hashable, _Cell], residual: float, is_difference: bool
) -> SiteTerm:
    patients = np.unique(np.concatenate([run.patients for run in runs.values()]))
    seeds, count = len(runs), len(patients)
    influence, shares, deviations = np.zeros((seeds, count)), np.zeros(count), np.zeros(seeds)
    sample_concentration, of_pairs = 0.0, False
    for at, run in enumerate(runs.values()):
        positions = patients.searchsorted(run.patients)
        for key, part in run.parts.items():
            cell, members = cells[key], positions[part.members]
            weight = cell.weight / cell.seeds
            influence[at, members] += weight * seeds * part.influence
            shares[members] += weight * part.shares
            deviations[at] += weight * seeds * (part.value - cell.value)
            sample_concentration += weight * cell.weight * part.sample_concentration
            of_pairs = part.of_pairs
    if count > 1:
        influence = (influence - influence.mean(1, keepdims=True)) * np.sqrt((count - 1) / count)
    influence = _exact(influence)
    weight, concentration = float(shares.sum()), float((shares**2).sum())
    variance = float((influence.mean(0) ** 2).sum())
    if is_difference:
        # As in McNemar's test, the spread is taken around no difference. Otherwise three patients who happen
        # to agree would give an interval of no width. For pairs that is only a floor under DeLong's variance.
        delta = _exact(sum(cell.weight * cell.value for cell in cells.values())) / weight
        around_zero = float(delta**2 * concentration)
        variance = max(variance, around_zero) if of_pairs or count == 1 else variance + around_zero
    seed_scale = max(seeds * (seeds - 1), 1)
    names = [(seed, run.fold) for seed, run in runs.items()]
    return SiteTerm(
        weight=weight,
        patients=count,
        concentration=concentration,
        sample_concentration=sample_concentration,
        patient_variance=variance,
        # Where a few patients carry a rare class, the variance is known only as well as those few allow.
        patient_freedom=max(concentration**2 / float((shares**4).sum()) - 1, 1.0),
        seed_deviations=dict(zip(names, (_exact(deviations) / np.sqrt(seed_scale)).tolist(), strict=True)),
        overlap=float(((influence - influence.mean(0)) ** 2).sum() / seed_scale),
        residual=float(_exact(residual)),
    )


def _exact(values: np.ndarray | float) -> np.ndarray:
    return np.where(np.abs(values) < ROUNDING, 0.0, values)
