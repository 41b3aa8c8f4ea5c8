"""The paper's figure: each model's features in a plane, coloured by class and by site."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dgpath.evaluation.layout import plane_layout
from dgpath.files import atomic_path, file_digest
from dgpath.report.drawing import FAINT, add_legend, colour_and_marker, wrapped
from dgpath.report.wording import counted

MOST_LAYOUTS = 24
_LAYOUT_FORMAT = 1
_COLUMNS = 4
_STARTS = {"none": "Untrained backbone", None: "Imported features"}


def choose_embeddings(folder: Path, results: dict[str, Any]) -> tuple[dict[str, dict[str, Path]], str]:
    """The files to draw, as {held-out site: {panel title: file}}, and a sentence on any that are left out."""
    before = _STARTS.get(results["config"]["weights"], "Pretrained backbone")
    runs = {(run["holdout"], run["algo"]): run["folder"] for run in results["runs"] if run["seed"] == 0}
    found = {}
    for site in results["holdouts"]:
        paths = {before: results.get("pretrained_embeddings", {}).get(site)} | {
            arm: f"{runs[site, arm]}/embeddings.npz" for arm in results["summary"] if (site, arm) in runs
        }
        if files := {
            title: folder / path for title, path in paths.items() if path and (folder / path).is_file()
        }:
            found[site] = files
    models = max(map(len, found.values()), default=1)
    sites = list(found)[: max(1, MOST_LAYOUTS // models)]
    cuts = [
        f"the first {shown} of {counted(total, noun)}"
        for shown, total, noun in ((len(sites), len(found), "held-out site"), (MOST_LAYOUTS, models, "model"))
        if shown < total
    ]
    chosen = {site: dict(list(found[site].items())[:MOST_LAYOUTS]) for site in sites}
    return chosen, f"To keep the report quick, this shows {' and '.join(cuts)}." if cuts else ""


def embedding_figure(results: dict[str, Any], holdout: str, files: dict[str, Path], cache: Path) -> Figure:
    """Two panels per model: above, the held-out samples by class; below, with the source sites', by site."""
    classes, sites = results["cohort"]["classes"], results["cohort"]["sites"]
    bands = math.ceil(len(files) / _COLUMNS)
    columns = math.ceil(len(files) / bands)
    height = max(4.7 * bands + 0.2, 0.21 * (len(classes) + len(sites)) + 1)
    figure = Figure((2.3 * columns + 1.9, height), layout="constrained")
    grid = figure.add_gridspec(2 * bands, columns)
    for index, (title, path) in enumerate(files.items()):
        band, column = divmod(index, columns)
        by_class, by_site = (figure.add_subplot(grid[2 * band + row, column]) for row in (0, 1))
        points = _points(path, cache)
        _scatter(by_site, points, "site", sites)
        _scatter(by_class, points[points["held_out"]], "label", classes)
        by_class.set(title=wrapped(title), xlim=by_site.get_xlim(), ylim=by_site.get_ylim())
        if column == 0:
            by_class.set_ylabel("Held-out site, by class")
            by_site.set_ylabel("All sites, by site")
    site_names = [f"{site} (held out)" if site == holdout else site for site in sites]
    add_legend(figure, [("Class", None), *_keys(classes), ("", None), ("Site", None), *_keys(site_names)])
    return figure


def _points(path: Path, cache: Path) -> pd.DataFrame:
    """The samples of an embeddings file with their place in the plane, which is worked out only once."""
    cached = cache / f"{file_digest(path)}.v{_LAYOUT_FORMAT}.npy"
    with np.load(path) as stored:
        if not cached.is_file():
            with atomic_path(cached) as partial, partial.open("wb") as file:
                np.save(file, plane_layout(stored["features"]))
        points = pd.DataFrame({name: stored[name] for name in ("site", "label", "slide", "held_out")})
    points[["x", "y"]] = np.load(cached)
    return points


def _scatter(panel: Axes, points: pd.DataFrame, column: str, names: Sequence[str]) -> None:
    means = points[points["slide"] != ""].groupby(["slide", column], as_index=False)[["x", "y"]].mean()
    layers: list[tuple[pd.DataFrame, dict[str, Any]]] = [
        (points, {"s": 9, "alpha": 0.3, "linewidths": 0}),
        (means, {"s": 22 if len(means) < 100 else 11, "edgecolors": "black", "linewidths": 0.5}),
    ]
    for rows, style in layers:
        # Shuffled, so that no colour always lies on top.
        rows = rows.sample(frac=1, random_state=0)
        looks = np.array([colour_and_marker(index) for index in pd.Index(names).get_indexer(rows[column])])
        for marker in np.unique(looks[:, 1]) if len(rows) else []:
            own = looks[:, 1] == marker
            x, y = rows.loc[own, ["x", "y"]].to_numpy().T
            panel.scatter(x, y, c=looks[own, 0].tolist(), marker=str(marker), rasterized=True, **style)
    panel.set(xticks=[], yticks=[])
    panel.spines[:].set(visible=True, color=FAINT)


def _keys(names: Sequence[str]) -> list[tuple[str, dict[str, Any]]]:
    looks = map(colour_and_marker, range(len(names)))
    return [
        (name, {"color": colour, "marker": marker, "linestyle": ""})
        for name, (colour, marker) in zip(names, looks, strict=True)
    ]
