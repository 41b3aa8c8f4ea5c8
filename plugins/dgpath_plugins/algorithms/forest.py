from collections.abc import Sequence

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from dgpath import LogUniform, option
from dgpath_plugins.algorithms.tree import DecisionTree


class RandomForest(DecisionTree):
    """A random forest (Breiman 2001) on frozen or imported features. Each split chooses among √D of them.

    https://doi.org/10.1023/A:1010933404324
    """

    name = "forest"

    trees: int = option(100, "Number of trees", ge=1)
    draw: float = option(0.5, "Size of each tree's bootstrap sample, as a share of all samples", gt=0, le=1)
    min_leaf: int = option(3, "Fewest samples in a leaf", search=LogUniform(1, 20), ge=1)

    def grow(
        self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> Sequence[DecisionTreeClassifier]:
        forest = RandomForestClassifier(
            self.trees,
            max_depth=self.max_depth,
            min_samples_leaf=self.min_leaf,
            max_samples=max(1, round(self.draw * len(features))),
            random_state=self.task.seed % 2**32,
            n_jobs=torch.get_num_threads(),
        )
        return forest.fit(features, labels, weights).estimators_
