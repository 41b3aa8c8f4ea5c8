"""What the tests and the examples in docstrings share."""

import gc

import pytest

# At Python's usual threshold, a fifth of the time that torch takes to import goes into collections.
gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DGPATH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("COLUMNS", "200")
        yield


@pytest.fixture(scope="session", autouse=True)
def no_idle_waits():
    """No test must outlast a power cut, and the collector need not search the imported libraries again."""
    gc.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda _: None)
        yield
