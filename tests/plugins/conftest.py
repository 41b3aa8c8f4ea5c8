import sys

import pytest

from dgpath.plugin.registry import registry


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make a module in a folder look like an installed package's entry point, for one test."""
    modules = []

    def add(package, module, folder):
        record = tmp_path / "installed" / f"{module}-1.0.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text(f"[dgpath]\n{module} = {module}\n")
        monkeypatch.syspath_prepend(record.parent)
        monkeypatch.syspath_prepend(folder)
        modules.append(module)
        registry.cache_clear()

    yield add
    for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
        del sys.modules[name]
    registry.cache_clear()
