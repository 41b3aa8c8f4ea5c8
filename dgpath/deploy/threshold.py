"""A threshold and class shares for one site, from patients drawn at random, and how many that takes.

Suppose that the threshold misses m of n positive patients who were drawn at random. Whatever the scores'
distribution, the sensitivity on further patients then follows the distribution Beta(n − m, m + 1) (Wilks
1941). The same holds for specificity, with the negative patients.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import betainc, expit, logit, ndtri

from dgpath.cohort.targets import Classification, Target
from dgpath.cohort.targets.decision import ThresholdRule, positive_class
from dgpath.messages import InputError, counted, some
from dgpath.seeding import stream

_RATES = ("sensitivity", "specificity")
_CONFIDENCE = 0.95
_LEAST_PATIENTS = 5  # With and without the positive class. Fewer say next to nothing of its prevalence.
_ROUNDING = 1e-4
_MARGIN = 0.1  # Half the width of the interval with which a sensitivity is to be measured.


def with_positive(target: Target, named: str | None) -> Target:
    """The target with the positive class that the user ``named``, or else its own, or else the usual one."""
    if not isinstance(target, Classification):
        if named is not None:
            raise InputError(f"--positive names a class, but this is a {target.task} model. Leave it out.")
        return target
    if named is None and target.positive is not None:
        return target
    counts = [round(1e6 * share) for share in target.shares or [1] * target.width]
    return replace(target, positive=positive_class(dict(zip(target.classes, counts, strict=True)), named))


@dataclass(frozen=True)
class SampleSize:
    """How many ``cases`` a sensitivity or specificity takes, which make up a ``share`` of the patients.

    A threshold from ``least`` of them meets the ``value`` on average, and one from ``confident`` of them with
    95% confidence. ``to_measure`` of them give an interval of 10 points on either side.
    """

    kind: str
    value: float
    cases: str
    share: float
    least: int
    confident: int
    to_measure: int

    def patients(self, cases: int) -> int:
        """How many random patients are expected to hold this many ``cases``."""
        return math.ceil(cases / self.share)

    def __str__(self) -> str:
        least, confident, to_measure = map(self.patients, (self.least, self.confident, self.to_measure))
        return (
            f"A threshold for a {self.kind} of {100 * self.value:g}% needs {self.least:,} patients "
            f"{self.cases}, and {self.confident:,} to hold with {_CONFIDENCE:.0%} confidence. The model "
            f"assumes that {self.share:.0%} of patients are such. At that rate you must label about "
            f"{least:,} for the first, and {confident:,} for the second. If you find too few, a larger "
            f"--suggest extends the sample. To measure the {self.kind} afterwards to within 10 points takes "
            f"{self.to_measure:,} other such patients, so label about {to_measure:,} more."
        )


@dataclass(frozen=True)
class LocalThreshold:
    """A ``rule`` for the ``positive`` class of a model's ``target``, to be met at one site."""

    target: Classification
    positive: str
    rule: ThresholdRule

    @classmethod
    def of(cls, target: Target, rule: str | float, positive: str | None) -> Self:
        """From the user's ``--threshold`` and ``--positive``."""
        if not isinstance(target := with_positive(target, positive), Classification):
            raise InputError(f"--threshold is for classes, but this is a {target.task} model. Leave it out.")
        if target.positive is None:
            classes = some(target.classes, 20)
            raise InputError(f"--threshold needs a positive class. Add --positive with one of: {classes}.")
        return cls(target, target.positive, ThresholdRule.parse(rule))

    def sample_size(self) -> SampleSize:
        """How many patients it takes, if the classes are as common as the model assumes."""
        rule, target = self.rule, self.target
        if rule.kind not in _RATES:
            raise InputError(f"--threshold {rule} sets no sample size. Give sensitivity:X or specificity:X.")
        share = self._share(target) if rule.kind == "sensitivity" else 1 - self._share(target)
        to_measure = math.ceil(rule.value * (1 - rule.value) * (ndtri((1 + _CONFIDENCE) / 2) / _MARGIN) ** 2)
        least, confident = (max(rule.needed(each), _LEAST_PATIENTS) for each in (None, _CONFIDENCE))
        return SampleSize(rule.kind, rule.value, self._cases(rule.kind), share, least, confident, to_measure)

    def require_enough(self, rows: pd.DataFrame, clustered: int = 0) -> None:
        """Refuse random ``rows`` that cannot support the rule, and say how many more it needs."""
        is_positive, total = rows["label"] == self.positive, rows["owner"].nunique()
        note = f"Patients chosen by clustering ({clustered:,} here) cannot set a threshold. " * bool(
            clustered
        )
        # The patients that the rule is about are counted first.
        for kind in sorted(_RATES, key=lambda kind: kind != self.rule.kind):
            count = rows["owner"][is_positive == (kind == "sensitivity")].nunique()
            needed = max(self.rule.needed() if kind == self.rule.kind else 0, _LEAST_PATIENTS)
            if (more := needed - count) > 0:
                rate = f", which takes about {math.ceil(more * total / count):,} more labels" if count else ""
                raise InputError(
                    f"{note}--threshold {self.rule} needs {needed:,} patients {self._cases(kind)}, drawn at "
                    f"random, and the labels have {count:,}. It needs {more:,} more{rate}. Draw them with "
                    "`dgpath check-site --random`."
                )

    def fit(self, rows: pd.DataFrame, logits: np.ndarray) -> tuple[Classification, float | None]:
        """The target with the class shares of the random ``rows``, and the threshold that they give.

        Also returns the chance that this meets the rule's sensitivity or specificity, if it has one.
        """
        counts = np.bincount(self.target.strata(rows), minlength=self.target.width).clip(0.5)
        target = replace(self.target, shares=(counts / counts.sum()).tolist())
        scores = target.decode(logits.astype(float) + np.log(counts))[:, target.classes.index(self.positive)]
        units = rows.assign(score=scores, is_positive=rows["label"] == self.positive)
        # A patient's slides are alike, so only one of them counts.
        units = units.iloc[stream(0, "threshold").permutation(len(rows))].drop_duplicates(
            ["owner", "is_positive"]
        )
        scores, is_positive = units["score"].to_numpy(), units["is_positive"].to_numpy()
        threshold = self.rule.choose(scores, is_positive, _CONFIDENCE)
        if threshold is None or self.rule.kind not in _RATES:
            return replace(target, threshold=threshold), None
        for_positives = self.rule.kind == "sensitivity"
        is_right = ((scores >= threshold) == is_positive)[is_positive == for_positives]
        chance = float(1 - betainc(is_right.sum(), (~is_right).sum() + 1, self.rule.value))
        # The threshold lies at one patient's score, whose call must not depend on rounding.
        threshold = float(expit(logit(threshold) + (-_ROUNDING if for_positives else _ROUNDING)))
        return replace(target, threshold=threshold), chance

    def describe(self, target: Classification, chance: float | None, patients: int) -> str:
        """What `fit` found, in words."""
        sentences = [
            f"In the random sample of {counted(patients, 'patient')}, {self._share(target):.0%} are "
            f"{self.positive}, and the probabilities now agree with that."
        ]
        if target.cutoff is not None:
            sentences.append(f"The model calls {self.positive} from a probability of {target.cutoff:.3g}.")
        if chance is not None:
            goal, size = f"a {self.rule.kind} of {100 * self.rule.value:g}% or more", self.sample_size()
            sentences.append(f"The chance that this gives {goal} is {math.floor(100 * chance)}%.")
            if chance < _CONFIDENCE:
                sentences += [
                    f"For {_CONFIDENCE:.0%}, it takes {size.confident:,} patients {size.cases}.",
                    "To extend the sample, give check-site a larger --suggest.",
                ]
        return " ".join(sentences)

    def _share(self, target: Classification) -> float:
        return target.shares[target.classes.index(self.positive)] if target.shares else 1 / target.width

    def _cases(self, kind: str) -> str:
        return f"{'with' if kind == 'sensitivity' else 'without'} the label {self.positive}"
