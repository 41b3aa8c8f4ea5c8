"""The methods that take an unusual path through a study: their own fit, bags, and fitted transforms."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from skimage import color

from dgpath import load_model, run_study

SITES, SLIDES, PATCHES = ["a", "b", "c"], 12, 3


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Synthetic H&E in which a positive slide has more nuclei, a trait that normalisers keep."""
    folder, rng, rows = tmp_path_factory.mktemp("cohort"), np.random.default_rng(0), []
    for site in SITES:
        stains = color.rgb_from_hed[:2] + rng.uniform(0, 0.1, (2, 3))
        for slide, patch in np.ndindex(SLIDES, PATCHES):
            nuclei = (rng.permutation(16) < (2, 12)[slide % 2]).reshape(4, 4).repeat(4, 0).repeat(4, 1)
            amounts = np.dstack([nuclei, 0.6 * ~nuclei]) + rng.uniform(0.1, 0.3, (16, 16, 2))
            path = folder / f"{site}{slide}-{patch}.png"
            Image.fromarray((240 * np.exp(-amounts @ stains)).astype(np.uint8)).save(path)
            rows.append(
                {"path": path.name, "label": "np"[slide % 2], "site": site, "slide": f"{site}{slide}"}
            )
    pd.DataFrame(rows).to_csv(folder / "manifest.csv", index=False)
    return folder / "manifest.csv"


def study(manifest, out, algo, settings=None, **flags):
    """Each arm's accuracy at the held-out site."""
    small = {"weights": "none", "holdout": "c", "seeds": 1, "steps": 40, "batch_size": 8, "workers": 1}
    settings = {"train.evaluations": 1, "train.lr": 3e-3, "report": False, **(settings or {})}
    result = run_study(manifest, algo, "cnn3", settings=settings, out=out, quiet=True, **small, **flags)
    assert not result.failures
    return {run["algo"]: run["metrics"]["accuracy"] for run in result.results["runs"]}


def saved_model(out, arm):
    (card,) = (out / "runs" / arm).rglob("model.json")
    return load_model(card.parent, device="cpu")


def test_rmdl_and_a_normaliser_train_on_pixels(manifest, tmp_path):
    small = {"mlps": 1, "cnns": 1, "rnns": 1, "mlp_layers": "1,1", "cnn_filters": "8,8", "rnn_units": "8,8"}
    scores = study(manifest, tmp_path, ["rmdl", "erm+macenko"], {"rmdl": small}, aggregator="confident")
    assert scores.keys() == {"erm", "rmdl", "erm+macenko"} and min(scores.values()) > 0.8


def test_classical_baselines_fit_on_frozen_features(manifest, tmp_path):
    arms = ["logistic", "knn", "svm", "tree", "forest+reinhard"]
    scores = study(manifest, tmp_path, arms, {"forest.trees": 10}, frozen=True, aggregator="majority")
    assert min(scores[arm] for arm in arms) > 0.8


def test_attention_pooling_trains_on_frozen_features(manifest, tmp_path):
    scores = study(manifest, tmp_path, "masf", {"masf.metric_widths": [8]}, frozen=True, aggregator="abmil")
    assert scores.keys() == {"erm", "masf"} and min(scores.values()) > 0.8


def test_colour_balancing_is_tested_at_other_percentages_with_the_same_weights(manifest, tmp_path):
    arms = {f"at-{p}": {"algo": "erm+balance", "balance": {"test_percentage": p}} for p in (1, 20)}
    study(manifest, tmp_path, None, {"arms": arms}, select="last-step")
    first, second = (saved_model(tmp_path, arm) for arm in arms)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    scored = pd.read_csv(tmp_path / "predictions.csv").pivot(index="id", columns="algo", values="p_p")
    assert not np.allclose(scored["at-1"], scored["at-20"], atol=0)
