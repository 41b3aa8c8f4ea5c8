"""Intervals for the difference between two arms. docs/verdict.md gives the method and how it was checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

ALPHA = 0.05
# Equal scores can differ by their rounding, which must not pass for a difference that is known exactly.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Jackknife:
    """One run's score at a site, and what it would be without each of the site's G patients."""

    score: float
    without: np.ndarray  # (G,)
    shares: np.ndarray  # (G,): each patient's weight in the score


def jackknife(hits: np.ndarray, totals: np.ndarray) -> Jackknife:
    """From right and total samples per patient and class, both (G, C). The score is the mean class recall.

    With one column for all classes, that is plain accuracy.
    """
    present = totals.any(0)
    hits, totals = hits[:, present], totals[:, present]
    remaining = totals.sum(0) - totals
    recalls = (hits.sum(0) - hits) / np.maximum(remaining, 1)
    return Jackknife(
        score=float((hits.sum(0) / totals.sum(0)).mean()),
        without=recalls.sum(1) / np.maximum((remaining > 0).sum(1), 1),
        shares=(totals / totals.sum(0)).mean(1),
    )


@dataclass(frozen=True)
class SiteDifference:
    """An arm minus its baseline at one site, with the variance that its patients and its seeds give it."""

    delta: float
    patients: int
    concentration: float  # The sum of the patients' squared weights: 1 / patients, where they weigh the same.
    patient_variance: float
    patient_freedom: float
    seed_deviations: dict[int, float]  # Scaled so that their squares sum to the variance from seeds.
    overlap: float  # The variance that both count: patients whose result changes from seed to seed.


def site_difference(pairs: Mapping[int, tuple[Jackknife, Jackknife]]) -> SiteDifference:
    """From the runs of (arm, baseline) by seed."""
    deltas = np.array([arm.score - baseline.score for arm, baseline in pairs.values()])
    without = np.array([arm.without - baseline.without for arm, baseline in pairs.values()])
    for differences in (deltas, without):
        differences[np.abs(differences) < _ROUNDING] = 0
    shares = next(iter(pairs.values()))[0].shares
    seeds, patients = without.shape
    delta = float(deltas.mean())
    influence = (without - without.mean(1, keepdims=True)) * np.sqrt((patients - 1) / patients)
    seed_scale = max(seeds * (seeds - 1), 1)
    # As in McNemar's test, the spread is taken around no difference. Otherwise three patients who happen to
    # agree would give an interval of no width.
    patient_variance = (influence.mean(0) ** 2).sum() + delta**2 * (shares**2).sum()
    # Where a few patients carry a rare class, the variance is known only as well as those few allow.
    effective_patients = (shares**2).sum() ** 2 / (shares**4).sum()
    return SiteDifference(
        delta=delta,
        patients=patients,
        concentration=float((shares**2).sum()),
        patient_variance=float(patient_variance) if patients > 1 else 0.0,
        patient_freedom=max(float(effective_patients) - 1, 1.0),
        seed_deviations=dict(zip(pairs, (deltas - delta) / np.sqrt(seed_scale), strict=True)),
        overlap=float(((influence - influence.mean(0)) ** 2).sum() / seed_scale),
    )


def these_sites_margin(sites: Sequence[SiteDifference], alpha: float) -> float | None:
    """Half the width of the interval for the mean over these very sites; None without patients."""
    if any(site.patients == 1 for site in sites):
        return None
    from_patients = np.array([site.patient_variance for site in sites])
    from_seeds = _seed_variance(sites)
    variance = from_patients.sum() + from_seeds
    if variance == 0:
        # No patient tells the arms apart. This is the largest share of such patients that so many could miss.
        return 1 - (alpha / 2) ** (sum(site.concentration for site in sites) / len(sites) ** 2)
    # Satterthwaite's degrees of freedom. The patients pin down the overlap; the rest hangs on a few seeds.
    seeds_alone = max(from_seeds - sum(site.overlap for site in sites), 0)
    seed_freedom = max(np.mean([len(site.seed_deviations) for site in sites]) - 1, 1)
    patient_freedom = np.array([site.patient_freedom for site in sites])
    doubt = (from_patients**2 / patient_freedom).sum() + seeds_alone**2 / seed_freedom
    freedom = variance**2 / doubt if doubt else patient_freedom.sum()
    return float(_quantile(freedom, alpha) * np.sqrt(variance) / len(sites))


def new_site_margin(sites: Sequence[SiteDifference], alpha: float) -> float | None:
    """Half the width of the t-interval over the sites' differences; None where nothing varies to go by."""
    if len(sites) < 2:
        return None
    deltas = np.array([site.delta for site in sites])
    spread = deltas.std(ddof=1) if np.ptp(deltas) > _ROUNDING else abs(deltas[0])  # A tie is not certainty.
    # Sites can agree by luck, or through a seed that was lucky at all of them. But we cannot know more about
    # other sites than about these.
    error = max(spread / np.sqrt(len(sites)), np.sqrt(_seed_variance(sites)) / len(sites))
    margin = float(_quantile(len(sites) - 1, alpha) * error)
    return max(margin, these_sites_margin(sites, alpha) or 0.0) or None


def _seed_variance(sites: Sequence[SiteDifference]) -> float:
    """What seeds add to the variance of the sum of the sites' differences."""
    seeds = sorted({seed for site in sites for seed in site.seed_deviations})
    deviations = np.array([[site.seed_deviations.get(seed, 0.0) for seed in seeds] for site in sites])
    # A seed's luck may be its own in each fold, or common to all. Take whichever gives more.
    return float(max((deviations**2).sum(), (deviations.sum(0) ** 2).sum()))


def _quantile(freedom: float, alpha: float) -> float:
    return float(stdtrit(freedom, 1 - alpha / 2))
