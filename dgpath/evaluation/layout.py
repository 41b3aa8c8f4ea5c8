"""Features laid out in a plane: by PCA, or as in the paper's figure by PCA to 20 dimensions and UMAP."""

import warnings

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

_COMPONENTS, _NEIGHBOURS, _EPOCHS = 20, 15, 150


def principal_components(features: np.ndarray, count: int = 2) -> np.ndarray:
    """(N, D) to (N, count), seeded. Components that the features lack are zero."""
    features = np.nan_to_num(features.astype(np.float32), posinf=0, neginf=0)
    if len(features) < 2 or not np.ptp(features, axis=0).any():
        return np.zeros((len(features), count), np.float32)
    reduced = PCA(min(count, *features.shape), random_state=0).fit_transform(features)
    return np.pad(reduced, ((0, 0), (0, count - reduced.shape[1])))


def plane_layout(features: np.ndarray) -> np.ndarray:
    """(N, D) to (N, 2) by UMAP, seeded. With too few distinct samples for that, the first two components."""
    reduced = principal_components(features, _COMPONENTS)
    start = reduced[:, :2].copy()
    if features.shape[1] < 2 or len(np.unique(reduced, axis=0)) <= _NEIGHBOURS:
        return start
    # For a thousand points, exact neighbours cost less than compiling UMAP's own search.
    distances = cdist(reduced, reduced).astype(np.float32)
    nearest = distances.argsort(1, kind="stable")[:, :_NEIGHBOURS]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its notices concern features that we do not use.
        from umap import UMAP

        return UMAP(
            n_neighbors=_NEIGHBOURS,
            n_epochs=_EPOCHS,
            init=start,
            random_state=0,
            n_jobs=1,
            precomputed_knn=(nearest, np.take_along_axis(distances, nearest, 1)),
        ).fit_transform(reduced)
