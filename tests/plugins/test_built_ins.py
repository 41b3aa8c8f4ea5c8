import pytest

from dgpath.plugin.hookspecs import KINDS
from dgpath.plugin.registry import registry
from dgpath.testing import check_plugin

BUILT_INS = [
    f"{kind}:{name}"
    for kind in KINDS
    for name, entry in registry().entries[kind].items()
    if entry.origin.startswith("dgpath ")
]


def test_every_kind_has_built_ins():
    assert {name.partition(":")[0] for name in BUILT_INS} == set(KINDS)
    assert not registry().broken


@pytest.mark.parametrize("name", BUILT_INS)
def test_a_built_in_passes_the_checks(name):
    check_plugin(name)
