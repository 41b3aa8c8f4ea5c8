"""The verdict on one arm against its baseline."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dgpath.evaluation.intervals import (
    ALPHA,
    Jackknife,
    SiteDifference,
    new_site_margin,
    site_difference,
    these_sites_margin,
)

# An arm's runs, by held-out site and then by seed.
ArmRuns = Mapping[str, Mapping[int, Jackknife]]
_FEW_PATIENTS = 10


def compare(arm: ArmRuns, baseline: ArmRuns, family: int = 1) -> dict[str, Any]:
    """Compare the runs that both arms have. ``family`` is the number of comparisons that the study makes."""
    sites: dict[str, SiteDifference] = {}
    for name, runs in arm.items():
        partners = baseline.get(name, {})
        if pairs := {seed: (run, partners[seed]) for seed, run in runs.items() if seed in partners}:
            sites[name] = site_difference(pairs)
    paired = sum(len(site.seed_deviations) for site in sites.values())
    unpaired = sum(len(runs) for side in (arm, baseline) for runs in side.values()) - 2 * paired
    differences = list(sites.values())
    delta = float(np.mean([site.delta for site in differences])) if sites else None
    intervals = {
        name: None if delta is None else _interval(delta, margin(differences, ALPHA / family))
        for name, margin in (("these_sites", these_sites_margin), ("new_site", new_site_margin))
    }
    basis, deciding = next(
        ((name, interval) for name, interval in intervals.items() if interval),
        (None, {"low": None, "high": None, "verdict": "indistinguishable"}),
    )
    return {
        "delta": delta,
        **deciding,
        "by_site": {name: site.delta for name, site in sites.items()},
        "basis": basis,
        **intervals,
        "site_intervals": {
            name: _bounds(site.delta, these_sites_margin([site], ALPHA)) for name, site in sites.items()
        },
        "paired_runs": paired,
        "corrected_for": family,
        "notes": _notes(sites, unpaired),
    }


def _bounds(delta: float, margin: float | None) -> dict[str, Any] | None:
    return None if margin is None else {"low": max(delta - margin, -1.0), "high": min(delta + margin, 1.0)}


def _interval(delta: float, margin: float | None) -> dict[str, Any] | None:
    if not (bounds := _bounds(delta, margin)):
        return None
    verdict = "better" if bounds["low"] > 0 else "worse" if bounds["high"] < 0 else "indistinguishable"
    return bounds | {"verdict": verdict}


def _notes(sites: Mapping[str, SiteDifference], unpaired: int) -> list[str]:
    """What the intervals leave out."""
    if not sites:
        return ["No seed and site has a scored run of both arms, so nothing could be compared."]
    notes = []
    is_tie = not any(site.delta or any(site.seed_deviations.values()) for site in sites.values())
    if is_tie:
        notes.append(
            "The two arms have the same score in every run. Check that the method is active, that both "
            "learn, and that the task is not too easy."
        )
    one_seed = [name for name, site in sites.items() if len(site.seed_deviations) == 1]
    if one_seed:
        where = "" if len(one_seed) == len(sites) else f" at {', '.join(one_seed)}"
        notes.append(
            f"One seed{where}: the intervals leave out the luck of training, and may be too narrow. "
            "Use --seeds 3 or more."
        )
    elif any(len(site.seed_deviations) == 2 for site in sites.values()):
        notes.append("Two paired seeds measure the luck of training only roughly; three or more do better.")
    if lone := [name for name, site in sites.items() if site.patients == 1]:
        where = "any site" if len(lone) == len(sites) > 1 else ", ".join(lone)
        has_interval = len(sites) > 1 and not is_tie
        outcome = "the new-site interval gives the verdict" if has_interval else "there is no interval"
        notes.append(f"No patients or slides to resample at {where} (only one, or none named), so {outcome}.")
    elif few := [
        f"{name} ({site.patients})" for name, site in sites.items() if site.patients < _FEW_PATIENTS
    ]:
        notes.append(
            f"Few patients or slides at {', '.join(few)}: the intervals leave out kinds of case that "
            "so few do not include."
        )
    if len(sites) == 1:
        notes.append("One held-out site says nothing of how the difference varies between sites.")
    elif len(sites) == 2:
        notes.append("Two held-out sites say little of other sites, so the new-site interval is very wide.")
    if unpaired:
        notes.append(
            f"Runs whose partner failed are left out ({unpaired}), so the verdict is silent on failures."
        )
    return notes
