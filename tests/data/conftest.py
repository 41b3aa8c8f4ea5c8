import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def put(tmp_path):
    """Create files under tmp_path, each with its own content: small images, or bytes that are never read."""
    rng = np.random.default_rng(0)

    def create(*names):
        for name in names:
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.suffix.lower() in (".png", ".jpg", ".tif"):
                Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(path)
            else:
                path.write_bytes(rng.bytes(16))

    return create


@pytest.fixture
def table(tmp_path):
    """Write lines as a table under tmp_path."""

    def write(*lines, name="cohort.csv"):
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return tmp_path / name

    return write
