"""The memory that a million patches add to a study: the same command on a small cohort is the model's own.

Each patch is a file with a row in a manifest, which is the largest index that a cohort can have. The patches
are synthetic noise of 16 px, so that the files fit on a disk.
"""

import argparse
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np

from memory import bench

SITES, SLIDES = 10, 500


def write_cohort(folder: Path, patches: int) -> Path:
    manifest, rng = folder / "manifest.csv", np.random.default_rng(0)
    if manifest.exists():
        return manifest
    rows = ["path,label,site,patient,slide"]
    for slide in range(SLIDES):
        (folder / f"slide-{slide:04}").mkdir(parents=True, exist_ok=True)
        for index, pixels in enumerate(
            rng.integers(256, size=(patches // SLIDES, 16, 16, 3), dtype=np.uint8)
        ):
            path = f"slide-{slide:04}/patch-{index:06}.jpg"
            (folder / path).write_bytes(imagecodecs.jpeg8_encode(pixels))
            label = ("normal", "tumour")[index % 2]
            rows.append(f"{path},{label},site-{slide % SITES},patient-{slide:04},slide-{slide:04}")
    manifest.write_text("\n".join(rows))
    return manifest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patches", type=int, default=1_000_000)
    parser.add_argument("--cohorts", type=Path, help="keep the generated cohorts (4 GB) here")
    args = parser.parse_args()
    study = ["--algo", "erm", "--backbone", "cnn3", "--weights", "none", "--steps", 200, "--seeds", 1]
    costs = []
    with tempfile.TemporaryDirectory() as scratch:
        for patches in (5000, args.patches):
            manifest = write_cohort((args.cohorts or Path(scratch)) / str(patches), patches)
            costs.append(
                bench(
                    *study, "--data", manifest, "--holdout", "site-0", "--out", Path(scratch, f"out{patches}")
                )
            )
            print(
                f"{patches:>9,} patches: {costs[-1].megabytes:.0f} MB at the peak, {costs[-1].seconds:.0f} s"
            )
    print(f"The large cohort adds {costs[1].megabytes - costs[0].megabytes:.0f} MB")


if __name__ == "__main__":
    main()
