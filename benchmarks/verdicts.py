"""How often is a verdict wrong, and how often is a real gain found? A seeded simulation on synthetic cohorts.

    python benchmarks/verdicts.py [--studies 400]

A sample is classified rightly when a normal variable is positive, so each arm's true score is known exactly.
"""

import argparse
from collections import defaultdict
from itertools import product

import numpy as np
from scipy.special import ndtr, ndtri

from dgpath.evaluation.intervals import ALPHA, jackknife, new_site_margin, site_difference, these_sites_margin

# Patients by class at the four sites of the hospital-agnostic learning paper.
COHORT = ((53, 31, 7), (110, 10, 33), (139, 35, 24), (13, 11, 20))
ERM_SCORE, GAIN, SITE_SPREAD = 0.80, 0.05, 0.04
# How much a run's score moves with its seed. A quarter of that variance is common to all folds of the seed.
SEED_NOISE = {"weak": 0.005, "strong": 0.03}
# Shares of a sample's variance: the patient, the patient under one arm, the patient in one run, the patch.
VARIANCE = {"slide": (0.80, 0.05, 0.15, 0.0), "patch": (0.40, 0.03, 0.07, 0.50)}
SEEDS, ARMS = (1, 3, 5), 10


def draw_runs(random, labels, noise, effects):
    """Jackknives [site][arm][seed] of arms whose true scores are ERM's plus ``effects`` (sites, arms)."""
    shape = (effects.shape[1], max(SEEDS))
    patient, by_arm, by_run, by_patch = np.sqrt(VARIANCE[labels])
    common_luck = random.normal(0, SEED_NOISE[noise] * 0.25**0.5, shape)
    sites = []
    for counts, effect in zip(COHORT, effects, strict=True):
        size = sum(counts)
        luck = common_luck + random.normal(0, SEED_NOISE[noise] * 0.75**0.5, shape)
        ease = (
            ndtri((ERM_SCORE + effect[:, None] + luck).clip(0.01, 0.99))[..., None]
            + random.normal(0, patient, size)
            + random.normal(0, by_arm, (shape[0], 1, size))
            + random.normal(0, by_run, (*shape, size))
        )
        samples = random.lognormal(4, 0.8, size).astype(int) + 1 if by_patch else np.ones(size, int)
        right = random.binomial(samples, ndtr(ease / by_patch)) if by_patch else ease > 0
        member = np.repeat(np.eye(len(counts)), counts, axis=0)
        totals = member * samples[:, None]
        sites.append([[jackknife(member * run[:, None], totals) for run in arm] for arm in right])
    return sites


def differences_and_margins(sites, margin, seeds):
    """Each arm minus ERM (arms,), and the margins (2, arms) in a study of 1 arm and of 10."""
    deltas, margins = [], []
    for arm in range(1, len(sites[0])):
        differences = [
            site_difference({seed: (site[arm][seed], site[0][seed]) for seed in range(seeds)})
            for site in sites
        ]
        deltas.append(np.mean([difference.delta for difference in differences]))
        margins.append([margin(differences, ALPHA / family) for family in (1, ARMS)])
    return np.array(deltas), np.array(margins).T


def simulate(labels, noise, studies, seed_counts=SEEDS):
    """{(seeds, arms): {question: share of studies}}."""
    random = np.random.default_rng([list(VARIANCE).index(labels), list(SEED_NOISE).index(noise)])
    outcomes = defaultdict(lambda: defaultdict(list))
    for _ in range(studies):
        # Arm 0 is ERM; arms 1 to 10 equal it; the last is really better.
        fixed = np.tile([0.0] * (ARMS + 1) + [GAIN], (len(COHORT), 1))
        varying = random.normal(0, SITE_SPREAD, (len(COHORT), ARMS + 1)) * (np.arange(ARMS + 1) > 0)
        fixed_runs, varying_runs = (draw_runs(random, labels, noise, effects) for effects in (fixed, varying))
        for seeds in seed_counts:
            alone, among_ten = outcomes[seeds, 1], outcomes[seeds, ARMS]
            for question, runs, margin in (
                ("false", fixed_runs, these_sites_margin),
                ("false_new_site", varying_runs, new_site_margin),
            ):
                deltas, margins = differences_and_margins(runs, margin, seeds)
                wrong = (abs(deltas) > margins)[:, :ARMS]
                alone[question].append(wrong[0].mean())  # Each arm with ERM is a study of one arm.
                among_ten[question].append(wrong[1].any())
                if runs is fixed_runs:
                    alone["found"].append(deltas[-1] > margins[0, -1])
                    among_ten["found"].append(deltas[-1] > margins[1, -1])
    return {key: {name: np.mean(values) for name, values in found.items()} for key, found in outcomes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", type=int, default=400, help="simulated studies for each row")
    studies = parser.parse_args().studies
    print("| Labels | Seed noise | Seeds | False verdict | False at a new site | 5-point gain found |")
    print("|---|---|--:|--:|--:|--:|")
    for labels, noise in product(VARIANCE, SEED_NOISE):
        rates = simulate(labels, noise, studies)
        for seeds in SEEDS:
            cells = [
                " / ".join(f"{100 * rates[seeds, arms][question]:.{digits}f}" for arms in (1, ARMS))
                for question, digits in (("false", 1), ("false_new_site", 1), ("found", 0))
            ]
            print(f"| {labels} | {noise} | {seeds} | {' | '.join(cells)} |", flush=True)
    print(f"\nSynthetic. Per cent of {studies} studies, with 1 arm / with {ARMS} arms.")


if __name__ == "__main__":
    main()
