"""Any of dgpath's algorithms as a scikit-learn classifier, trained as a study trains its final model."""

# ruff: noqa: N803 (scikit-learn calls the features X)

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

from dgpath.cohort.feature_table import title_order
from dgpath.cohort.targets.classification import Classification
from dgpath.cohort.targets.decision import ThresholdRule, positive_class
from dgpath.deploy.sources import summarise
from dgpath.features.files.cohort_files import as_bags
from dgpath.keywords import add_plugins
from dgpath.messages import InputError, some
from dgpath.plugin.registry import registry
from dgpath.runtime import Runtime, choose_device
from dgpath.sklearn.sites import describe_rows
from dgpath.study.arms import Arm, DataTraits, arm_names, resolve_arms
from dgpath.study.design import check_sites
from dgpath.study.request import Request, as_tree
from dgpath.training.arrays import train_on_arrays


class Classifier(ClassifierMixin, BaseEstimator):
    """Classifies slides from their features: a matrix with a row for each slide, or a list of bags.

    Args:
        algo: An algorithm's name as ``--algo`` takes it, or its class.
        aggregator: How a bag is pooled, as a name or a class. Default: as in a study.
        settings: Options of training and of plugins, as ``--set`` takes them, such as ``{"train.lr": 0.01}``.
        positive: The class that ``threshold`` is for. Default: as in a study.
        threshold: ``balanced``, ``sensitivity:0.9``, ``specificity:0.9`` or a probability.
        ensemble: The number of members.
        encoder: The name of what made the features. A saved model then refuses another encoder's files.
        random_state: The seed.
        device: ``cpu``, ``cuda`` or ``auto``.

    Attributes:
        classes_: The classes, in the order of the columns of `predict_proba`.
        model_: The trained `Model`.

    >>> features = np.random.default_rng(0).normal(size=(40, 8))
    >>> labels = np.where(features[:, 0] > 0, "tumour", "normal")
    >>> model = Classifier(algo="erm").fit(features, labels, sites=np.repeat(["north", "south"], 20))
    >>> model.predict(3 * np.eye(8)[:1]).tolist()
    ['tumour']
    """

    __metadata_request__fit: ClassVar = {"sites": True, "patients": True}

    def __init__(
        self,
        algo: str | type = "recommended",
        aggregator: str | type | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        positive: Any = None,
        threshold: str | float = "balanced",
        ensemble: int = 1,
        encoder: str | None = None,
        random_state: int = 0,
        device: str = "cpu",
    ) -> None:
        self.algo = algo
        self.aggregator = aggregator
        self.settings = settings
        self.positive = positive
        self.threshold = threshold
        self.ensemble = ensemble
        self.encoder = encoder
        self.random_state = random_state
        self.device = device

    def fit(
        self, X: Any, y: ArrayLike, sites: ArrayLike | None = None, patients: ArrayLike | None = None
    ) -> Self:
        """Without ``sites`` all slides are from one. Without ``patients`` each is of another patient."""
        features, labels = self._checked(X, reset=True), column_or_1d(y, warn=True)
        check_consistent_length(features, labels)
        check_classification_targets(labels)
        classes, counts = np.unique(labels, return_counts=True)
        if len(classes) < 2:
            raise InputError(f"All slides have one class, '{classes[0]}'. A classifier needs two or more.")
        rows = describe_rows(len(labels), sites, patients).assign(label=labels.astype(str))
        rule, named = (
            ThresholdRule.parse(self.threshold),
            None if self.positive is None else str(self.positive),
        )
        positive = positive_class(
            dict(zip(classes.astype(str).tolist(), counts.tolist(), strict=True)), named
        )
        rule.check(positive)
        arm = self._arm(has_bags=isinstance(features, list))
        check_sites(arm, rows["site"].nunique(), "With these `sites`")
        model, trained_on, unseen = train_on_arrays(
            arm.recipe,
            features,
            rows,
            replace(Classification.of(rows), positive=positive),
            seed=int(self.random_state),
            runtime=Runtime(choose_device(self.device)),
            rule=rule,
        )
        check_sites(arm, len(model.card.domains or ()), "As small sites count as one")
        summarise(model, trained_on, unseen)
        titles = list(getattr(self, "feature_names_in_", ()))
        model.card = replace(model.card, encoder=self.encoder, feature_titles=titles)
        self.classes_, self.model_ = classes, model
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Calibrated probabilities (slides, classes)."""
        return self._probabilities(X)[:, np.argsort(self._model_classes())]

    def predict(self, X: Any) -> np.ndarray:
        """The calls under ``threshold``. Where a class is rare, a call need not be the likeliest class."""
        probabilities = self._probabilities(X)
        assert isinstance(self.model_.target, Classification)
        return self.classes_[self._model_classes()][self.model_.target.calls(probabilities)]

    def save(self, folder: str | Path) -> None:
        """Write the model for ``dgpath predict``. It takes features as `fit` got them, after any Pipeline."""
        check_is_fitted(self)
        titles = self.model_.card.feature_titles
        if titles != (expected := sorted(titles, key=title_order)):
            raise InputError(
                f"It was fitted on the columns {some(titles)}, but `dgpath predict` would read them as "
                f"{some(expected)}. Fit it on columns in that order, or on an array."
            )
        self.model_.save(folder)

    def _probabilities(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        features = self._checked(X, reset=False)
        if isinstance(features, np.ndarray) and not self.model_.bag_size:
            return self.model_.predict(features)
        return np.stack([self.model_.predict_slide(np.atleast_2d(bag)) for bag in features])

    def _model_classes(self) -> list[int]:
        """The place in ``classes_`` of each of the model's outputs. It sorts their names as text."""
        return list(map(self.classes_.astype(str).tolist().index, self.model_.card.classes))

    def _arm(self, *, has_bags: bool) -> Arm:
        """The arm that a study of these features would make of the algorithm."""
        add_plugins([each for each in (self.algo, self.aggregator) if isinstance(each, type)])
        algo, aggregator = (getattr(each, "name", each) for each in (self.algo, self.aggregator))
        if unused := sorted(as_tree(self.settings or {}).get("study", {}).keys() - {"select"}):
            raise InputError(
                f"A Classifier is no study, so it takes no study.{unused[0]}. Use its own parameters, "
                "such as threshold and ensemble, and search with GridSearchCV."
            )
        flags = {"algo": algo, "ensemble": int(self.ensemble)}
        flags |= {"aggregator": aggregator} if aggregator else {}
        request = Request.of(None, self.settings or {}, flags)
        if len(names := arm_names(request)) > 1 or "," in str(aggregator):
            raise InputError(
                "A Classifier has one algorithm and one aggregator. Compare several with GridSearchCV."
            )
        arms = resolve_arms(request, names, DataTraits.of_features(self.n_features_in_, not has_bags))
        arm = next(arm for arm in arms if arm.name == names[0])
        accepts = registry().get("algorithm", arm.recipe.algorithm["name"]).accepts
        if arm.recipe.transforms or arm.recipe.inputs not in accepts:
            needed = "pixels" if arm.recipe.transforms else " or ".join(accepts)
            raise InputError(
                f"{arm.name} needs {needed}, not {arm.recipe.inputs}. Choose another algo or aggregator."
            )
        return arm

    def _checked(self, X: Any, *, reset: bool) -> np.ndarray | list[np.ndarray]:
        """A float32 matrix, or float32 bags."""
        if not _is_bags(X):
            return validate_data(self, X, reset=reset, dtype=np.float32, order="C", force_writeable=True)
        bags = as_bags(X, "X")
        validate_data(self, bags[0], reset=reset, skip_check_array=True)
        return bags


def _is_bags(features: Any) -> bool:
    axes = getattr(features, "ndim", None)
    if isinstance(features, list | tuple) or axes == 1:  # A Series or an array of objects can list bags too.
        return any(np.ndim(each) > 1 for each in features)
    return axes == 3
