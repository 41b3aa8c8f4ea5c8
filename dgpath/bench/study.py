"""A study from start to end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from pandas.api.types import is_list_like
from rich.console import Console

from dgpath.bench.config import Request
from dgpath.bench.execution import execute
from dgpath.bench.folder import claim, publish
from dgpath.bench.overview import describe_plan, describe_setup
from dgpath.bench.plan import make_plan
from dgpath.bench.prepared import prepare
from dgpath.bench.resources import executor_for
from dgpath.bench.results import collect
from dgpath.bench.setup import set_up
from dgpath.bench.unused import unused_settings
from dgpath.console import make_console, warn
from dgpath.data.inspection import inspect_cohort
from dgpath.errors import InputError
from dgpath.executors.local import available_cores
from dgpath.plugin.registry import registry
from dgpath.report.terminal import print_results
from dgpath.slides.tiling import tile_slides


@dataclass(frozen=True)
class StudyResult:
    """A study's ``folder``, and its ``results`` as ``results.json`` holds them."""

    folder: Path
    results: dict[str, Any]

    @property
    def comparisons(self) -> list[dict[str, Any]]:
        """Each arm against ERM: ``algo``, ``baseline``, ``delta``, ``low``, ``high``, ``verdict``."""
        return self.results["comparisons"]

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The runs that failed: ``algo``, ``seed``, ``holdout``, ``error``."""
        return self.results["failures"]

    def __repr__(self) -> str:
        verdicts = {f"{each['algo']} vs {each['baseline']}": each["verdict"] for each in self.comparisons}
        return f"StudyResult({str(self.folder)!r}, {verdicts}, failures={len(self.failures)})"


def run_study(
    data: Any = None,
    algo: str | type | Sequence[str | type] | None = None,
    backbone: str | type | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    config: str | Path | None = None,
    plugins: str | Path | type | Sequence[str | Path | type] = (),
    quiet: bool = False,
    **flags: Any,
) -> StudyResult:
    """Hold out each site in turn and compare ``algo`` with ERM, as ``dgpath bench`` does.

    ``data`` is a path, a dataset's name, a DataFrame or a `Cohort`. ``algo``, ``backbone`` and ``plugins``
    take classes too. ``settings`` holds what ``--set`` would, ``config`` is a study file, and the other
    keywords are the command's flags, such as ``out``, ``seeds``, ``steps``, ``holdout`` and ``frozen``.

    Wrong input raises `InputError`. A failed run raises nothing: see ``failures``.
    """

    def name_of(plugin: Any) -> Any:
        if isinstance(plugin, type):
            registry().add(plugin)
        return getattr(plugin, "name", plugin) if isinstance(plugin, type) else plugin

    if "dry_run" in flags:
        raise InputError("Dry runs are for the command line: use `dgpath bench --dry-run`.")
    plugins = [plugins] if isinstance(plugins, str | Path | type) else plugins
    for plugin in plugins:
        name_of(plugin)
    is_named = isinstance(data, str | Path)
    given = {
        "data": str(data) if is_named else None if data is None else f"<a {type(data).__name__} in Python>",
        "algo": algo and [name_of(each) for each in ([algo] if isinstance(algo, str | type) else algo)],
        "backbone": name_of(backbone),
        "plugins": [str(each) for each in plugins if not isinstance(each, type)] or None,
        **{key: str(value) if isinstance(value, Path) else name_of(value) for key, value in flags.items()},
    }
    if (sites := given.get("holdout")) is not None:
        given["holdout"] = [str(site) for site in (sites if is_list_like(sites) else [sites])]
    given = {key: value for key, value in given.items() if value is not None}
    request = Request.of(Path(config) if config else None, settings or {}, given)
    return conduct(request, make_console(quiet=quiet), request.command, None if is_named else data)


def conduct(request: Request, console: Console, command: str, data: Any = None) -> StudyResult:
    setup = set_up(request, data)
    options = setup.options
    out = claim(options.out)
    describe_setup(console, setup)
    warnings = [*unused_settings(request, setup), *inspect_cohort(setup.cohort).warnings]
    for message in warnings:
        warn(console, message)

    tiling_executor = executor_for(setup, out, options.workers or available_cores(), threads=1)
    store = options.store or setup.cache / "patches"
    tiler = partial(tile_slides, store_folder=store, executor=tiling_executor, console=console)
    cohort, later = prepare(
        setup.cohort, setup.tiling, tiler, per_cell=options.patches_per_cell, strict=options.strict
    )
    plan = make_plan(setup, cohort, out)
    for message in (*later, *plan.warnings):
        warnings.append(message)
        warn(console, message)
    describe_plan(console, plan)

    failures = execute(plan, console)
    with FileLock(out / ".lock"):
        collected = collect(plan, failures, warnings, command)
        archive = publish(out, collected)
        print_results(console, collected.results)
        if options.report and collected.results["runs"]:
            from dgpath.report.page import write_report  # Not at the top: it brings matplotlib and UMAP.

            with console.status("Writing the report"):
                console.print(f"Report: {write_report(out)}", soft_wrap=True)
    console.print(f"Results, predictions and models: {out}", soft_wrap=True)
    if collected.results["final"]:
        console.print(f"Models trained on all sites: {out / 'final'}", soft_wrap=True)
    if archive:
        console.print(f"The folder's earlier results are kept in {archive}", soft_wrap=True)
    return StudyResult(out, collected.results)
