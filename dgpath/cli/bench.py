"""`dgpath bench`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from dgpath.allocator import keep_freed_memory
from dgpath.cli import flags
from dgpath.cli.flags import flag
from dgpath.cli.receipt import Receipt
from dgpath.messages import InputError, make_console, warn

if TYPE_CHECKING:
    from dgpath.study.request import Request

_COMMON = (
    flag("--data", str, "PATH|NAME", "A manifest, `<site>/<class>/` folders or a dataset. Default: demo."),
    flag(
        "--suite",
        str,
        "tcga-10|PATH",
        "A suite's name, file or folder, in place of --data. Each task gets a study.",
    ),
    flag("--only", list[str], "TASK[,TASK...]", "Run only these tasks of the suite."),
    flag("--algo", list[str], "A[,B...]", "Methods to compare with ERM, such as masf or coral+hed."),
    flag("--backbone", list[str], "A[,B...]", "resnet18 (default), uni2, timm:NAME, hf:ORG/REPO and others."),
    flag("--seeds", int, "N", "How many times to repeat each training. Default: 3."),
    flag("--out", Path, "DIR", "The study folder. Default: dgpath-out."),
    flag("--final", bool, None, "Also train each arm on all sites, for `dgpath predict`."),
    flag("--dry-run", bool, None, "List the runs, and estimate time and disk."),
    flag("--config", Path, "study.toml", "A study file. Flags override it, but not an arm's own settings."),
    flags.SET,
    flags.PLUGIN,
)
_FOLDS = (
    flag("--holdout", list[str], "A[,B...]", "Sites to hold out in turn. Default: all large ones.", "Folds"),
    flag("--folds", int, "K", "Put the sites into K groups, and hold out each group in turn.", "Folds"),
    flag("--test-site", list[str], "SITE", "Hold out these sites together. Repeatable.", "Folds"),
    flag("--split-column", str, "NAME", "Column that marks rows as train, validation or test.", "Folds"),
    flag("--protocol", str, "NAME", "A plugin that makes the folds.", "Folds"),
    flag("--min-site-size", int, "N", "Sites with fewer samples train as one domain. Default: 20.", "Folds"),
)
_SCORING = (
    flag("--metric", str, "NAME", "For classes: balanced_accuracy (default), accuracy or auc.", "Scoring"),
    flag(
        "--positive",
        str,
        "CLASS",
        "The class to detect. Default: one called yes or 1, else the rarer of two.",
        "Scoring",
    ),
    flag(
        "--threshold",
        str,
        "RULE",
        "When to call that class: balanced (default), sensitivity:0.9, specificity:0.9 or a probability.",
        "Scoring",
    ),
    flag("--covariates", list[str], "A[,B...]", "Ask whether the images add to these columns.", "Scoring"),
    flag("--labels", str, "slide|patch|patient", "What is scored. Default: from the data.", "Scoring"),
    flag(
        "--by", list[str], "COLUMN[:CUT]", "Also score subgroups, as in sex or age:60. Repeatable.", "Scoring"
    ),
    flag(
        "--min-class-count", int, "N", "Score a class only at sites with N or more samples of it.", "Scoring"
    ),
    flag("--local-labels", str, "N[,N...]", "Also score after adapting with N labelled patients.", "Scoring"),
    flag("--adapter", list[str], "A[,B...]", "Adapters for --local-labels. Default: anchored.", "Scoring"),
)
_TRAINING = (
    flag(
        "--tune",
        list[str],
        "A[,B...]",
        "How much of the backbone trains: full (default), frozen, last:N or lora:RANK.",
        "Training",
    ),
    flag("--frozen", bool, None, "The same as --tune frozen.", "Training"),
    flag(
        "--weights",
        str,
        "none|FILE",
        "Start from scratch, or from a file or folder. Default: pretrained.",
        "Training",
    ),
    flag(
        "--aggregator",
        list[str],
        "A[,B...]",
        "How a slide's tiles give one prediction: pooled (default on features), mean (default on pixels), "
        "covariance, abmil, clam, transmil or nnmil.",
        "Training",
    ),
    flag(
        "--steps",
        int,
        "N",
        "Updates per run. Default: 1000; 70 to 400 if pooled; 400 under attention.",
        "Training",
    ),
    flag(
        "--batch-size",
        int,
        "N",
        "Samples per step. Default: 48; 96 if pooled; 16 under attention, but for survival.",
        "Training",
    ),
    flag("--crop", int, "PX", "Crop each patch to a central square of this side.", "Training"),
    flag("--input-size", int, "PX", "Resize each patch to this side, after any --crop.", "Training"),
    flag("--ensemble", int, "N", "Make each model an ensemble of N members.", "Training"),
    flag(
        "--search",
        int,
        "N",
        "Try the arm's own options and N − 1 random sets in each run, and keep the best.",
        "Training",
    ),
    flag(
        "--select",
        str,
        "RULE",
        "How to choose the step and trial to keep: source-validation (default), "
        "patient-folds (default if pooled), leave-one-site-out or last-step.",
        "Training",
    ),
    flag("--preset", str, "paper", "The setting of the hospital-agnostic learning paper.", "Training"),
)
_SIZE = flag("--size", int, "PX", "Patch side. Default: the backbone's own, or else 227.", "Tiling")
_STORE = flag("--store", Path, "DIR", "Reuse the --out of `dgpath tile`.", "Tiling")
_EXECUTION = (
    flags.EXECUTOR,
    flags.WORKERS,
    flags.DEVICE,
    flags.PRECISION,
    flags.CACHE,
    flag("--no-report", bool, None, "Write no report. `dgpath report` can write it later.", "Execution"),
)


@flags.taking(
    *_COMMON,
    *_FOLDS,
    *_SCORING,
    *_TRAINING,
    flags.TASK,
    *flags.TABLE,
    *flags.TILING,
    _SIZE,
    _STORE,
    *_EXECUTION,
)
def command(**values: Any) -> None:
    """Hold out each site in turn, and say whether each method beats ERM there. Run it again to resume.

    Every combination of --algo, --backbone, --tune and --aggregator is an arm of the study. With --suite, the
    same arms run on each of its tasks, and get a verdict over the tasks.

    Example: `dgpath bench --data manifest.csv --algo masf,recommended --out study`
    """
    keep_freed_memory()
    config, dry_run, suite, only = (values.pop(key) for key in ("config", "dry_run", "suite", "only"))
    if only and not suite:
        raise InputError("--only chooses tasks of a suite. Add --suite, or leave it out.")
    # A study or suite file may name another folder, and a dry run has its own output.
    receipt = (
        None if config or suite or dry_run else Receipt(Path(values["out"] or "dgpath-out").expanduser())
    )
    if receipt and (results := receipt.results()):
        return _show_again(results, receipt.out)

    from dgpath.study.request import Request

    given = flags.given(values)
    for key in given.keys() & {"backbone", "tune", "aggregator"}:
        given[key] = ",".join(given[key])
    if given.pop("no_report", False):
        given["report"] = False
    request = Request.of(config, given.pop("settings", {}), given)
    line = shlex.join(["dgpath", *sys.argv[1:]])
    if suite:
        is_complete = _run_suite(request, suite, only, line, is_dry=dry_run)
    else:
        is_complete = _run_study(request, receipt, line, is_dry=dry_run)
    raise typer.Exit(0 if is_complete else 1)


def _run_study(request: "Request", receipt: Receipt | None, line: str, *, is_dry: bool) -> bool:
    from dgpath.study.design import load_design
    from dgpath.study.dry_run import dry_run
    from dgpath.study.study import conduct

    if is_dry:
        dry_run(request, make_console())
        return True
    return not conduct(
        load_design(request), make_console(), line, receipt.write if receipt else None
    ).failures


def _run_suite(request: "Request", source: str, only: list[str] | None, line: str, *, is_dry: bool) -> bool:
    from dgpath.study.dry_run import dry_run_suite
    from dgpath.study.suite import conduct_suite
    from dgpath.study.suite_file import load_suite

    console = make_console()
    suite = load_suite(source, only, request, console)
    return dry_run_suite(suite, console) if is_dry else not conduct_suite(suite, console, line).failures


def _show_again(results: dict[str, Any], out: Path) -> None:
    from dgpath.report.terminal import print_results

    console, runs = (
        make_console(),
        len({run.get("folder") for run in results["runs"] + results["final"]} - {None}),
    )
    for message in results["cohort"]["warnings"]:
        warn(console, message)
    console.print(f"Runs: {runs} ({runs} finished already). No file has changed since.", soft_wrap=True)
    print_results(console, results)
    if results["config"]["report"]:
        console.print(f"Report: {out / 'report.html'}", soft_wrap=True)
    console.print(f"Results, predictions and models: {out}", soft_wrap=True)
