"""What a model is to predict on: the files, checked against the model, with slides tiled."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from dgpath.data.cohort import Cohort, ItemKind
from dgpath.data.loading import load_cohort
from dgpath.data.patch_files import common_size, spread_sample
from dgpath.errors import InputError
from dgpath.executors.local import LocalExecutor, available_cores
from dgpath.plugin.settings import Settings
from dgpath.prediction.folder import HEAT_MAPS
from dgpath.prediction.resolution import resolution_warnings, tile_options
from dgpath.slides.jobs import SlideJob
from dgpath.slides.store import PatchStore
from dgpath.slides.tiling import tile_slides
from dgpath.training.card import ModelCard


@dataclass(frozen=True)
class Inputs:
    """``items`` are a cohort's rows with ``status``, ``patches``, ``reason``, ``warnings`` and ``store``."""

    kind: ItemKind
    items: pd.DataFrame
    warnings: list[str]


def find_inputs(data: Any, card: ModelCard, user: Mapping[str, Any], cache: Path, out: Path) -> Inputs:
    """``user`` is the tree of the user's settings."""
    if isinstance(data, str | Path) and (Path(data) / "manifest.csv").is_file():
        data = Path(data) / "manifest.csv"
    settings = Settings(user, sections=("tile", "table"))
    if not isinstance(data, Cohort):
        data = load_cohort(data, labelled=False, settings=settings, cache=cache, allow_missing=True)
    if (data.kind == "features") != (card.backbone is None):
        wanted = "slides or patches" if card.backbone else "feature files"
        given = "feature files" if data.kind == "features" else data.kind
        raise InputError(
            f"This model was trained on {wanted}, but the input holds {given}. Give it {wanted}."
        )
    if data.kind != "slides" and (flags := list(user.get("tile", {}))):
        raise InputError(
            f"The tiling option {flags[0]} is for slides, but the input holds {data.kind}. "
            "Leave it out, or have images tiled with --set table.kind=slides."
        )
    # The output may lie within the input's folder.
    items = data.items[~data.items["path"].str.startswith(f"{out.resolve() / HEAT_MAPS}/")]
    if items.empty:
        raise InputError(f"The input holds only the heat maps in {out}. Give slides, patches or features.")
    items = items.reset_index(drop=True).assign(status="ok", patches=0, reason="", warnings="", store="")
    if "missing" in items:
        items.loc[items["missing"], ["status", "reason"]] = "failed", "There is no such file. Check the path."
    return Inputs(data.kind, items, list(data.warnings))


def tile_inputs(
    inputs: Inputs,
    card: ModelCard,
    user: Mapping[str, Any],
    cache: Path,
    workers: int | None,
    console: Console,
) -> Inputs:
    """Afterwards ``mpp`` is that of each slide's patches. The stores are those that a study would use."""
    options, items, warnings = tile_options(card, user), inputs.items, list(inputs.warnings)
    assert card.geometry is not None
    if options.size != card.geometry.patch_size:
        raise InputError(f"The model takes patches of {card.geometry.patch_size} px. Leave out tile.size.")
    if card.tiling and card.tiling.get("regions") and not options.regions:
        warnings.append("The model was trained within drawn regions. Without --regions it scores all tissue.")
    rows = items[["id", "path", "mpp"]].itertuples(index=False)
    slides = tile_slides(
        [SlideJob(slide, Path(path), mpp) for slide, path, mpp in rows],
        options,
        cache / "patches",
        executor=LocalExecutor(available_cores() if workers is None else workers, threads=1),
        console=console,
    )
    items = items.assign(
        status=[slide.status for slide in slides],
        reason=[slide.reason for slide in slides],
        warnings=[" ".join(slide.warnings) for slide in slides],
        store=[str(slide.store or "") for slide in slides],
        mpp=pd.Series(
            [PatchStore(slide.store).mpp if slide.store else None for slide in slides], dtype=float
        ),
    )
    warnings += resolution_warnings(card, items[items["status"] == "ok"], options.size)
    return Inputs(inputs.kind, items, warnings)


def patch_warnings(inputs: Inputs, card: ModelCard) -> list[str]:
    sides = []
    for path in spread_sample(inputs.items["path"].to_numpy(object), 200):
        with suppress(InputError):  # Scoring reports the bad files.
            sides.append(common_size([path]))
    return resolution_warnings(card, inputs.items, max(sides, key=sides.count)) if sides else []
