"""Paragraphs for a paper. Each sentence is made from the results, and is left out where they do not say."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import pandas as pd

from dgpath.evaluation.results import scoring_target
from dgpath.messages import counted
from dgpath.report import patients, validation, wording
from dgpath.report.units import NumberFormat

_MOST_DESCRIBED = 6  # Arms, and comparisons.
_SOURCES = {
    "auc": "Hand DJ, Till RJ. A simple generalisation of the area under the ROC curve for multiple class "
    "classification problems. Machine Learning 2001;45:171-186. https://doi.org/10.1023/A:1010920819831",
    "calibration": "Van Calster B, McLernon DJ, van Smeden M, Wynants L, Steyerberg EW. Calibration: the "
    "Achilles heel of predictive analytics. BMC Med 2019;17:230. https://doi.org/10.1186/s12916-019-1466-7",
    "net benefit": "Vickers AJ, Elkin EB. Decision curve analysis: a novel method for evaluating prediction "
    "models. Med Decis Making 2006;26:565-574. https://doi.org/10.1177/0272989X06295361",
}
_PROTOCOLS = {
    "each-site": "Each of {sites} was held out in turn, and the models were trained on the other sites.",
    "site-folds": "Whole sites were put into {folds}. Each fold was held out in turn, and the models were "
    "trained on the others.",
    "test-sites": "The models were trained without {sites}, and scored there.",
    "split-column": "The table's own column said which samples trained, validated and tested the models.",
}
_SELECTIONS = {
    "patient-folds": "by cross-validation over the source sites' patients",
    "source-validation": "on validation patients of the source sites",
    "leave-one-site-out": "by leaving out each source site in turn",
    "last-step": "by keeping the last training step",
}


class Paper(NamedTuple):
    """Paragraphs, and the ``references`` that their numbers in brackets point to."""

    results: list[str]
    methods: list[str]
    references: list[str]

    def markdown(self, escape: Callable[[str], str]) -> str:
        references = "\n".join(f"{at}. {escape(text)}" for at, text in enumerate(self.references, 1))
        parts = ["# Methods", *map(escape, self.methods), "# Results", *map(escape, self.results)]
        return "\n\n".join([*parts, *(["# References", references] if references else [])]) + "\n"


class _Citations(list[str]):
    def cite(self, source: str) -> str:
        if source not in self:
            self.append(source)
        return f"[{self.index(source) + 1}]"


def write_paper(results: dict[str, Any]) -> Paper:
    citations = _Citations()
    parts = [_plugin(plugin, citations) for plugin in results.get("plugins", [])]
    methods = [_data(results), _models(results), parts, _statistics(results, citations)]
    arms = [name for name, arm in results["summary"].items() if arm["by_site"]][:_MOST_DESCRIBED]
    found = [_participants(results), *(_arm(results, name) for name in arms), _comparisons(results)]
    found.append([wording.SYNTHETIC] * results["cohort"]["synthetic"])
    return Paper(_paragraphs(found), _paragraphs(methods), citations)


def _paragraphs(parts: list[list[str]]) -> list[str]:
    """A sentence that does not apply is empty, and so may a whole paragraph be."""
    return [" ".join(filter(None, sentences)) for sentences in parts if any(sentences)]


def _data(results: dict[str, Any]) -> list[str]:
    cohort, config, positive = results["cohort"], results["config"], results["scoring"]["positive"]
    outcomes = {
        "classification": f"one of the classes {wording.joined(cohort['classes'])}",
        "regression": "a number",
        "survival": "the time to an event",
    }
    encoder = cohort.get("encoder") or results.get("model", {}).get("encoder")
    sentences = [
        f"The outcome was {outcomes[config['task']]}, and each {cohort['labels']} was scored.",
        f"The positive class was {positive}." * bool(positive),
        f"Tiles were described by features from the encoder {encoder}." * bool(encoder),
    ]
    if tiling := config.get("tile"):
        resolution = f" at {cohort['mpp']:.3g} µm per pixel" if cohort.get("mpp") else ""
        sentences.append(f"Slides were cut into patches of {tiling['size']} pixels{resolution}.")
    return sentences


def _models(results: dict[str, Any]) -> list[str]:
    config, arms, names = results["config"], results["arms"], wording.joined(results["summary"])
    if model := results.get("model"):
        trained = f"trained by {model['algo']} on {counted(model['sites'], 'site')}"
        return [f"A stored model, {trained}{' and then adapted' * model['adapted']}, was applied unchanged."]
    if not wording.is_trained(results):
        return [f"The predictions of {names} were made beforehand, and only scored here."]
    sites, folds = counted(len(results["holdouts"]), "site"), counted(len(results.get("folds", [])), "fold")
    protocol = _PROTOCOLS.get(config.get("protocol", {}).get("name", "each-site"), "")
    rules = dict.fromkeys(_SELECTIONS.get(arm.get("select") or config.get("selection")) for arm in arms)
    seeds = counted(wording.seed_count(results), "random seed")
    sentences = [
        protocol.format(sites=sites, folds=folds),
        f"The arms were {names}, with the same folds." if len(arms) > 1 else f"The only arm was {names}.",
        f"Training was repeated with {seeds}." * (wording.seed_count(results) > 1),
        *(_recipe(arm) for arm in arms[:_MOST_DESCRIBED] if "algorithm" in arm),
        _training(arms[0], config["task"]),
        f"Models were selected {' or '.join(filter(None, rules))}." * any(rules),
    ]
    if (members := config.get("ensemble") or 1) > 1:
        sentences.append(f"Each model was an ensemble of {members} members.")
    if trials := config.get("search"):
        sentences.append(f"Each arm had a random search of {counted(trials, 'trial')}.")
    if wording.is_calibrated(results):
        sentences.append("Probabilities were calibrated on the source sites alone.")
    if covariates := wording.joined(config.get("covariates") or []):
        sentences.append(f"A model of {covariates} was fitted alone, and together with each arm.")
    return [*sentences, "Held-out patients took no part in training or selection."]


def _recipe(arm: dict[str, Any]) -> str:
    parts = [
        f"the {kind} {arm[kind]['name']}" for kind in ("algorithm", "backbone", "aggregator") if arm.get(kind)
    ]
    parts += [f"the transform {transform['name']}" for transform in arm["transforms"]]
    return f"The arm {arm['name']} used {wording.joined(parts)}."


def _plugin(plugin: dict[str, str], citations: _Citations) -> str:
    """The first sentence of a plugin's docstring, citing the links that it gives."""
    paragraph = " ".join(plugin["doc"].partition("\n\n")[0].replace("`", "").split())
    summary = re.split(r"(?<!et al)\.(?: (?=[A-Z])|$)", paragraph)[0]
    links = re.findall(r"https://[^\s)>]*[^\s)>.,]", plugin["doc"])
    cited = "".join(" " + citations.cite(f"{plugin['name']}: {link}") for link in links)
    return f"The {plugin['kind']} {plugin['name']} is described as “{summary}”{cited}." * bool(summary)


def _training(arm: dict[str, Any], task: str) -> str:
    """The first arm's settings. Others may not train step by step, so theirs are left to the full list."""
    if not (train := arm.get("train")):
        return ""
    is_balanced = task == "classification" and train.get("balance") in ("classes", "sites")
    schedule = f"up to {counted(train['steps'], 'step')} at a learning rate of {train['lr']:g}"
    batches = f"batches of {train['batch_size']}{' in which the classes weighed equally' * is_balanced}"
    return f"The arm {arm['name']} trained for {schedule}, on {batches}."


def _statistics(results: dict[str, Any], citations: _Citations) -> list[str]:
    scoring, scale, family = results["scoring"], NumberFormat.of(results), len(results["comparisons"])
    rule = scoring_target(results).mean_rule(scoring["metric"])
    is_pairwise = scoring["metric"] == "auc_ovo" and len(results["cohort"]["classes"]) > 2
    cited = f" {citations.cite(_SOURCES['auc'])}" if is_pairwise else ""
    seeds = " and the variance between seeds" * (wording.seed_count(results) > 1)
    has_intervals = any(arm["low"].get(scale.key) is not None for arm in results["summary"].values())
    sentences = [
        f"The main measure was the {scale.name}{cited}.",
        f"It was taken at each site and then averaged ({rule})." * (len(scoring["sites"]) > 1),
        f"Its 95% intervals rest on a jackknife over patients{seeds}." * has_intervals,
    ]
    if family:
        corrected = f", with Bonferroni's correction for {family} comparisons" * (family > 1)
        sentences.append(f"Arms were compared by their paired difference on the same patients{corrected}.")
    if scoring["positive"]:
        has_curve = any(arm["calibration"] for arm in results["summary"].values())
        measures = ["the observed/expected ratio", "the calibration slope", "the Brier score"]
        measured = wording.joined(measures + ["a smooth curve"] * has_curve)
        sentences += [
            f"Calls were made {validation.threshold_rule(results)}.",
            f"Calibration was assessed by {measured} {citations.cite(_SOURCES['calibration'])}.",
            f"Clinical use was assessed by net benefit {citations.cite(_SOURCES['net benefit'])}.",
        ]
    if validation.new_site(results).rows:
        sentences.append(
            "Variation between sites was summarised as a 95% prediction interval for one new site."
        )
    versions = wording.joined(f"{name} {version}" for name, version in results["versions"].items())
    return [*sentences, f"The software was {versions}."]


def _participants(results: dict[str, Any]) -> list[str]:
    *table, included, scored = patients.flow_steps(results)
    return [
        *(f"The table held {step.who}. Left out were {wording.joined(included.left_out)}." for step in table),
        f"The study included {included.who}. Not scored were {wording.joined(scored.left_out)}."
        * bool(scored.left_out),
        f"Performance was measured on {scored.who}.",
        *results["scoring"]["notes"],
    ]


def _arm(results: dict[str, Any], name: str) -> list[str]:
    arm, scoring = results["summary"][name], results["scoring"]

    def stated(start: str, keys: Iterable[str], find: validation.Finder = validation.pooled) -> str:
        found = [(NumberFormat.of(results, key), *find(arm, key)) for key in keys]
        parts = [
            f"the {scale.name} was {scale.in_words(value, low, high)}"
            for scale, value, low, high in found
            if value is not None
        ]
        return f"{start}, {wording.joined(parts)}." * bool(parts)

    main = [key for key in dict.fromkeys([scoring["metric"], "auc_ovo"]) if key in scoring["metrics"]]
    if len(scoring["sites"]) > 1:
        sentences = [stated(f"For {name}, within sites", main, validation.within_sites)]
        if not scoring_target(results).pooled_is_mean:
            sentences.append(stated("With the sites pooled" if sentences[0] else f"For {name}, pooled", main))
    else:
        sentences = [stated(f"For {name}", main)]
    if positive := scoring["positive"]:
        sentences += [
            stated(f"In finding {positive}", ("sensitivity", "specificity", "ppv", "npv", "auprc")),
            stated("As to calibration", ("observed_to_expected", "calibration_slope", "brier")),
            _net_benefit(arm["decision_curve"]),
        ]
    ranges = []
    for key, ends in validation.new_site_ranges(results, arm).items():
        scale = NumberFormat.of(results, key)
        ranges.append(f"{scale.range_in_words(*ends)} for the {scale.name}")
    expected = f"At one new site, the 95% prediction interval was {wording.joined(ranges)}."
    return [*sentences, expected * bool(ranges)]


def _net_benefit(curve: dict[str, list[float]] | None) -> str:
    """The longest run of thresholds at which the model does better than both rules that need no model."""
    if not curve:
        return ""
    benefit = pd.DataFrame(curve).set_index("threshold")
    helps = benefit["net_benefit"] > benefit["treat_all"].clip(lower=0)
    runs = [list(run.index) for _, run in helps[helps].groupby((~helps).cumsum())]
    if len(longest := max(runs, key=len, default=[])) < 2:
        return "Its net benefit was not above that of treating all or none over any range of thresholds."
    span = f"from {longest[0]:.0%} to {longest[-1]:.0%}"
    return f"Its estimated net benefit was above that of treating all or none at thresholds {span}."


def _comparisons(results: dict[str, Any]) -> list[str]:
    scale = NumberFormat.of(results)
    sentences = [results["scoring"]["unscored"] or "", wording.covariates_sentence(results) or ""]
    for each in list(filter(wording.is_compared, results["comparisons"]))[:_MOST_DESCRIBED]:
        interval = "" if each["low"] is None else f" (95% CI {scale.span(each)})"
        unit = " points" * (scale.factor == 100)
        difference = f"{scale.difference(each['delta'])}{unit} in {scale.name}{interval}"
        sentences.append(
            f"Against {each['baseline']}, {each['algo']} differed by {difference}, and the verdict was "
            f"{wording.verdict_word(each)}."
        )
    return sentences
