"""Who was studied, and who was left out: a paper's first table, and its flow diagram."""

from typing import Any, NamedTuple

from dgpath.evaluation.results import scoring_target
from dgpath.messages import counted
from dgpath.report import wording
from dgpath.report.listings import Listing
from dgpath.report.units import MISSING, plural, sentence_case, whole

# The age, sex and stage of fewer patients than this, at a named hospital, could tell who they are.
_FEWEST_DESCRIBED = 5


class FlowStep(NamedTuple):
    """A box of the flow diagram, and those who were left out on the way to it."""

    title: str
    who: str
    left_out: list[str]


def by_site(results: dict[str, Any]) -> Listing:
    """Each site's patients, outcomes and characteristics, the largest site first."""
    cohort = results["cohort"]
    sizes, described = cohort["patients"], cohort["characteristics"]
    if not described:
        return Listing("", [], [])
    titles = [title for each in described for title in _cells(each, each["all"])]

    def row(label: str, sites: list[str], summaries: list[dict[str, Any] | None]) -> list[str]:
        size = sum(sizes[site] for site in sites)
        cells: dict[str, str] = {}
        outcomes = [sum(cohort["counts"][site].get(name, 0) for site in sites) for name in cohort["classes"]]
        for each, own in zip(described, summaries, strict=True):
            cells |= _cells(each, own) if own and size >= _FEWEST_DESCRIBED else {}
        shares = [_share(count, sum(outcomes)) for count in outcomes]
        return [label, whole(size), *shares, *(cells.get(title, MISSING) for title in titles)]

    rows = [
        row(
            site + "†" * (site not in results["holdouts"]),
            [site],
            [each["by_site"].get(site) for each in described],
        )
        for site in sorted(sizes, key=lambda site: -sizes[site])
    ]
    total = row("All sites", list(sizes), [each["all"] for each in described])
    notes = [
        "Cells are counts (per cent of those known), or medians (quartiles).",
        f"Outcomes count {plural(cohort['labels'])}, and the rest patients."
        * (cohort["labels"] != "patient"),
        scoring_target(results).strata_note,
        "† Not held out, so not scored." * bool(sizes.keys() - set(results["holdouts"])),
        f"Sites of under {_FEWEST_DESCRIBED} patients are not described."
        * (min(sizes.values()) < _FEWEST_DESCRIBED),
    ]
    header = ["Site", "Patients", *cohort["classes"], *titles]
    return Listing("Patients by site", header, rows, [total], note=" ".join(filter(None, notes)))


def _cells(characteristic: dict[str, Any], own: dict[str, Any]) -> dict[str, str]:
    """The cells that one characteristic adds to a site's row, by their titles."""
    name, overall = sentence_case(characteristic["name"]), characteristic["all"]
    if characteristic["kind"] == "category":
        known = sum(own["counts"].values())
        cells = {
            f"{name}: {level}": _share(own["counts"].get(level, 0), known) for level in overall["counts"]
        }
    elif own["median"] is None:
        cells = {name: MISSING}
    else:
        digits = ".3g" if abs(own["q3"]) < 1000 else ",.0f"
        cells = {name: f"{own['median']:{digits}} ({own['q1']:{digits}}–{own['q3']:{digits}})"}
    return cells | ({f"{name} missing": whole(own["missing"])} if overall["missing"] else {})


def _share(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.0%})" if count else "0"


def flow_steps(results: dict[str, Any]) -> list[FlowStep]:
    """From the user's table to the samples that were scored."""
    cohort, dropped = results["cohort"], results.get("left_out", [])
    sizes = {site: sum(own.values()) for site, own in cohort["counts"].items()}
    included, steps = sum(cohort["patients"].values()), []
    if dropped:
        listed = included + sum(each["patients"] for each in dropped)
        steps.append(FlowStep("In the table", counted(listed, "patient") if included else "every row", []))
    who = wording.size(sum(sizes.values()), cohort["labels"], included, len(sizes))
    steps.append(FlowStep("Included", who, [_dropped(**each) for each in dropped]))
    return [
        *steps,
        FlowStep("Scored", wording.sample_size(results) + _outcomes(results), _unscored(results, sizes)),
    ]


def _dropped(reason: str, rows: int, patients: int) -> str:
    whole_patients = f"; all those of {counted(patients, 'patient')}" if patients else ""
    return f"{counted(rows, 'row')} ({reason}{whole_patients})"


def _unscored(results: dict[str, Any], sizes: dict[str, int]) -> list[str]:
    """Who was included and yet not scored. ``sizes`` are each site's included samples."""
    cohort, reasons = results["cohort"], []
    sources = {site: size for site, size in sizes.items() if site not in results["holdouts"]}
    if sources:
        who = f"{counted(sum(sources.values()), cohort['labels'])} at {counted(len(sources), 'site')}"
        small = "too small to hold out, so " * (sources.keys() <= set(cohort.get("small_sites", [])))
        reasons.append(f"{who} ({small}used for training only)")
    if (rest := sum(sizes.values()) - sum(sources.values()) - wording.scored_total(results)) > 0:
        is_split = results["config"].get("protocol", {}).get("name") == "split-column"
        cause = "not marked as test rows" if is_split else "no run scored them"
        reasons.append(f"{counted(rest, cohort['labels'])} at the scored sites ({cause})")
    return reasons


def _outcomes(results: dict[str, Any]) -> str:
    """The scored samples of each class, or their events."""
    sites = results["scoring"]["sites"].values()
    counts = {key: wording.scored_total(results, key) for key in scoring_target(results).shown_counts}
    if results["config"]["task"] == "classification":
        counts = {
            name: sum(site["classes"].get(name, 0) for site in sites) for name in results["cohort"]["classes"]
        }
    return f" ({', '.join(f'{name}: {count:,}' for name, count in counts.items())})" * bool(counts)


def flow(results: dict[str, Any]) -> Listing:
    rows = []
    for step in flow_steps(results):
        rows += [*(["Left out", reason] for reason in step.left_out), [step.title, step.who]]
    return Listing("Who was left out, and why", ["Step", "Who"], rows, text_columns=2)
