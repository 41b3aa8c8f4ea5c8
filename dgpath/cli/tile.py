from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dgpath.cli import flags
from dgpath.console import make_console, warn
from dgpath.errors import InputError, unknown_name


def command(
    slides: Annotated[
        list[Path], Argument(metavar="SLIDE|FOLDER|MANIFEST", help="Slides and folders, or one manifest.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="Folder for the patch stores, masks and slides.csv.")],
    preset: Annotated[
        str | None, Option(metavar="paper", help="The paper's tiling: 40× only, plain Otsu, no filters.")
    ] = None,
    sampler: flags.Sampler = None,
    size: flags.Size = None,
    mpp: flags.Mpp = None,
    level: flags.Level = None,
    max_patches: flags.MaxPatches = None,
    regions: flags.Regions = None,
    strict: flags.Strict = False,
    assignments: flags.Set = None,
    plugin_files: flags.PluginFiles = None,
    path_column: flags.PathColumn = None,
    slide_column: flags.SlideColumn = None,
    root: flags.Root = None,
    executor: flags.ExecutorName = None,
    workers: flags.Workers = None,
) -> None:
    """Cut slides into patches of tissue. Run it again to resume; `bench` can reuse the folder.

    Example: `dgpath tile slides/ --out tiles --mpp 0.5`
    """
    from dgpath.data.tables import TABLE_SUFFIXES
    from dgpath.executors.choose import make_executor
    from dgpath.plugin.registry import registry
    from dgpath.plugin.settings import Settings, parse_assignments
    from dgpath.slides.options import PAPER_TILING, TileOptions
    from dgpath.slides.tiling import SlideJob, find_jobs, tile_into_folder

    if preset not in (None, "paper"):
        raise unknown_name("preset", str(preset), ["paper"])
    if mpp is not None and level is not None:
        raise InputError("--mpp and --level both set the resolution. Give one of them.")
    for file in plugin_files or ():
        registry().add(file)
    given = flags.given(
        sampler=sampler, size=size, mpp=mpp, level=level, max_patches=max_patches, regions=regions
    )
    settings = Settings(
        PAPER_TILING if preset else {},
        parse_assignments(assignments or ()),
        {"tile": given},
        sections=("tile", "table", "slurm"),
    )
    options = settings.build(TileOptions)
    pool = make_executor(executor or "local", settings, workers=workers, log_folder=out / "logs", threads=1)
    console = make_console()

    if len(slides) == 1 and slides[0].suffix.lower() in TABLE_SUFFIXES and not slides[0].is_dir():
        from dgpath.data.loading import load_cohort

        columns = flags.given(path_column=path_column, slide_column=slide_column, root=root)
        cohort = load_cohort(slides[0], labelled=False, kind="slides", settings=settings, **columns)
        for message in cohort.warnings:
            warn(console, message)
        rows = cohort.items[["id", "path", "mpp"]].itertuples(index=False)
        jobs = [SlideJob(slide_id, Path(path), stated_mpp) for slide_id, path, stated_mpp in rows]
    else:
        jobs = find_jobs(slides, out, console)

    results = tile_into_folder(jobs, options, out, executor=pool, console=console)
    failed = [result for result in results if result.status == "failed"]
    if failed and (strict or len(failed) == len(results)):
        raise InputError(
            f"{len(failed):,} of {len(results):,} slides failed. {failed[0].id}: {failed[0].reason}"
        )
