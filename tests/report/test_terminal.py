import re

from dgpath.console import make_console
from dgpath.evaluation.scoring import score_study
from dgpath.report.terminal import print_results
from dgpath.report.wording import points
from study_files import AWKWARD, fake_study


def printed(study):
    results, console = score_study(*study), make_console()
    console.width = 80
    with console.capture() as capture:
        print_results(console, results)
    return results, capture.get()


def test_the_papers_table_then_the_verdict_with_both_intervals():
    results, text = printed(fake_study({"masf": 1.5}, sites=AWKWARD))
    for site in AWKWARD:
        scores = [100 * arm["by_site"][site]["balanced_accuracy"] for arm in results["summary"].values()]
        assert re.search(rf"^{re.escape(site)} +{scores[0]:.1f} +{scores[1]:.1f}$", text, re.MULTILINE)
    assert "masf is better than erm at these sites." in text
    for name in ("these_sites", "new_site"):
        interval = results["comparisons"][0][name]
        assert f"{100 * interval['low']:+.1f} to {100 * interval['high']:+.1f}" in text
    assert "Synthetic data" in text


def test_twenty_arms_fit_eighty_columns_with_nothing_cut():
    sites = tuple(f"hospital number {index}" for index in range(10))
    results, text = printed(
        fake_study({f"method{index}": 0 for index in range(19)}, sites, seeds=1, patients=6)
    )
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text
    assert all(site in text for site in sites)
    shown = " ".join(re.findall(r"^method7 +(\d.*)$", text, re.MULTILINE)).split()
    by_site = results["summary"]["method7"]["by_site"]
    assert shown[2:] == [f"{100 * by_site[site]['balanced_accuracy']:.1f}" for site in sites]
    assert text.count(" vs erm") == 19
    assert text.count("One seed") == text.count("has 2 slides") == 1


def test_no_difference_is_shown_as_zero_and_no_zero_has_a_sign():
    shown = [points(value) for value in (0.0312, 0.0003, -0.00002, 0.0, -1e-17)]
    assert shown == ["+3.1", "+0.03", "-0.002", "0.0", "0.0"]


def test_an_arm_whose_runs_all_failed_is_not_called_indistinguishable():
    _, text = printed(fake_study(sites=("a", "b"), seeds=1, failed=[("masf", 0, "a"), ("masf", 0, "b")]))
    assert "masf could not be compared with erm." in text


def test_erm_alone_has_no_verdict():
    assert "Only ERM was run" in printed(fake_study({}))[1]
