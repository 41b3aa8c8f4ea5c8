"""The first report of a kidney study: time and peak memory, beside an earlier release. Linux only.

    python benchmarks/report.py ../shared/data/tcga-kidney/paper.csv --before CHECKOUT

Each release runs the study itself, with one seed, and then reports on it as if just installed: with no
compiled UMAP and no font list in a cache.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]


def run(checkout: Path, scratch: Path, *arguments: object) -> tuple[float, float, float]:
    """One command's seconds, CPU seconds and peak megabytes."""
    environment = os.environ | {
        "PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'plugins'}",
        "NUMBA_CACHE_DIR": str(scratch / "numba"),
        "MPLCONFIGDIR": str(scratch / "matplotlib"),
    }
    command, start = [sys.executable, "-m", "dgpath", *map(str, arguments)], time.perf_counter()
    process = subprocess.Popen(command, env=environment, cwd=scratch, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def first_report(checkout: Path, manifest: Path) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        study = ["--data", manifest, "--algo", "masf", "--seeds", 1, "--steps", 50, "--out", "study"]
        run(checkout, Path(folder), "bench", *study, "--no-report")
        return run(checkout, Path(folder), "report", "study")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--before", type=Path, help="A checkout of the earlier release.")
    options = parser.parse_args()
    rows = {"now": first_report(HERE, options.manifest.resolve())}
    if options.before:
        rows["before"] = first_report(options.before.resolve(), options.manifest.resolve())
    print(f"{'':8}{'seconds':>10}{'CPU s':>10}{'MB':>10}")
    for name, costs in rows.items():
        print(f"{name:8}" + "".join(f"{cost:10.1f}" for cost in costs))
    if options.before:
        print(f"{'ratio':8}" + "".join(f"{new / old:10.2f}" for new, old in zip(*rows.values(), strict=True)))


if __name__ == "__main__":
    main()
