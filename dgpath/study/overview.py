"""What a study says about itself before it trains."""

from collections.abc import Mapping

from rich.console import Console

from dgpath.cohort.cohort import counted_items
from dgpath.cohort.targets import TARGETS
from dgpath.features.encoding.weights import PRETRAINED, SCRATCH
from dgpath.messages import counted, warn
from dgpath.study.design import Design
from dgpath.study.plan import Plan
from dgpath.training.tuning import FULL


def describe_design(console: Console, design: Design) -> None:
    cohort = design.cohort
    what = counted_items(len(cohort.items), cohort.kind)
    target = TARGETS[cohort.task].of(cohort.items)
    aim = f" in {target.width} classes" if target.width > 1 else f", for {cohort.task}"
    console.print(
        f"Data: {cohort.name}{' (synthetic)' * cohort.synthetic}, {what} from "
        f"{counted(len(cohort.sites), 'site')}{aim}. Labels are per {design.labels}.",
        soft_wrap=True,
    )
    starts = {SCRATCH: "from scratch, so nothing is downloaded", PRETRAINED: "pretrained"}
    lines = []
    for recipe in (arm.recipe for arm in design.arms):
        if recipe.backbone and recipe.weights:
            name = ":".join(filter(None, (recipe.backbone["name"], recipe.backbone.get("model"))))
            start = starts.get(recipe.weights, f"weights from {recipe.weights}")
            lines.append(f"Backbone: {name}{f', {recipe.tune}' * (recipe.tune != FULL)}, {start}.")
    for line in dict.fromkeys(lines):
        console.print(line, soft_wrap=True)
    for message in design.warnings:
        warn(console, message)


def describe_plan(console: Console, plan: Plan, design: Design) -> None:
    """Say what the plan adds to its ``design``."""
    for message in plan.warnings[len(design.warnings) :]:
        warn(console, message)
    if plan.small_sites:
        console.print(_small_sites(plan), soft_wrap=True)
    _warn_of_damage(console, plan)
    done, card = len(plan.runs) - len(plan.waiting), plan.baseline_card
    inputs = f" of {card.geometry.input_size} px" if card.geometry else ""
    inputs += f" at {card.effective_mpp:.3g} µm/px" if card.effective_mpp else ""
    folds = f" in {counted(len(plan.folds[0]), 'fold')}" * (len(plan.folds[0]) != len(plan.holdouts))
    arms = ", ".join(arm.name for arm in plan.arms)
    scored = "scored site" if plan.seen_sites else "held-out site"
    is_alike = len({arm.recipe.train["steps"] for arm in plan.arms}) == 1
    console.print(
        f"Runs: {len(plan.runs)}{f' ({done} finished already)' * bool(done)} for "
        f"{arms}, with {counted(len(plan.holdouts), scored)}"
        f"{folds} and {counted(len(plan.folds), 'seed')}. {'Each' if is_alike else 'ERM'} takes "
        f"{counted(card.train['steps'], 'step')} of {card.train['batch_size']} samples{inputs}, on "
        f"{plan.device} in {card.precision}.",
        soft_wrap=True,
    )


def describe_suite(console: Console, plans: Mapping[str, Plan]) -> None:
    """A line for each task. A warning is printed once if every task has it, and otherwise only counted."""
    first, *others = plans.values()
    common = [message for message in first.warnings if all(message in plan.warnings for plan in others)]
    for message in common:
        warn(console, message)
    for task, plan in plans.items():
        _warn_of_damage(console, plan)
        sizes = f"{counted(len(plan.cohort.items), 'file')}{' (synthetic)' * plan.cohort.synthetic}"
        sites = counted(len(plan.holdouts), "scored site" if plan.seen_sites else "held-out site")
        own = len(plan.warnings) - len(common)
        notes = f", {counted(own, 'warning')} in its results.json" * bool(own)
        console.print(f"{task}: {sizes}, {sites}{notes}.", soft_wrap=True)
    total, waiting = (sum(len(getattr(plan, key)) for plan in plans.values()) for key in ("runs", "waiting"))
    arms = dict.fromkeys(arm.name for plan in plans.values() for arm in plan.arms)
    done = f" ({total - waiting} finished already)" * (waiting < total)
    console.print(
        f"Runs: {total}{done} for {', '.join(arms)}, on {counted(len(plans), 'task')}.", soft_wrap=True
    )


def _warn_of_damage(console: Console, plan: Plan) -> None:
    for damage in plan.damage:
        warn(console, f"{damage}. Its run is trained again.")


def _small_sites(plan: Plan) -> str:
    small = plan.small_sites
    rows = plan.cohort.items[plan.cohort.items["site"].isin(small)]
    size = rows["count"].sum() if plan.labels == "patch" else rows["slide"].nunique()
    units = "patches" if plan.labels == "patch" else f"{plan.labels}s"
    scored = len(set(small) & set(plan.holdouts))
    fate = {0: "are not held out", len(small): "are scored"}.get(scored, f"{scored} of them are scored")
    return (
        f"Small sites: {len(small)} with under {plan.options.min_site_size} {units} each ({size:,} in all) "
        f"train as one domain, and {fate} (--min-site-size)."
    )
