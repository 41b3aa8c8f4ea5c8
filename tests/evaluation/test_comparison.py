import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import recall_score

import verdicts
from dgpath.evaluation.comparison import compare
from dgpath.evaluation.intervals import jackknife


def run(right, out_of=1):
    """A run scored by plain accuracy, from each patient's right samples."""
    right = np.array(right, float)[:, None]
    return jackknife(right, np.full_like(right, out_of))


def random_arm(random, score, sites="abcd", seeds=3, patients=40):
    return {site: {seed: run(random.random(patients) < score) for seed in range(seeds)} for site in sites}


@pytest.mark.parametrize("seed", range(3))
def test_jackknife_equals_scoring_again_without_each_patient(seed):
    random = np.random.default_rng(seed)
    patient, label, predicted = (random.integers(0, top, 60) for top in (6, 3, 3))
    label[0] = 3  # A class that only one patient has.
    hits, totals = np.zeros((2, 6, 4))
    np.add.at(hits, (patient, label), label == predicted)
    np.add.at(totals, (patient, label), 1)
    expected = [
        recall_score(label[rest], predicted[rest], labels=np.unique(label[rest]), average="macro")
        for rest in patient != np.arange(6)[:, None]
    ]
    assert jackknife(hits, totals).without == pytest.approx(expected)


def test_the_papers_gain_holds_zero():
    masf, erm = [79.31, 79.31, 82.65, 84.09], [80.45, 72.41, 81.18, 81.81]
    found = compare(
        *({site: {0: run([score], 100)} for site, score in enumerate(arm)} for arm in (masf, erm))
    )
    assert (100 * found["low"], 100 * found["high"]) == pytest.approx(
        stats.ttest_rel(masf, erm).confidence_interval()
    )
    assert (found["verdict"], found["basis"], found["these_sites"]) == ("indistinguishable", "new_site", None)


def test_one_site_and_seed_gives_mcnemars_standard_error():
    gained, lost, same = 30, 10, 360
    arm, baseline = run([1] * gained + [0] * lost + [1] * same), run([0] * gained + [1] * lost + [1] * same)
    found = compare({"a": {0: arm}}, {"a": {0: baseline}})
    margin = stats.t.ppf(0.975, 399) * np.sqrt(gained + lost) / 400
    assert (found["low"], found["high"]) == pytest.approx((0.05 - margin, 0.05 + margin), abs=1e-4)
    assert (found["verdict"], found["new_site"]) == ("better", None)
    assert "One seed" in found["notes"][0]
    assert "One held-out site" in found["notes"][1]


def test_seeds_alone_give_the_paired_t_interval():
    right = [510, 490, 530]
    arm = {"a": {seed: run([count] * 2000, 1000) for seed, count in enumerate(right)}}
    found = compare(arm, {"a": dict.fromkeys(range(3), run([510] * 2000, 1000))})
    expected = stats.ttest_1samp(np.array(right) / 1000 - 0.51, 0).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(expected)


def test_more_patches_of_the_same_patients_do_not_narrow_the_interval():
    arm, baseline = np.random.default_rng(0).integers(0, 5, (2, 20))
    few, many = (
        compare({"a": {0: run(arm * times, 4 * times)}}, {"a": {0: run(baseline * times, 4 * times)}})
        for times in (1, 1000)
    )
    assert many["low"] == pytest.approx(few["low"])


@pytest.mark.parametrize(("sites", "patients"), [("a", 4), ("ab", 1), ("a", 1)])
def test_a_handful_who_agree_is_no_verdict(sites, patients):
    arm, baseline = (
        {site: dict.fromkeys(range(3), run([right] * patients)) for site in sites} for right in (1, 0)
    )
    found = compare(arm, baseline)
    assert (found["delta"], found["verdict"]) == (1, "indistinguishable")
    assert "patients or slides" in found["notes"][0]


def test_identical_arms_get_the_exact_interval_for_no_disagreement():
    arm = random_arm(np.random.default_rng(0), 0.8, sites="ab", patients=25)
    found = compare(arm, arm)
    unseen = stats.binomtest(0, 50).proportion_ci().high
    assert (found["low"], found["delta"], found["high"]) == pytest.approx((-unseen, 0, unseen))
    assert found["new_site"] == found["these_sites"]
    assert found["site_intervals"]["a"]["high"] == pytest.approx(stats.binomtest(0, 25).proportion_ci().high)
    assert (found["verdict"], "same score in every run" in found["notes"][0]) == ("indistinguishable", True)


def test_scores_that_differ_only_by_rounding_give_no_interval_without_patients():
    totals = np.full((1, 3), 10.0)
    one, other = (jackknife(np.array([hits], float), totals) for hits in ([1, 2, 3], [3, 2, 1]))
    assert one.score != other.score
    found = compare({"a": {0: other}, "b": {0: one}}, {"a": {0: other}, "b": {0: other}})
    assert (found["delta"], found["low"], found["verdict"]) == (0, None, "indistinguishable")


@pytest.mark.parametrize("seed", range(5))
def test_no_interval_of_a_tiny_study_is_a_point(seed):
    random = np.random.default_rng(seed)
    for _ in range(60):
        shape = {"sites": "abc"[: random.integers(1, 4)], "seeds": random.integers(1, 4)}
        shape["patients"] = random.integers(1, 4)
        found = compare(*(random_arm(random, 0.9, **shape) for _ in range(2)))
        for interval in (found["these_sites"], found["new_site"], *found["site_intervals"].values()):
            assert interval is None or interval["high"] - interval["low"] > 0.1


@pytest.mark.parametrize("seed", range(10))
def test_intervals_mirror_nest_and_widen_with_the_number_of_comparisons(seed):
    random = np.random.default_rng(seed)
    arm, baseline = random_arm(random, 0.7 + seed / 40), random_arm(random, 0.7)
    found, swapped = compare(arm, baseline), compare(baseline, arm)
    assert (swapped["low"], swapped["high"]) == pytest.approx((-found["high"], -found["low"]))
    assert (found["verdict"], swapped["verdict"]) in [("better", "worse"), ("indistinguishable",) * 2]
    assert (
        found["new_site"]["low"] <= found["low"] < found["delta"] < found["high"] <= found["new_site"]["high"]
    )
    assert compare(arm, baseline, family=10)["low"] < found["low"]
    assert compare(arm, arm)["verdict"] == "indistinguishable"


@pytest.mark.parametrize(("labels", "noise"), [("slide", "weak"), ("patch", "strong")])
def test_equal_methods_seldom_get_a_verdict_and_real_gains_are_found(labels, noise):
    rates = verdicts.simulate(labels, noise, studies=60, seed_counts=[3])
    for question in ("false", "false_new_site"):
        assert rates[3, 1][question] <= 0.08  # The target of 6%, and the sampling error of so few studies.
        assert rates[3, 10][question] <= 0.12
    assert rates[3, 1]["found"] >= 0.3
