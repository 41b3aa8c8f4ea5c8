"""Synthetic bags of a real size: the time of an abmil step, and the time and memory of whole studies.

A slide has 1,000 to 20,000 tiles of 1,536 values, about 40 MB in float32. The files are written to --scratch
and deleted afterwards. Comparing with torchmil needs `pip install torchmil`.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from memory import bench

WIDTH, FEWEST_TILES, MOST_TILES = 1536, 1_000, 20_000
BAGS, TILES, HIDDEN = 16, 512, 256  # What dgpath trains on by default.
EARLIER_BAGS = 48
# In bags. dgpath reads a small file whole when it is first drawn, which slows only a run's first steps.
WARM_UP, TIMED = 240, 336
ROUNDS = 2
ONE_RUN = "--algo", "erm", "--holdout", "site0", "--seeds", "1", "--min-site-size", "0"


def write_cohort(folder: Path, slides: int, dtype: str) -> Path:
    """Five sites and two classes. Each hundred slides have the same sizes, spread evenly on a log scale."""
    rng = np.random.default_rng(0)
    sizes = rng.permutation(np.geomspace(FEWEST_TILES, MOST_TILES, 100).astype(int))
    # Slides are stretches of one array for each class, since drawing every value would take most of the time.
    tissue = rng.standard_normal((2 * MOST_TILES, WIDTH), np.float32)
    tissues = [(tissue + 0.01 * label).astype(dtype) for label in range(2)]
    rows = []
    for number, start in enumerate(rng.choice(MOST_TILES, slides, replace=False)):
        np.save(folder / f"{number}.npy", tissues[number % 2][start : start + sizes[number % 100]])
        rows.append((f"{number}.npy", f"class{number % 2}", f"site{number % 5}", f"p{number}"))
    pd.DataFrame(rows, columns=["path", "label", "site", "patient"]).to_csv(folder / "all.csv", index=False)
    return folder / "all.csv"


def steps(manifest: Path, before: Path | None) -> None:
    """The trainers take turns, each in a process of its own that keeps freed memory as dgpath's does."""
    trainers: dict[str, tuple[str, int, Path | None]] = {"dgpath": (manifest.name, BAGS, None)}
    if before:
        trainers["the earlier dgpath"] = manifest.name, EARLIER_BAGS, before
        trainers["dgpath, with the earlier one's batch"] = manifest.name, EARLIER_BAGS, None
    if find_spec("torchmil"):
        trainers["torchmil, reading the same rows"] = "torchmil", BAGS, None
        trainers["torchmil, on one batch in memory"] = "resident", BAGS, None
    seconds = dict.fromkeys(trainers, float("inf"))
    for name, (trainer, bags, source) in list(trainers.items()) * ROUNDS:
        environment = os.environ | {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}
        if source:
            environment["PYTHONPATH"] = f"{source}{os.pathsep}{source / 'plugins'}"
        command = [sys.executable, __file__, "--child", trainer, str(bags), "--scratch", str(manifest.parent)]
        output = subprocess.check_output(command, env=environment)
        seconds[name] = min(seconds[name], float(output.split()[-1]))
    for name, own in seconds.items():
        print(f"A step of {name}: {own:.3f} s ({own / seconds['dgpath']:.2f}× dgpath's)")


def time_steps(trainer: str, bags: str, folder: Path) -> None:
    """Print the median time from one update of the weights to the next, and end the process.

    ``trainer`` is a manifest for dgpath to train on, or else ``torchmil`` or ``resident``.
    """
    from torch.optim.optimizer import register_optimizer_step_post_hook

    times = []

    def note_time(*_: object) -> None:
        times.append(time.perf_counter())
        if len(times) > (WARM_UP + TIMED) // int(bags):
            os.write(1, f"\n{np.median(np.diff(times[WARM_UP // int(bags) :]))}\n".encode())
            os._exit(0)

    register_optimizer_step_post_hook(note_time)
    if not trainer.endswith(".csv"):
        train_torchmil(folder, is_resident=trainer == "resident")
        return
    out = tempfile.mkdtemp(dir=folder)
    sys.argv = ["dgpath", "bench", "--data", str(folder / trainer), *ONE_RUN, "--aggregator", "abmil"]
    sys.argv += ["--batch-size", bags, "--workers", "1", "--out", f"{out}/study", "--cache", f"{out}/cache"]
    runpy.run_module("dgpath", run_name="__main__")


def train_torchmil(folder: Path, *, is_resident: bool) -> None:
    """The same network. torchmil's own datasets read whole files, so it is given the drawn rows here."""
    import torch
    from torchmil.models import ABMIL

    embed = torch.nn.Sequential(torch.nn.Linear(WIDTH, HIDDEN), torch.nn.ReLU(), torch.nn.Dropout(0.1))
    model = ABMIL((WIDTH,), att_dim=128, gated=True, feat_ext=embed)
    optimizer, rng = torch.optim.AdamW(model.parameters()), np.random.default_rng(0)
    files, batch = sorted(folder.glob("*.npy")), torch.empty(BAGS, TILES, WIDTH)
    for step in count():
        for place in range(0 if step and is_resident else BAGS):
            bag = np.load(files[rng.integers(len(files))], mmap_mode="r")
            batch[place] = torch.from_numpy(bag[np.sort(rng.choice(len(bag), TILES, replace=False))])
        _, losses = model.compute_loss(torch.arange(BAGS) % 2.0, batch, torch.ones(BAGS, TILES))
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()


def studies(manifest: Path) -> None:
    """One fold and seed of ERM with an empty cache, on a tenth of the slides and on all."""
    table, folder = pd.read_csv(manifest), manifest.parent
    table[: len(table) // 10].to_csv(folder / "tenth.csv", index=False)
    for name, flags in {"pooled": (), "abmil": ("--aggregator", "abmil")}.items():
        costs = []
        for data in (folder / "tenth.csv", manifest):
            out = Path(tempfile.mkdtemp(dir=folder))
            costs.append(
                bench("--data", data, *ONE_RUN, *flags, "--out", out / "study", "--cache", out / "c")
            )
        tenth, whole = costs
        print(
            f"{name}, {len(table):,} slides: {whole.seconds:.0f} s and {whole.megabytes:,.0f} MB, which is "
            f"{whole.seconds / tenth.seconds:.1f}× the time of {len(table) // 10:,} slides",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slides", type=int, default=1000)
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32")
    parser.add_argument("--before", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--only", choices=("steps", "studies"))
    parser.add_argument("--scratch", type=Path, help="a folder with room for the slides")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        time_steps(*args.child, args.scratch)
        return
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        manifest = write_cohort(Path(folder).resolve(), args.slides, args.dtype)
        if args.only != "studies":
            steps(manifest, args.before and args.before.resolve())
        if args.only != "steps":
            studies(manifest)


if __name__ == "__main__":
    main()
