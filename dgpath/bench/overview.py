"""What a study says about itself before it trains."""

from rich.console import Console

from dgpath.bench.plan import Plan
from dgpath.bench.setup import Setup
from dgpath.data.batches import balanced_size
from dgpath.data.wording import counted
from dgpath.training.weights import PRETRAINED, SCRATCH


def describe_setup(console: Console, setup: Setup) -> None:
    cohort, weights = setup.cohort, setup.options.weights
    what = "feature files" if cohort.kind == "features" else cohort.kind
    console.print(
        f"Data: {cohort.name}{' (synthetic)' * cohort.synthetic}, {len(cohort.items):,} {what} from "
        f"{len(cohort.sites)} sites in {len(cohort.classes)} classes. Labels are per {setup.labels}.",
        soft_wrap=True,
    )
    if setup.backbone:
        starts = {SCRATCH: "from scratch, so nothing is downloaded", PRETRAINED: "pretrained"}
        state = starts.get(weights, f"weights from {weights}")
        console.print(
            f"Backbone: {setup.options.backbone}{', frozen' * setup.is_frozen}, {state}.", soft_wrap=True
        )


def describe_plan(console: Console, plan: Plan) -> None:
    options, card = plan.setup.options, plan.runs[-1].card
    done = sum(run.is_done for run in plan.runs)
    batch = balanced_size(card.train["batch_size"], len(plan.folds[0].sites), len(plan.folds[0].classes))
    inputs = f" of {card.geometry.input_size} px" if card.geometry else ""
    inputs += f" at {card.effective_mpp:.3g} µm/px" if card.effective_mpp else ""
    precision = options.precision if options.executor == "slurm" else plan.shared.runtime.precision
    arms = ", ".join(arm.name for arm in plan.setup.arms)
    console.print(
        f"Runs: {len(plan.runs)}{f' ({done} finished already)' * bool(done)} for {arms}, with "
        f"{counted(len(plan.holdouts), 'held-out site')} and {counted(options.seeds, 'seed')}. "
        f"Each takes {counted(card.train['steps'], 'step')} of {batch} samples{inputs}, "
        f"on {plan.setup.device} in {precision}.",
        soft_wrap=True,
    )
