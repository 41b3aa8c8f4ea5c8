"""The fixture `slurm`: the real one-node cluster that `.ci/slurm-node start` brings up."""

import os
import shutil
import subprocess

import pytest


@pytest.fixture(scope="session")
def slurm():
    # Its name is checked so that the tests never send jobs to someone's real cluster.
    if os.path.isfile(os.environ.get("SLURM_CONF", "")) and shutil.which("scontrol"):  # noqa: PTH113
        shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
        if ["ClusterName", "=", "dgpath"] in map(str.split, shown.splitlines()):
            return
    reason = 'needs a SLURM node: eval "$(.ci/slurm-node start)"'
    if os.environ.get("DGPATH_REQUIRE_SERVICES"):
        pytest.fail(reason)
    pytest.skip(reason)
