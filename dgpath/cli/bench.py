import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from dgpath.allocator import keep_freed_memory
from dgpath.bench.receipt import Receipt
from dgpath.cli import flags
from dgpath.console import make_console, warn

_FOLDS, _SCORING, _TRAINING, _EXECUTION = "Folds", "Scoring", "Training", "Execution"


def _flag(metavar: str | None, help: str, panel: str | None = None) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=panel)


def command(
    data: Annotated[
        str | None,
        _flag(
            "PATH|NAME", "A manifest, `<site>/<class>/` folders or a dataset. Default: a synthetic cohort."
        ),
    ] = None,
    algo: Annotated[
        list[str] | None, _flag("A[,B...]", "Methods to compare with ERM, such as masf or coral+hed.")
    ] = None,
    backbone: Annotated[
        list[str] | None,
        _flag("A[,B...]", "resnet18 (default), alexnet, uni2, timm:NAME, hf:ORG/REPO and others."),
    ] = None,
    seeds: Annotated[int | None, _flag("N", "Number of seeds. Default: 3.")] = None,
    out: Annotated[Path | None, _flag("DIR", "The study folder. Default: dgpath-out.")] = None,
    final: Annotated[bool, Option("--final", help="Also train each arm on all sites.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, and estimate time and disk.")] = False,
    config: Annotated[Path | None, _flag("study.toml", "A study file. Flags win over it.")] = None,
    assignments: flags.Set = None,
    plugins: flags.PluginFiles = None,
    holdout: Annotated[
        list[str] | None, _flag("SITE[,SITE...]", "Hold out these, one at a time. Default: each.", _FOLDS)
    ] = None,
    folds: Annotated[int | None, _flag("K", "Put whole sites into K folds.", _FOLDS)] = None,
    test_site: Annotated[
        list[str] | None, _flag("SITE", "Train one model without these sites. Repeatable.", _FOLDS)
    ] = None,
    split_column: Annotated[
        str | None, _flag("NAME", "Take train, validation and test from the table.", _FOLDS)
    ] = None,
    protocol: Annotated[str | None, _flag("NAME", "A plugin that makes the folds.", _FOLDS)] = None,
    min_site_size: Annotated[
        int | None, _flag("N", "Smaller sites train as one domain. Default: 20.", _FOLDS)
    ] = None,
    metric: Annotated[
        str | None, _flag("NAME", "balanced_accuracy (default), accuracy or auc.", _SCORING)
    ] = None,
    labels: Annotated[
        str | None, _flag("slide|patch|patient", "What is scored. Default: from the data.", _SCORING)
    ] = None,
    by: Annotated[
        list[str] | None, _flag("COLUMN[:CUT]", "Also score subgroups. Repeatable.", _SCORING)
    ] = None,
    min_class_count: Annotated[
        int | None, _flag("N", "Score only classes with N samples at a site.", _SCORING)
    ] = None,
    local_labels: Annotated[
        str | None, _flag("N[,N...]", "Rehearse adapting with N labelled patients.", _SCORING)
    ] = None,
    adapter: Annotated[
        list[str] | None, _flag("A[,B...]", "Adapters for that. Default: anchored.", _SCORING)
    ] = None,
    tune: Annotated[
        list[str] | None, _flag("A[,B...]", "full (default), frozen, last:N or lora:RANK.", _TRAINING)
    ] = None,
    frozen: Annotated[
        bool, Option("--frozen", help="The same as --tune frozen.", rich_help_panel=_TRAINING)
    ] = False,
    weights: Annotated[
        str | None, _flag("none|FILE", "Start from scratch or from a file. Default: pretrained.", _TRAINING)
    ] = None,
    aggregator: Annotated[
        list[str] | None,
        _flag(
            "A[,B...]",
            "pooled (default on features), mean (on pixels), abmil, confident, majority.",
            _TRAINING,
        ),
    ] = None,
    steps: Annotated[
        int | None, _flag("N", "Updates per run. Default: 1000, or 100 to 400 if pooled.", _TRAINING)
    ] = None,
    batch_size: Annotated[
        int | None, _flag("N", "Rounded for balance. Default: 48, or 96 if pooled.", _TRAINING)
    ] = None,
    crop: Annotated[int | None, _flag("PX", "Take each patch's centre.", _TRAINING)] = None,
    input_size: Annotated[int | None, _flag("PX", "Then resize it.", _TRAINING)] = None,
    search: Annotated[int | None, _flag("N", "Trials of random search for every arm.", _TRAINING)] = None,
    select: Annotated[
        str | None,
        _flag(
            "RULE",
            "patient-folds (default if pooled), source-validation, leave-one-site-out or last-step.",
            _TRAINING,
        ),
    ] = None,
    preset: Annotated[str | None, _flag("paper", "The paper's setting, exactly.", _TRAINING)] = None,
    task: flags.Task = None,
    where: flags.Where = None,
    merge: flags.Merge = None,
    sampler: flags.Sampler = None,
    size: flags.Size = None,
    mpp: flags.Mpp = None,
    level: flags.Level = None,
    max_patches: flags.MaxPatches = None,
    regions: flags.Regions = None,
    strict: flags.Strict = False,
    store: Annotated[
        Path | None, Option(metavar="DIR", help="Reuse the --out of `dgpath tile`.", rich_help_panel="Tiling")
    ] = None,
    path_column: flags.PathColumn = None,
    label_column: flags.LabelColumn = None,
    site_column: flags.SiteColumn = None,
    patient_column: flags.PatientColumn = None,
    slide_column: flags.SlideColumn = None,
    time_column: flags.TimeColumn = None,
    event_column: flags.EventColumn = None,
    clinical: flags.Clinical = None,
    root: flags.Root = None,
    executor: flags.ExecutorName = None,
    workers: flags.Workers = None,
    device: flags.Device = None,
    precision: Annotated[
        str | None,
        Option(
            metavar="auto|bf16|fp32",
            help="auto is bf16 where the hardware is faster in it.",
            rich_help_panel=_EXECUTION,
        ),
    ] = None,
    cache: flags.Cache = None,
    no_report: Annotated[
        bool, Option("--no-report", help="Leave report.html for `dgpath report`.", rich_help_panel=_EXECUTION)
    ] = False,
) -> None:
    """Hold out each site in turn, and say whether each method beats ERM there. Run it again to resume.

    Lists in --algo, --backbone, --tune and --aggregator multiply into arms.

    Example: `dgpath bench --data manifest.csv --algo masf,recommended --out study`
    """
    given = flags.given(**locals())
    keep_freed_memory()
    # A study file may name another folder, and a dry run has its own output.
    receipt = None if config or dry_run else Receipt(Path(out or "dgpath-out").expanduser())
    if receipt and (results := receipt.results()):
        return _show_again(results, receipt.out)

    from dgpath.bench.request import Request
    from dgpath.plugin.settings import parse_assignments

    for key in ("config", "assignments", "dry_run", "no_report"):
        given.pop(key, None)
    for key in given.keys() & {"backbone", "tune", "aggregator"}:
        given[key] = ",".join(given[key])
    request = Request.of(
        config, parse_assignments(assignments or ()), given | ({"report": False} if no_report else {})
    )
    if dry_run:
        from dgpath.bench import dry_run as estimate

        return estimate.dry_run(request, make_console())

    from dgpath.bench.study import conduct

    if conduct(request, make_console(), shlex.join(["dgpath", *sys.argv[1:]]), receipt=receipt).failures:
        raise typer.Exit(1)
    return None


def _show_again(results: dict[str, Any], out: Path) -> None:
    from dgpath.report.terminal import print_results

    console, runs = make_console(), len({run["folder"] for run in results["runs"] + results["final"]})
    for message in results["cohort"]["warnings"]:
        warn(console, message)
    console.print(f"Runs: {runs} ({runs} finished already). No file has changed since.", soft_wrap=True)
    print_results(console, results)
    if results["config"]["report"]:
        console.print(f"Report: {out / 'report.html'}", soft_wrap=True)
    console.print(f"Results, predictions and models: {out}", soft_wrap=True)
