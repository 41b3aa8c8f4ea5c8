"""The reference probe: what a careful user writes with scikit-learn, scored on unseen sites.

python benchmarks/probe.py ../shared/data/tcga-kidney/paper.csv
"""

import argparse
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.preprocessing import StandardScaler

INVERSE_PENALTIES = (0.001, 0.003, 0.01, 0.03, 0.1, 1)
MIN_SITE_SIZE = 20


def slide_means(manifest: Path) -> tuple[np.ndarray, pd.DataFrame]:
    """The mean feature of each HDF5 bag that ``manifest`` lists, and its rows."""
    rows = pd.read_csv(manifest)
    means = []
    for path in rows["path"]:
        with h5py.File(manifest.parent / path) as bag:
            means.append(bag["features"][:].mean(0, dtype=np.float64))
    return np.stack(means), rows


def probe(features: np.ndarray, labels: np.ndarray, sites: np.ndarray, patients: np.ndarray) -> float:
    """Balanced accuracy over the pooled rows of each large site, held out in turn.

    Features are standardised on the sources. A logistic regression with classes weighted equally takes its
    penalty from five patient folds of the sources, and is refitted on all of them.
    """
    names, counts = np.unique(sites, return_counts=True)
    true, predicted = [], []
    for site in names[counts >= MIN_SITE_SIZE]:
        source = sites != site
        scaled = StandardScaler().fit(features[source]).transform(features)
        search = GridSearchCV(
            LogisticRegression(class_weight="balanced", max_iter=1000),
            {"C": INVERSE_PENALTIES},
            scoring="balanced_accuracy",
            cv=GroupKFold(5),
        ).fit(scaled[source], labels[source], groups=patients[source])
        true.append(labels[~source])
        predicted.append(search.predict(scaled[~source]))
    return float(balanced_accuracy_score(np.concatenate(true), np.concatenate(predicted)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifests", nargs="+", type=Path, help="tables of path, label, site and patient")
    parser.add_argument("--label-column", default="label")
    arguments = parser.parse_args()
    for manifest in arguments.manifests:
        began = time.perf_counter()
        features, rows = slide_means(manifest)
        columns = (rows[name].to_numpy(str) for name in (arguments.label_column, "site", "patient"))
        score = probe(features, *columns)
        print(f"{manifest}: {100 * score:.1f} in {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
