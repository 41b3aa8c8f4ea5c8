"""Prediction from start to end."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from dgpath.console import make_console, progress_bar, warn
from dgpath.data.table_options import TableOptions
from dgpath.data.wording import counted, some
from dgpath.errors import InputError, unknown_name
from dgpath.files import default_cache
from dgpath.plugin.base import fields_of
from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.registry import registry
from dgpath.plugin.settings import Tree, merge
from dgpath.prediction import folder
from dgpath.prediction.heat_map import write_heat_map
from dgpath.prediction.inputs import Inputs, find_inputs, patch_warnings, tile_inputs
from dgpath.prediction.patch_map import PatchMap
from dgpath.prediction.qupath import write_geojson
from dgpath.prediction.scoring import Scorer
from dgpath.spreadsheet import write_csv
from dgpath.training.model import Model, load_model

_SECTION_OF = dict.fromkeys(("mpp", "level", "max_patches", "regions"), "tile")
_SECTION_OF |= dict.fromkeys(fields_of(TableOptions), "table")
_STATUS_COLUMNS = ["id", "status", "patches", "reason", "warnings", "mpp", "heatmap", "geojson"]
_MOST_WARNINGS = 10


def predict(
    model: str | Path | Model,
    data: Any,
    out: str | Path,
    *,
    labels: str | None = None,
    settings: Mapping[str, Any] | None = None,
    plugins: str | Path | type | Sequence[str | Path | type] = (),
    device: str = "auto",
    workers: int | None = None,
    cache: str | Path | None = None,
    quiet: bool = False,
    **flags: Any,
) -> pd.DataFrame:
    """Apply a saved model as ``dgpath predict`` does, and return the table of probabilities.

    ``data`` is a file, a folder, a manifest, a DataFrame or a `Cohort`. ``settings`` holds what ``--set``
    would, and the other keywords are the command's flags, such as ``mpp``, ``max_patches`` and ``regions``.

    A bad file raises nothing while others are sound: see ``status.csv``. For research, not for diagnosis.
    """
    if labels not in (None, "slide", "patch"):
        raise unknown_name("level of labels", str(labels), ("slide", "patch"))
    for plugin in [plugins] if isinstance(plugins, str | Path | type) else plugins:
        registry().add(plugin if isinstance(plugin, type) else Path(plugin))
    user, console = _settings(settings or {}, flags), make_console(quiet=quiet)
    model = model if isinstance(model, Model) else _load(model, device)
    card, out, cache = model._card, Path(out).expanduser(), Path(cache or default_cache())
    inputs = find_inputs(data, card, user, cache, out)
    with folder.staged(out) as stage:
        if inputs.kind == "slides":
            inputs = tile_inputs(inputs, card, user, cache, workers, console)
        per_slide = (labels or card.labels) == "slide"
        for message in inputs.warnings + (patch_warnings(inputs, card) if inputs.kind == "patches" else []):
            warn(console, message)
        if per_slide and (loose := (inputs.items["slide"] == "").sum()):
            warn(
                console,
                f"Patches that name no slide ({loose:,}) get a row each. For a slide's prediction, give a "
                "manifest with a slide column.",
            )
        table = _score(model, inputs, per_slide, stage, console)
        write_csv(table, stage / folder.PREDICTIONS)
        write_csv(inputs.items[_STATUS_COLUMNS].round({"mpp": 5}), stage / folder.STATUS)
    _summarise(console, inputs, table, out)
    console.print(_footnote(model), soft_wrap=True)
    return table


def _settings(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> Tree:
    for name in flags.keys() - _SECTION_OF.keys():
        raise unknown_name("option of predict", name, _SECTION_OF)
    given = {f"{_SECTION_OF[name]}.{name}": value for name, value in flags.items() if value is not None}
    return merge(settings, given)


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


def _score(model: Model, inputs: Inputs, per_slide: bool, stage: Path, console: Console) -> pd.DataFrame:
    items, tables = inputs.items, []
    items[["heatmap", "geojson"]] = ""
    scorer = Scorer(model, inputs.kind, items, per_slide)
    with model._runtime.applied(), progress_bar(console) as progress:
        bar = progress.add_task("Predicting", total=int((items["status"] == "ok").sum()))
        for rows in scorer.groups():
            if scored := scorer.score(rows):
                tables.append(scored.rows)
                if scored.patches:
                    slide = title = rows["id"].iloc[0]
                    if per_slide:
                        name = scored.rows["predicted"].iloc[0]
                        title = f"{slide}: {name} ({scored.rows[f'p_{name}'].iloc[0]:.2f})"
                    for column, text in _draw(scored.patches, slide, title, _footnote(model), stage).items():
                        items.loc[rows.index, column] = text
                elif inputs.kind == "features":
                    items.loc[rows.index, "warnings"] = "No heat map: the file has no coordinates."
            progress.advance(bar, len(rows))
    if not tables:
        first = f"{items['id'][0]}: {items['reason'][0]}"
        raise InputError(f"Nothing could be scored in {counted(len(items), 'file')}. {first}")
    return pd.concat(tables, ignore_index=True)


def _draw(patches: PatchMap, slide: str, title: str, footnote: str, stage: Path) -> dict[str, str]:
    """Write a slide's two files, and return its cells of the status table."""
    cells = {"heatmap": folder.heat_map_file(slide)}
    write_heat_map(patches, title, footnote, stage / cells["heatmap"])
    if not patches.places.in_pixels:
        return cells | {
            "warnings": "No GeoJSON: the coordinates are in µm. Give a manifest with an mpp column."
        }
    write_geojson(patches, stage / folder.geojson_file(slide))
    return cells | {"geojson": folder.geojson_file(slide)}


def _footnote(model: Model) -> str:
    return (
        "For research, not for diagnosis."
        + " The model was trained on synthetic data." * model._card.synthetic
    )


def _summarise(console: Console, inputs: Inputs, table: pd.DataFrame, out: Path) -> None:
    items = inputs.items
    left_out = items[items["status"] != "ok"]
    noted = items[items["warnings"] != ""]
    notes = [
        f"{some(ids)}: Left out ({status}). {reason}"
        for (status, reason), ids in left_out.groupby(["status", "reason"], sort=False)["id"]
    ] + [f"{some(ids)}: {note}" for note, ids in noted.groupby("warnings", sort=False)["id"]]
    for note in notes[:_MOST_WARNINGS]:
        warn(console, note)
    if len(notes) > _MOST_WARNINGS:
        warn(console, f"{len(notes) - _MOST_WARNINGS:,} more are in {folder.STATUS}.")
    states = ", ".join(f"{(items['status'] == state).sum():,} {state}" for state in ("ok", "empty", "failed"))
    calls = ", ".join(f"{name} {count:,}" for name, count in table["predicted"].value_counts().items())
    files = [folder.PREDICTIONS, folder.STATUS]
    files += [
        f"{name}/"
        for name, column in ((folder.HEAT_MAPS, "heatmap"), (folder.QUPATH, "geojson"))
        if (items[column] != "").any()
    ]
    console.print(f"Files: {states}. Predicted: {calls}.", soft_wrap=True)
    console.print(f"In {out}: {', '.join(files)}", soft_wrap=True)
