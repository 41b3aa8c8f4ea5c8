"""A whole frozen study beside one fine-tuned run, and the share of that run spent waiting for data.

Both are whole commands, one after the other, with all cores and an empty feature cache.
"""

import argparse
import json
import tempfile
from pathlib import Path

from memory import bench

ARMS = "masf,coral,mmd,dann,irm,vrex,groupdro,mixup,mldg"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the kather2016 folder")
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the studies and the cache")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = args.out or Path(scratch)
        shared = ["--data", args.data, "--backbone", "resnet18", "--batch-size", 48, "--cache", out / "cache"]
        one_run = ["--algo", "erm", "--holdout", "stain-a", "--seeds", 1, "--steps", 250]
        tuned = bench(*shared, *one_run, "--out", out / "fine-tuned")
        frozen = bench(
            *shared, "--frozen", "--algo", ARMS, "--seeds", 5, "--steps", 300, "--out", out / "frozen"
        )
        (run,), runs = (
            json.loads((out / name / "results.json").read_text())["runs"] for name in ("fine-tuned", "frozen")
        )
    print(f"One fine-tuned ERM run: {tuned.seconds:.0f} s, {tuned.megabytes:.0f} MB")
    print(f"{len(runs)} frozen runs with their features: {frozen.seconds:.0f} s, {frozen.megabytes:.0f} MB")
    print(f"Frozen study / fine-tuned run: {frozen.seconds / tuned.seconds:.2f}×")
    print(f"Waiting for data: {run['seconds_waiting'] / run['seconds']:.2%} of the run")


if __name__ == "__main__":
    main()
