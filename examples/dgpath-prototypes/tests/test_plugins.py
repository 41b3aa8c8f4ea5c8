import pytest
from dgpath_prototypes.algorithm import Prototypes
from dgpath_prototypes.transform import Defocus

from dgpath.testing import checks_for


@pytest.mark.parametrize("check", [*checks_for(Prototypes), *checks_for(Defocus)])
def test_passes_the_checks(check):
    check()
