"""Studies of feature bags: beside an earlier release and a scikit-learn probe, at scale, and in memory.

Each figure is a whole command with all cores, an empty cache and no report.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from memory import bench


def speed(kidney: Path, before: Path | None, scratch: Path) -> None:
    seconds = {}
    for name, source in {"earlier": before, "now": None}.items() if before else [("now", None)]:
        flags = ["--data", kidney / "paper.csv", "--algo", "masf"]
        flags += ["--out", scratch / name, "--cache", scratch / f"{name}-cache"]
        seconds[name] = [bench(*flags, source=source).seconds for _ in ("first", "again")]
        print(f"MASF and ERM on paper.csv, {name}: {seconds[name][0]:.1f} s, then {seconds[name][1]:.2f} s")
    if before:
        first, again = np.divide(seconds["earlier"], seconds["now"])
        print(f"{first:.1f}× as fast, and {again:.1f}× with nothing to do")
    began, probe = time.perf_counter(), Path(__file__).with_name("probe.py")
    subprocess.run([sys.executable, probe, kidney / "paper.csv"], check=True)
    print(f"The probe as a command, one model a site: {time.perf_counter() - began:.1f} s")


def scale(scratch: Path) -> None:
    """Synthetic bags of 40 × 192 from five sites."""
    rng, rows = np.random.default_rng(0), []
    for number in range(9000):
        with h5py.File(scratch / f"{number}.h5", "w") as file:
            file["features"] = (rng.normal(size=(40, 192)) + 0.02 * (number % 3)).astype(np.float16)
        rows.append((f"{number}.h5", f"class{number % 3}", f"site{number % 5}", f"p{number}"))
    seconds = []
    for count in (900, 9000):
        manifest = scratch / f"{count}.csv"
        pd.DataFrame(rows[:count], columns=["path", "label", "site", "patient"]).to_csv(manifest, index=False)
        folders = "--out", scratch / f"out{count}", "--cache", scratch / f"cache{count}"
        seconds.append(bench("--data", manifest, "--algo", "erm", *folders).seconds)
    print(f"900 and 9,000 bags: {seconds[0]:.1f} and {seconds[1]:.1f} s ({seconds[1] / seconds[0]:.1f}×)")


def memory(kidney: Path, scratch: Path) -> None:
    flags = "--algo", "erm", "--aggregator", "abmil", "--holdout", "MSKCC,IGC", "--seeds", 1
    cost = bench(
        "--data", kidney / "manifest.csv", *flags, "--out", scratch / "abmil", "--cache", scratch / "c"
    )
    print(f"Two ABMIL runs on the kidney cohort: {cost.megabytes:.0f} MB with workers, {cost.seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kidney", type=Path, help="the tcga-kidney folder")
    parser.add_argument("--before", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--only", choices=("speed", "scale", "memory"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kidney, scratch = args.kidney.resolve(), Path(folder)
        if args.only in (None, "speed"):
            speed(kidney, args.before and args.before.resolve(), scratch)
        if args.only in (None, "scale"):
            scale(scratch)
        if args.only in (None, "memory"):
            memory(kidney, scratch)


if __name__ == "__main__":
    main()
