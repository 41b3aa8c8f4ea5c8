import re

import pandas as pd
import pytest

from dgpath.evaluation.results import RESULTS_FORMAT
from dgpath.evaluation.suites import score_suite
from dgpath.messages import make_console
from dgpath.report.drawing import house_style
from dgpath.report.figures import suite
from dgpath.report.page import write_suite_report
from dgpath.report.terminal import print_suite
from dgpath.storage import write_json
from study_files import assert_printable, fake_study, write_study

TASKS = {"kidney": 2.0, "lung & pleura": 2.5, "colon": 2.2}


def suite_results(tasks, failed=()):
    return score_suite(tasks) | {
        "format": RESULTS_FORMAT,
        "command": "dgpath bench --suite /home/doctor/suite.toml",
        "failures": [{"task": task, "error": "Cannot read /home/doctor/a.csv."} for task in failed],
    }


@pytest.fixture
def written(tmp_path):
    tasks = {
        name: write_study(
            tmp_path / name, fake_study({"masf": gain, "coral": 0}, ("a", "b"), seeds=2), samples=False
        )
        for name, gain in TASKS.items()
    }
    write_json(tmp_path / "results.json", results := suite_results(tasks, failed=["liver"]))
    return results, tasks


def printed(results):
    console = make_console()
    console.width = 80
    with console.capture() as capture:
        print_suite(console, results)
    return capture.get()


def test_the_page_has_arms_by_tasks_and_every_link_opens(written, tmp_path):
    results, tasks = written
    (tmp_path / "colon" / "report.html").write_text("my own")
    page = write_suite_report(tmp_path).read_text("utf-8")
    scores = [task["summary"]["masf"]["mean"]["balanced_accuracy"] for task in tasks.values()]
    row = re.search(r'<th scope="row">masf</th>(.*?)</tr>', page, re.DOTALL)[1]
    assert re.findall(r">([\d.]+)<", row) == [
        f"{100 * sum(scores) / 3:.1f}",
        "1.0",
        *(f"{100 * each:.1f}" for each in scores),
    ]
    assert re.findall(r'<a href="(.*?)/report.html', page) == ["kidney", "lung%20%26%20pleura", "colon"]
    assert "without its figures" in (tmp_path / "kidney" / "report.html").read_text("utf-8")
    assert (tmp_path / "colon" / "report.html").read_text() == "my own"
    assert "Failed, in whole or in part: liver." in page and "doctor" not in page
    verdicts = pd.read_csv(tmp_path / "tables" / "verdicts.csv")
    assert verdicts["low"].tolist() == pytest.approx([each["low"] for each in results["comparisons"]])
    assert {path.name for path in tmp_path.glob("figures/*.svg")} == {
        "arms.svg",
        "tasks.svg",
        "tasks-part2.svg",
    }


def test_the_command_prints_the_verdicts_and_draws_every_task(written, tmp_path, cli, unsaved):
    done = cli("report", tmp_path)
    assert done.returncode == 0 and re.search(r"masf vs erm +better +[\d.]+ +1\.0 +3–0", done.stdout)
    assert all("figures/roc.svg" in (tmp_path / task / "report.html").read_text("utf-8") for task in TASKS)


def test_the_forest_plots_are_printable_and_show_each_tasks_difference(written):
    results, tasks = written
    with house_style(for_sheets=True):
        by_task, by_arm = next(suite.by_task(results)), next(suite.by_arm(results))
        for sheet in (by_task, by_arm):
            assert_printable(sheet, width=7)
    shown = by_task.numbers.set_index("task")
    assert shown["delta"].to_dict() == {name: task["comparisons"][0]["delta"] for name, task in tasks.items()}
    assert (shown["score"] - shown["baseline_score"]).tolist() == pytest.approx(shown["delta"].tolist())


def test_a_suite_in_which_every_task_failed_says_so(tmp_path):
    write_json(tmp_path / "results.json", results := suite_results({}, failed=["liver"]))
    for text in (printed(results), write_suite_report(tmp_path).read_text("utf-8")):
        assert "there is no verdict" in text and "liver" in text


def test_one_task_claims_nothing_about_others(written):
    results, tasks = written
    many, one = (" ".join(printed(each).split()) for each in (results, suite_results({"a": tasks["kidney"]})))
    assert "other tasks" in many and "other tasks" not in one and "this one task" in one
