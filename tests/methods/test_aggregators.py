from collections import Counter

import numpy as np
import pytest

from dgpath import InputError
from dgpath.plugin.base import from_spec

# Three patches lean to class 0; two are sure of class 1.
SPLIT = np.array([[0.5, 0.4, 0.1]] * 3 + [[0.0, 0.9, 0.1]] * 2, np.float32)


def aggregate(name, probabilities, **options):
    return from_spec("aggregator", {"name": name, **options}).aggregate(np.asarray(probabilities, np.float32))


def test_the_three_rules_differ_where_they_should():
    np.testing.assert_allclose(aggregate("mean", SPLIT), [0.3, 0.6, 0.1], rtol=1e-6)
    np.testing.assert_allclose(aggregate("majority", SPLIT), np.array([3.15, 2.3, 0.05]) / 5.5, rtol=1e-6)
    np.testing.assert_allclose(aggregate("confident", SPLIT), np.array([0, 2.45, 0.05]) / 2.5, rtol=1e-6)


def test_a_tie_goes_to_the_higher_mean_probability():
    assert aggregate("majority", [[0.6, 0.4], [0.1, 0.9]]).argmax() == 1
    assert aggregate("majority", [[0.9, 0.1], [0.4, 0.6]]).argmax() == 0


def test_a_patch_at_the_threshold_votes():
    assert aggregate("confident", SPLIT, threshold=0.5).argmax() == 0


def test_with_no_confident_patch_all_vote():
    np.testing.assert_array_equal(aggregate("confident", SPLIT, threshold=1), aggregate("majority", SPLIT))


def test_a_threshold_in_percent_is_refused():
    with pytest.raises(InputError, match=r"confident\.threshold"):
        aggregate("confident", SPLIT, threshold=70)


@pytest.mark.parametrize(("name", "threshold"), [("majority", 0), ("confident", 0.7)])
def test_the_winner_is_that_of_a_plain_count(name, threshold):
    rng = np.random.default_rng(0)
    for _ in range(300):
        patches = rng.dirichlet(np.full(rng.integers(2, 6), 0.5), rng.integers(1, 9)).astype(np.float32)
        voters = [patch for patch in patches if max(patch) >= threshold] or list(patches)
        votes = Counter(int(patch.argmax()) for patch in voters)
        winner = max((count, sum(patch[label] for patch in voters), label) for label, count in votes.items())[
            2
        ]
        scores = aggregate(name, patches)
        assert scores.argmax() == winner
        assert scores.min() >= 0 and scores.sum() == pytest.approx(1)
        np.testing.assert_allclose(aggregate(name, rng.permutation(patches)), scores)
