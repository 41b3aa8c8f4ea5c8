"""The sentences that the terminal, the page and the figures share."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from dgpath.evaluation.results import scoring_target
from dgpath.messages import counted, some
from dgpath.report.units import NumberFormat, plural, sentence_case

SYNTHETIC = "Synthetic data: these figures say nothing about real tissue."
EXPLORATORY = (
    "Exploratory: the 95% intervals are not corrected for the number of groups, and give no verdict."
)
UNRANKED, SEEN = "*", "‡"
VERDICTS = {
    "better": "is better than",
    "worse": "is worse than",
    "indistinguishable": "is indistinguishable from",
}
_PLACES = {"these_sites": "at these sites", "new_site": "at a new site"}
_MOST_NAMED = 6


def listed(names: Iterable[str]) -> str:
    """Each name once, and of many only the first few."""
    return some(dict.fromkeys(names), _MOST_NAMED)


def joined(names: Iterable[str]) -> str:
    """Such as "age, sex and stage"."""
    *first, last = list(names) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def distinct(header: list[str]) -> list[str]:
    """A class may be called "All", and a table's columns need names of their own."""
    return [f"{title} ({at + 1})" if title in header[:at] else title for at, title in enumerate(header)]


def is_compared(comparison: dict[str, Any]) -> bool:
    return comparison["verdict"] is not None and bool(comparison["by_site"])


def is_trained(results: dict[str, Any]) -> bool:
    """Whether dgpath trained the models, rather than scoring predictions that were made elsewhere."""
    return results["cohort"]["kind"] != "predictions"


def is_calibrated(results: dict[str, Any]) -> bool:
    """Releases before the threshold rule stored no such rule, and calibrated nothing."""
    config = results["config"]
    return is_trained(results) and config["task"] == "classification" and bool(config.get("threshold"))


def site_title(results: dict[str, Any]) -> str:
    return "Site" if results["seen_sites"] else "Held-out site"


def site_name(results: dict[str, Any], site: str) -> str:
    """With a mark, which `seen_note` explains, if the site also trained the models."""
    return f"{site} {SEEN}" if site in results["seen_sites"] else site


def seen_note(results: dict[str, Any]) -> str:
    return f" {SEEN} The models trained on other patients of this site." * bool(results["seen_sites"])


def new_site_title(results: dict[str, Any]) -> str:
    """The interval over sites speaks of a new one only if no model had seen them."""
    return "Across sites" if results["seen_sites"] else "A new site"


def reference_arm(results: dict[str, Any]) -> str:
    """The arm that all others are measured from."""
    return next(arm["name"] for arm in results["arms"] if not arm["baselines"])


def column_name(results: dict[str, Any], role: str) -> str | None:
    """What the user's table calls its ``role`` column, if they named one."""
    return results["config"]["table"].get(f"{role}_column")


def seed_count(results: dict[str, Any]) -> int:
    """Of the arm with the most. A fixed model's nominal seed need not be among another arm's."""
    seeds = Counter(arm for arm, _ in {(run["algo"], run["seed"]) for run in results["runs"]})
    return max(seeds.values(), default=0)


def over_seeds(results: dict[str, Any]) -> str:
    if (seeds := seed_count(results)) > 1:
        return f"mean of {seeds} seeds"
    return "fixed predictions" if results["scoring"]["fixed"] else counted(seeds, "seed")


def scored_total(results: dict[str, Any], what: str = "samples") -> int:
    return sum(site[what] or 0 for site in results["scoring"]["sites"].values())


def sample_size(results: dict[str, Any]) -> str:
    """Of what was scored."""
    sites = len(results["scoring"]["sites"])
    return size(scored_total(results), results["cohort"]["labels"], scored_total(results, "patients"), sites)


def size(samples: int, unit: str, patients: int, sites: int) -> str:
    """Such as "471 slides of 469 patients at 4 sites"."""
    # A site that names nobody counts as one patient, which is not a number to print.
    whose = f" of {counted(patients, 'patient')}" if patients > sites and unit != "patient" else ""
    return f"{counted(samples, unit)}{whose} at {counted(sites, 'site')}"


def score_title(results: dict[str, Any]) -> str:
    scale, cohort = NumberFormat.of(results), results["cohort"]
    direction = "" if scale.higher_is_better else " (lower is better)"
    synthetic = ", synthetic data" if cohort["synthetic"] else ""
    where = "on held-out patients" if results["seen_sites"] else "at the held-out site"
    where = where if is_trained(results) else "at each site"
    return f"{scale.title}{direction} per {cohort['labels']} {where}, {over_seeds(results)}{synthetic}"


def mean_rule(results: dict[str, Any]) -> str:
    """How the sites' scores become one."""
    target = scoring_target(results)
    pooled = "" if target.pooled_is_mean else f" Pooled: all {plural(results['cohort']['labels'])} together."
    return f"Mean: {target.mean_rule(results['scoring']['metric'])}.{pooled}"


def headline(results: dict[str, Any]) -> str:
    """The study's outcome in one sentence."""
    if results["scoring"]["unscored"]:
        return "There is no verdict."
    if not results["comparisons"]:
        return score_sentence(results) or verdicts_sentence(results)
    if arms_without_signal(results) == list(results["summary"]):
        return str(signal_sentence(results))
    return covariates_sentence(results) or verdicts_sentence(results)


def score_sentence(results: dict[str, Any]) -> str | None:
    """The first arm's score."""
    scale, (name, arm) = NumberFormat.of(results), next(iter(results["summary"].items()))
    if (score := arm["mean"][scale.key]) is None:
        return None
    stated = scale.in_words(score, arm["low"].get(scale.key), arm["high"].get(scale.key))
    sites = len(results["scoring"]["sites"])
    kind = "held-out site" if is_trained(results) and not results["seen_sites"] else "site"
    return f"{name}: {scale.name} {stated}{f' within {counted(sites, kind)}' * (sites > 1)}."


def covariates_sentence(results: dict[str, Any]) -> str | None:
    """Whether the images add to what the table's columns already say."""
    pairs = [
        each for each in results["comparisons"] if each["baseline"] == "covariates" and is_compared(each)
    ]
    pairs = [each for each in pairs if each["algo"].endswith("+covariates")]
    if not pairs:
        return None
    known = joined(results["config"].get("covariates") or ["the covariates"])
    gains = [each["algo"].removesuffix("+covariates") for each in pairs if each["verdict"] == "better"]
    outcome = f"the images add to {known}" if gains else f"the images are not shown to add to {known}"
    outcome += f", with {joined(gains)}." if 0 < len(gains) < len(pairs) else "."
    return reservation(pairs) + outcome if reservation(pairs) else sentence_case(outcome)


def verdicts_sentence(results: dict[str, Any]) -> str:
    comparisons, reference = results["comparisons"], reference_arm(results)
    reference = "ERM" if reference == "erm" else reference
    if not comparisons:
        return f"Only {reference} was {'run' if reference == 'ERM' else 'scored'}, so there is no verdict."
    if len(comparisons) == 1:
        return verdict_sentence(comparisons[0])
    compared = list(filter(is_compared, comparisons))
    if not compared:
        return f"No arm could be compared with {reference}."
    has_twins = len({comparison["baseline"] for comparison in comparisons}) > 1
    tally = Counter(comparison["verdict"] for comparison in compared)
    bases = {comparison["basis"] for comparison in compared} - {None}
    where = f" {_PLACES[bases.pop()]}" if len(bases) == 1 else ""
    if tally.keys() == {"indistinguishable"}:
        outcome = f"no arm can be told apart from {'its baseline' if has_twins else reference}{where}."
    else:
        count = len(compared)
        what = counted(count, "comparison") if has_twins else f"{counted(count, 'arm')} against {reference}"
        outcome = f"{what}{where}: {', '.join(f'{tally[word]} {word}' for word in VERDICTS if tally[word])}."
    return reservation(compared) + outcome if reservation(compared) else sentence_case(outcome)


def verdict_sentence(comparison: dict[str, Any]) -> str:
    arm, baseline = comparison["algo"], comparison["baseline"]
    if not is_compared(comparison):
        return f"{arm} could not be compared with {baseline}."
    if comparison["basis"] is None:
        outcome = f"{arm} is indistinguishable from {baseline}: there is too little data for an interval."
    else:
        where = _PLACES[comparison["basis"]] if len(comparison["by_site"]) > 1 else "at this site"
        outcome = f"{arm} {VERDICTS[comparison['verdict']]} {baseline} {where}."
    return reservation([comparison]) + outcome


def reservation(comparisons: list[dict[str, Any]]) -> str:
    if any(comparison["provisional"] for comparison in comparisons):
        return "One seed, so provisional: "
    return "As fixed models, " if all(comparison.get("fixed") for comparison in comparisons) else ""


def verdict_word(comparison: dict[str, Any]) -> str:
    if not is_compared(comparison):
        return "not compared"
    return f"{comparison['verdict']}{' (provisional)' if comparison['provisional'] else ''}"


def arms_without_signal(results: dict[str, Any]) -> list[str]:
    return [name for name, arm in results["summary"].items() if arm["signal"] and not arm["signal"]["found"]]


def signal_sentence(results: dict[str, Any]) -> str | None:
    """Names the arms that are not shown to beat a guess, if there are any."""
    if not (arms := arms_without_signal(results)):
        return None
    scale, guess = NumberFormat.of(results), scoring_target(results).guess_name
    level = scale.score(results["summary"][arms[0]]["signal"]["reference"])
    names = ["the model of the covariates alone" if arm == "covariates" else arm for arm in arms]
    who = f"{listed(names)} {'is' if len(arms) == 1 else 'are'}"
    return f"Found no signal: {who} not shown to beat {guess}, whose {scale.name} is {level}."


def corrected(results: dict[str, Any]) -> str:
    family = len(results["comparisons"])
    return f", corrected for {family} comparisons" if family > 1 else ""


def interval_caption(results: dict[str, Any]) -> str:
    scale = NumberFormat.of(results)
    direction = "" if scale.higher_is_better else " Below zero is better."
    return f"Differences in {scale.difference_name}, with 95% intervals{corrected(results)}.{direction}"


def caveats(results: dict[str, Any]) -> list[str]:
    """What to know before trusting the verdicts, each said once."""
    concerned: dict[str, list[str]] = {}
    for comparison in results["comparisons"]:
        for note in comparison["notes"]:
            concerned.setdefault(note, []).append(comparison["algo"])
    notes = [
        note if len(arms) == len(results["comparisons"]) else f"{listed(arms)}: {note}"
        for note, arms in concerned.items()
    ]
    if seen := results["seen_sites"]:
        notes.append(
            f"{SEEN} Not an unseen site, as the models trained on its other patients: {listed(seen)}."
        )
    if failures := results["failures"]:
        arms = listed(failure["algo"] for failure in failures)
        notes.append(f"{counted(len(failures), 'run')} failed ({arms}).")
    if (least := results["config"]["min_class_count"]) > 1:
        notes.append(f"A class with fewer than {least} samples at a site is left out of its score.")
    # Why there is no verdict is said apart, as the answer.
    said = dict.fromkeys([*results["scoring"]["notes"], *notes])
    return [note for note in said if note != results["scoring"]["unscored"]]
