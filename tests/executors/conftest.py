import sys
import time

import cloudpickle
import pytest

from dgpath.plugin.registry import registry
from slurm_node import slurm  # noqa: F401

PLUGIN = """
from dgpath import Plugin, option

class FromFile(Plugin):
    kind = "dataset"
    name = "from-file"
    size: int = option(3, "Size")
"""


@pytest.fixture
def plugin_file(tmp_path):
    """A plugin file, loaded into a registry that lasts for one test."""
    path = tmp_path / "my plugin.py"
    path.write_text(PLUGIN)
    registry.cache_clear()
    registry().add(path)
    yield path
    registry.cache_clear()


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    return wait


@pytest.fixture(autouse=True)
def jobs_travel_by_value(request):
    """Workers cannot import a test module, so its functions are sent whole, as a notebook's are."""
    module = sys.modules[request.module.__name__]
    cloudpickle.register_pickle_by_value(module)
    yield
    cloudpickle.unregister_pickle_by_value(module)
