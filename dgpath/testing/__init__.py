"""Small named checks that a plugin keeps its contract. Every built-in passes them.

With pytest::

    @pytest.mark.parametrize("check", checks_for(MyMethod))
    def test_passes_the_checks(check):
        check()
"""

from dgpath.testing._runner import Check, check_plugin, checks_for
from dgpath.testing._subject import CheckFailed

__all__ = ["Check", "CheckFailed", "check_plugin", "checks_for"]
