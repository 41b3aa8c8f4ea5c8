"""What a model is applied to: the user's files, checked against the model, with any slides tiled."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pandas as pd
from rich.console import Console

from dgpath.cohort.cohort import Cohort, ItemKind, LeftOut
from dgpath.cohort.feature_table import require_same_titles
from dgpath.cohort.loading import load_cohort
from dgpath.cohort.patch_files import common_size, spread_sample
from dgpath.cohort.patients import patients_of
from dgpath.deploy.labels import read_with_labels
from dgpath.executors.local import LocalExecutor, available_cores
from dgpath.keywords import Plugins, add_plugins, settings_tree
from dgpath.messages import InputError, Notice, counted, make_console, some, unknown_name, warn
from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.settings import Settings, Tree, merge
from dgpath.slides.jobs import SlideJob
from dgpath.slides.options import TileOptions
from dgpath.slides.store.patches import PatchStore
from dgpath.slides.tiling import tile_slides
from dgpath.storage import HISTORY, OutputFolder, default_cache
from dgpath.training.card import ModelCard
from dgpath.training.model import Model, load_model

SECTIONS = ("tile", "table")
_RESOLUTION_TOLERANCE = 0.1
_PICTURE_FOLDERS = ("heatmaps", "figures", HISTORY)


@dataclass(frozen=True)
class Deployment:
    """What every command that applies a model starts from.

    ``user`` holds the user's settings and flags, and ``features`` any array that was given in memory.
    """

    model: Model
    out: OutputFolder
    user: Tree
    cache: Path
    workers: int | None
    console: Console
    features: Any = None

    @classmethod
    def of(
        cls,
        command: str,
        model: str | Path | Model,
        out: str | Path,
        settings: Mapping[str, Any] | None = None,
        plugins: Plugins = (),
        device: str = "auto",
        workers: int | None = None,
        cache: str | Path | None = None,
        quiet: bool = False,
        batch_size: int | None = None,
        **flags: Any,
    ) -> Self:
        """From the name of a ``command`` and the arguments that `predict` describes."""
        if batch_size is not None and batch_size < 1:
            raise InputError(f"--batch-size takes 1 or more, not {batch_size}.")
        features = None if isinstance(flags.get("features"), str | Path) else flags.pop("features", None)
        user, console = settings_tree(settings, flags), make_console(quiet=quiet)
        add_plugins(plugins)
        model = model if isinstance(model, Model) else _load(model, device)
        if batch_size:
            model = copy.copy(model)
            model.chunk_size = batch_size
        cache = Path(cache or default_cache()).expanduser()
        return cls(model, OutputFolder(out, command, console), user, cache, workers, console, features)

    @property
    def settings(self) -> Settings:
        return Settings(self.user, sections=SECTIONS)

    @property
    def footnote(self) -> str:
        synthetic = " The model was trained on synthetic data." if self.model.card.synthetic else ""
        return f"For research, not for diagnosis.{synthetic}"

    def check_out(self, data: Any, *outputs: str) -> None:
        """Refuse at once if writing the ``outputs`` would displace the input or another command's results."""
        given = [data, *self.user.get("table", {}).values(), *self.user.get("tile", {}).values()]
        self.out.check(*outputs, inputs=[each for each in given if isinstance(each, str | Path)])

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)


@dataclass(frozen=True)
class Inputs:
    """The files that a model is applied to.

    ``items`` are a cohort's rows with more columns: ``owner`` says whose each file is, ``store`` is a slide's
    patch store, and ``status``, ``patches``, ``reason`` and ``warnings`` say what became of the file.
    ``covariates`` are the other columns of the user's table, indexed by the items' ``id``, and ``left_out``
    counts the rows of that table that are not among the items.
    """

    kind: ItemKind
    items: pd.DataFrame
    warnings: list[str]
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame)
    left_out: Sequence[LeftOut] = ()


def find_inputs(job: Deployment, data: Any, *, with_labels: bool = True) -> Inputs:
    """List the files in ``data``, and refuse them if they are not of the kind that the model takes."""
    card, folder = job.model.card, Path(data).expanduser() if isinstance(data, str | Path) else None
    if folder and (folder / "manifest.csv").is_file():
        data, folder = folder / "manifest.csv", None

    def read(task: str | None = None, **columns: Any) -> Cohort:
        options = {
            "task": task,
            "cache": job.cache,
            "allow_missing": True,
            "features": job.features,
            **columns,
        }
        return load_cohort(data, labelled=False, settings=job.settings, **options)

    cohort = read_with_labels(read, job.model, job.user.get("table", {})) if with_labels else read()
    if (cohort.kind == "features") != (card.backbone is None):
        wanted = "slides or patches" if card.backbone else "feature files"
        given = "feature files" if cohort.kind == "features" else cohort.kind
        raise InputError(
            f"This model was trained on {wanted}, but the input holds {given}. Give it {wanted}."
        )
    require_same_titles(cohort.feature_titles, card.feature_titles)
    if cohort.kind != "slides" and (flags := list(job.user.get("tile", {}))):
        raise InputError(
            f"The tiling option {flags[0]} is for slides, but the input holds {cohort.kind}. "
            "Leave it out, or have images tiled with --set table.kind=slides."
        )
    items = cohort.items
    if folder and folder.is_dir():
        # The output may lie within the input's folder, and its pictures are not tissue.
        items = items[~items["path"].str.startswith(tuple(f"{job.out.path / n}/" for n in _PICTURE_FOLDERS))]
    if items.empty:
        raise InputError(f"The input holds only pictures from {job.out.path}. Give slides or patches.")
    items = items.reset_index(drop=True).assign(status="ok", patches=0, reason="", warnings="", store="")
    if "missing" in items:
        items.loc[items["missing"], ["status", "reason"]] = "failed", "There is no such file. Check the path."
    covariates = cohort.covariates.set_axis(pd.Index(cohort.items["id"]))
    return Inputs(
        cohort.kind,
        items.assign(owner=patients_of(items)),
        list(cohort.warnings),
        covariates,
        cohort.left_out,
    )


def prepare_inputs(job: Deployment, inputs: Inputs) -> Inputs:
    """Tile slides or check patches, and print what the user should know before they are scored."""
    if inputs.kind == "slides":
        inputs = _tile(job, inputs)
    elif inputs.kind == "patches":
        inputs = _check_patches(job.model.card, inputs)
    for message in inputs.warnings:
        warn(job.console, message)
    return inputs


def _load(path: str | Path, device: str) -> Model:
    if device not in (devices := ("auto", "cpu", "cuda")):
        raise unknown_name("device", device, devices)
    try:
        return load_model(Path(path).expanduser(), device=device)
    except InputError as error:
        if not str(error).startswith(tuple(f"Unknown {kind} " for kind in KINDS)):
            raise
        raise InputError(
            f"The model needs a plugin that is not here: install it, or give its file with --plugin. {error}"
        ) from error


def _tile(job: Deployment, inputs: Inputs) -> Inputs:
    """Afterwards ``mpp`` is that of each slide's patches. The stores are those that a study would use."""
    card, options, warnings = job.model.card, _tile_options(job), list(inputs.warnings)
    if card.tiling and card.tiling.get("regions") and not options.regions:
        warnings.append(
            Notice("The model was trained within drawn regions. Without --regions it scores all tissue.")
        )
    items = _tiled(job, inputs.items, options)
    is_off = _is_off(items["mpp"], card)
    if {"mpp", "level"} & job.user.get("tile", {}).keys():
        for mpp, ids in items["id"][is_off].groupby(items["mpp"][is_off].map("{:.2g}".format)):
            text = f"As you asked, the model sees patches of {mpp} µm/px but was trained at {card.mpp:.2g}."
            warnings.append(Notice(text, f"This concerns {some(ids)}."))
    elif options.level is not None and is_off.any():
        # The model's pyramid level has another resolution on these slides' scanner.
        as_trained = TileOptions(**options.options | {"level": None, "mpp": card.mpp})
        items.loc[is_off] = _tiled(job, inputs.items[is_off], as_trained)
    return replace(inputs, items=items, warnings=warnings + _unknown_resolution(items, card))


def _tile_options(job: Deployment) -> TileOptions:
    """The options that the model was saved with, overridden by the user's."""
    card, size, chosen = job.model.card, job.model.patch_size, job.user.get("tile", {})
    if not (card.tiling or card.mpp or {"mpp", "level"} & chosen.keys()):
        raise InputError(
            "The model was trained on patches of unknown resolution, so it cannot say how to tile slides. "
            "Give those patches' µm/px with --mpp, or a pyramid level with --level."
        )
    saved: Tree = card.tiling or {"size": size} | ({"mpp": card.mpp} if card.mpp else {})
    # The regions were drawn on the study's slides, and a saved level would win over the user's --mpp.
    dropped = {"regions", *(["level"] if "mpp" in chosen else [])}
    saved = {key: value for key, value in saved.items() if key not in dropped}
    # The sampler's options go under its own name, where `--set otsu.KEY` can override them.
    sampler = dict(saved.get("sampler", {"name": "otsu"}))
    name = sampler.pop("name")
    tree = merge({"tile": saved | {"sampler": name}, f"sampler:{name}": sampler})
    options = Settings(tree, job.user, sections=SECTIONS).build(TileOptions)
    if options.size != size:
        raise InputError(f"The model takes patches of {size} px. Leave out tile.size.")
    return options


def _tiled(job: Deployment, items: pd.DataFrame, options: TileOptions) -> pd.DataFrame:
    slides = tile_slides(
        [SlideJob(slide, Path(path), mpp) for slide, path, mpp in items[["id", "path", "mpp"]].to_numpy()],
        options,
        job.cache / "patches",
        executor=LocalExecutor(available_cores() if job.workers is None else job.workers, threads=1),
        console=job.console,
    )
    mpps = [PatchStore(slide.store).mpp if slide.store else None for slide in slides]
    return items.assign(
        status=[slide.status for slide in slides],
        reason=[slide.reason for slide in slides],
        warnings=[" ".join(slide.warnings) for slide in slides],
        store=[str(slide.store or "") for slide in slides],
        mpp=pd.Series(mpps, items.index, dtype=float),
    )


def _check_patches(card: ModelCard, inputs: Inputs) -> Inputs:
    """Leave out the patches that, once resized, would not have the model's resolution."""
    assert card.geometry is not None
    items, warnings, sides = inputs.items.copy(), list(inputs.warnings), []
    for path in spread_sample(items["path"].to_numpy(object), 200):
        with suppress(InputError):  # Scoring reports the bad files.
            sides.append(common_size([path]))
    size = card.geometry.patch_size
    if (side := max(sides, key=sides.count, default=size)) != size:
        warnings.append(
            Notice(f"The patches are {side} px a side, and are resized to the model's {size} px.")
        )
    resized = items["mpp"].astype(float) * side / size
    is_off = _is_off(resized, card) & (items["status"] == "ok")
    items.loc[is_off, "status"] = "failed"
    items.loc[is_off, "reason"] = [
        f"At {size} px it has {mpp:.2g} µm/px, and the model was trained at {card.mpp:.2g}. Cut patches "
        "at that resolution, or give the slides."
        for mpp in resized[is_off]
    ]
    return replace(inputs, items=items, warnings=warnings + _unknown_resolution(items, card))


def _is_off(mpps: pd.Series, card: ModelCard) -> pd.Series:
    """False where either resolution is unknown."""
    return (mpps / (card.mpp or float("nan")) - 1).abs() > _RESOLUTION_TOLERANCE


def _unknown_resolution(items: pd.DataFrame, card: ModelCard) -> list[str]:
    ids = items["id"][items["mpp"].isna() & (items["status"] == "ok")]
    if card.mpp is None or ids.empty:
        return []
    text = (
        f"The resolution is unknown for {counted(len(ids), 'file')}, and the model was trained at "
        f"{card.mpp:.2g} µm/px. Give it in a manifest's mpp column to have it checked."
    )
    return [Notice(text, f"This concerns {some(ids)}.")]
