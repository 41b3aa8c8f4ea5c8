import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dgpath.allocator import keep_freed_memory
from dgpath.cli import flags
from dgpath.console import make_console

_TRAINING, _COMPARING, _EXECUTION = "Training", "Comparing", "Execution"


def command(
    data: Annotated[
        str | None,
        Option(
            metavar="PATH|NAME",
            help="A manifest, `<site>/<class>/` folders or a dataset. Default: a synthetic cohort.",
        ),
    ] = None,
    algo: Annotated[
        list[str] | None,
        Option(metavar="A[,B...]", help="Arms to compare with ERM, such as masf or coral+hed."),
    ] = None,
    backbone: Annotated[
        str | None, Option(metavar="NAME", help="alexnet, resnet18 (default), resnet50, cnn3 or timm:NAME.")
    ] = None,
    weights: Annotated[
        str | None,
        Option(metavar="none|FILE", help="Start from scratch or from a file. Default: pretrained."),
    ] = None,
    preset: Annotated[str | None, Option(metavar="paper", help="The paper's setting, exactly.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The study folder. Default: dgpath-out.")] = None,
    config: Annotated[
        Path | None, Option(metavar="study.toml", help="A study file. Flags win over it.")
    ] = None,
    assignments: flags.Set = None,
    plugins: flags.PluginFiles = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, and estimate time and disk.")] = False,
    steps: Annotated[
        int | None, Option(help="Updates per run. Default: 1000.", rich_help_panel=_TRAINING)
    ] = None,
    batch_size: Annotated[
        int | None,
        Option(help="Total over source sites, rounded for balance. Default: 48.", rich_help_panel=_TRAINING),
    ] = None,
    crop: Annotated[
        int | None, Option(metavar="PX", help="Take each patch's centre.", rich_help_panel=_TRAINING)
    ] = None,
    input_size: Annotated[
        int | None, Option(metavar="PX", help="Then resize it.", rich_help_panel=_TRAINING)
    ] = None,
    frozen: Annotated[
        bool,
        Option("--frozen", help="Run the backbone once; train on its features.", rich_help_panel=_TRAINING),
    ] = False,
    aggregator: Annotated[
        str | None,
        Option(
            metavar="NAME", help="mean (default), confident, majority or abmil.", rich_help_panel=_TRAINING
        ),
    ] = None,
    final: Annotated[
        bool, Option("--final", help="Also train each arm on all sites.", rich_help_panel=_TRAINING)
    ] = False,
    holdout: Annotated[
        list[str] | None,
        Option(
            metavar="SITE", help="Hold out this site. Repeatable. Default: each.", rich_help_panel=_COMPARING
        ),
    ] = None,
    seeds: Annotated[
        int | None, Option(help="Number of seeds. Default: 3.", rich_help_panel=_COMPARING)
    ] = None,
    labels: Annotated[
        str | None,
        Option(
            metavar="slide|patch", help="What is scored. Default: from the data.", rich_help_panel=_COMPARING
        ),
    ] = None,
    search: Annotated[
        int | None,
        Option(metavar="N", help="Trials of random search for every arm.", rich_help_panel=_COMPARING),
    ] = None,
    select: Annotated[
        str | None,
        Option(
            metavar="RULE",
            help="source-validation (default), leave-one-site-out or last-step.",
            rich_help_panel=_COMPARING,
        ),
    ] = None,
    min_class_count: Annotated[
        int | None,
        Option(metavar="N", help="Score only classes with N samples at a site.", rich_help_panel=_COMPARING),
    ] = None,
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
    """Hold out each site in turn, and say whether each method beats ERM there. Run it again to resume."""
    given = flags.given(**locals())
    keep_freed_memory()

    from dgpath.bench.config import Request
    from dgpath.plugin.settings import parse_assignments

    for key in ("config", "assignments", "dry_run", "no_report"):
        given.pop(key, None)
    request = Request.of(
        config, parse_assignments(assignments or ()), given | ({"report": False} if no_report else {})
    )
    if dry_run:
        from dgpath.bench.estimate import rehearse

        return rehearse(request, make_console())

    from dgpath.bench.study import conduct

    if conduct(request, make_console(), shlex.join(["dgpath", *sys.argv[1:]])).failures:
        raise typer.Exit(1)
    return None
