"""How much of the hospital is left in a model's features."""

from typing import Any

import numpy as np
from scipy.linalg import solve

_FOLDS = 3
_NEIGHBOURS = 10


def feature_diagnostics(
    features: np.ndarray, site: np.ndarray, label: np.ndarray, slide: np.ndarray
) -> dict[str, Any]:
    """The site probe and the robustness index of ``features`` (N, D); the others are (N,) text.

    ``site_probe`` is the balanced accuracy with which a linear model names the site of slides that it has
    not seen, and ``site_probe_chance`` what guessing gets. ``robustness_index`` runs from 0 (neighbours
    share the site) to 1 (they share the class). Only sites with two or more named slides take part, since a
    site of one slide cannot be told from that slide. Without two such sites, all are None.
    """
    site, label, slide = (np.asarray(values, dtype=str) for values in (site, label, slide))
    features = np.asarray(features, dtype=np.float32)
    usable = (slide != "") & np.isfinite(features).all(1)
    sites = [name for name in np.unique(site) if len(np.unique(slide[usable & (site == name)])) > 1]
    if len(sites) < 2:
        return dict.fromkeys(["site_probe", "site_probe_chance", "robustness_index"])
    usable &= np.isin(site, sites)
    site, label, slide = (
        np.unique(values[usable], return_inverse=True)[1] for values in (site, label, slide)
    )
    slide = np.unique(site * len(slide) + slide, return_inverse=True)[1]  # Two sites may use one name.
    unit = features[usable] / np.linalg.norm(features[usable], axis=1, keepdims=True).clip(1e-12)
    # Both measures need only the samples' inner products, which makes wide features cheap. Centring keeps
    # the distances, and spares float32 from features that all point nearly the same way.
    unit -= unit.mean(0)
    gram = (unit @ unit.T).astype(float)
    return {
        "site_probe": _site_probe(gram, site, label, slide),
        "site_probe_chance": 1 / len(sites),
        "robustness_index": _robustness_index(gram, site, label, slide),
    }


def _site_probe(gram: np.ndarray, site: np.ndarray, label: np.ndarray, slide: np.ndarray) -> float:
    """Cross-validated ridge classifier, in its dual form."""
    # Dealing slides out in order of site and class spreads both evenly over the folds.
    first = np.unique(slide, return_index=True)[1]
    fold = (np.lexsort((label[first], site[first])).argsort() % _FOLDS)[slide]
    kernel = gram / max(gram.diagonal().mean(), 1e-12) + 1  # The constant is the intercept.
    targets = np.eye(site.max() + 1)[site]
    guess = np.empty_like(site)
    for index in np.unique(fold):
        test, train = fold == index, fold != index
        # Each site weighs the same, however many samples it has.
        penalty = np.bincount(site[train])[site[train]] * targets.shape[1] / train.sum()
        weights = solve(kernel[np.ix_(train, train)] + np.diag(penalty), targets[train], assume_a="pos")
        # Rounded, or with collapsed features the solver's last digits would break the ties.
        guess[test] = (kernel[np.ix_(test, train)] @ weights).round(9).argmax(1)
    return float((np.bincount(site, guess == site) / np.bincount(site)).mean())


def _robustness_index(
    gram: np.ndarray, site: np.ndarray, label: np.ndarray, slide: np.ndarray
) -> float | None:
    """PathoROB's SO / (SO + OS) over each sample's nearest neighbours on other slides."""
    if label.max() == 0:
        return None
    distance = gram.diagonal() - 2 * gram  # Squared, less a constant in each row.
    distance[slide[:, None] == slide] = np.inf
    count = min(_NEIGHBOURS, len(slide) - np.bincount(slide).max())
    nearest = np.argpartition(distance, count - 1, axis=1)[:, :count]
    same_class, same_site = label[nearest] == label[:, None], site[nearest] == site[:, None]
    by_class, by_site = (same_class & ~same_site).sum(), (same_site & ~same_class).sum()
    return float(by_class / (by_class + by_site)) if by_class + by_site else None
