import json
import subprocess
import sys
from pathlib import Path


def test_damaged_files_give_a_result_or_a_clear_error():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzz.py"), "250"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    expected = {f"read_{kind} {end}" for kind in ("slide", "store", "drawn") for end in ("read", "refused")}
    assert set(json.loads(done.stdout)) == expected, done.stderr
