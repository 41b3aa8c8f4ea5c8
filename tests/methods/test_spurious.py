"""On the synthetic task of benchmarks/spurious.py, chance is 0.5, the core feature 0.75 and the cue 0.1."""

import pytest

from spurious import held_out_accuracy


def test_erm_follows_the_cue():
    assert held_out_accuracy("erm", seed=0) < 0.25


def test_fishr_finds_the_core_feature():
    assert held_out_accuracy("fishr", seed=0) > 0.6


@pytest.mark.parametrize(
    ("name", "strongest", "least"), [("vrex", False, 0.35), ("irm", True, 0.4), ("groupdro", True, 0.3)]
)
def test_other_methods_made_for_this_case_lean_less_on_the_cue(name, strongest, least):
    assert held_out_accuracy(name, seed=0, strongest=strongest) > least
