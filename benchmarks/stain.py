"""Macenko and Reinhard on a batch beside torchstain (one image a call), and what every transform costs.

All start from the same uint8 patches in memory, each tool in the layout that it asks for, and dgpath's time
includes the conversion to float. Tools take turns within each round, and the median over rounds is shown.
torchstain runs on the CPU only, so this does too.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchstain import normalizers

from dgpath import Transform
from dgpath.plugin.base import from_spec

TRANSFORMS = ("macenko", "reinhard", "balance", "hed", "randstainna", "jitter", "flips", "affine", "blur")


def read_patches(folder: Path, count: int) -> Tensor:
    """uint8 (count, H, W, 3), spread evenly over the JPEG files under a folder."""
    files = sorted(folder.rglob("*.jpg"))
    if not files:
        raise SystemExit(f"There are no .jpg patches under {folder}.")
    chosen = np.linspace(0, len(files) - 1, count).astype(int)
    return torch.from_numpy(np.stack([Image.open(files[at]).convert("RGB") for at in chosen]))


def as_images(patches: Tensor) -> Tensor:
    return patches.permute(0, 3, 1, 2).float().div_(255)


def ours(name: str, reference: Tensor) -> Callable[[Tensor], Tensor]:
    transform: Transform = from_spec("transform", {"name": name})
    transform.fit(as_images(reference[None]))
    return lambda patches: transform(as_images(patches))


def theirs(name: str, reference: Tensor) -> Callable[[Tensor], list[Tensor]]:
    """torchstain's torch backend: uint8 (N, 3, H, W) → images (H, W, 3) from 0 to 255."""
    normaliser = getattr(normalizers, f"{name.title()}Normalizer")(backend="torch")
    normaliser.fit(reference.permute(2, 0, 1))
    if name == "macenko":
        return lambda images: [normaliser.normalize(image, stains=False)[0] for image in images]
    return lambda images: [normaliser.normalize(image) for image in images]


def differences(our_images: Tensor, their_images: list[Tensor]) -> Tensor:
    """Absolute differences in levels of 255, (N, H, W, 3)."""
    return (255 * our_images.permute(0, 2, 3, 1) - torch.stack(their_images)).abs()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patches", type=Path, help="a folder of H&E patches of one size, as .jpg files")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()

    patches = read_patches(args.patches, args.batch)
    planar = patches.permute(0, 3, 1, 2).contiguous()
    runs = {}
    for name in TRANSFORMS:
        runs["dgpath", name] = partial(ours(name, patches[0]), patches)
        if name in ("macenko", "reinhard"):
            runs["torchstain", name] = partial(theirs(name, patches[0]), planar)

    print(f"{args.batch} patches of {patches.shape[1]} px, median of {args.rounds} rounds, ms a batch\n")
    print("| Transform | Threads | dgpath | torchstain | Speed-up | Passed through | Others differ by |")
    print("|---" * 7 + "|")
    for threads in args.threads:
        torch.set_num_threads(threads)
        outputs = {key: run() for key, run in runs.items()}  # Also the warm-up.
        times: dict[tuple[str, str], list[float]] = {key: [] for key in runs}
        for _ in range(args.rounds):
            for key, run in runs.items():
                start = time.perf_counter()
                run()
                times[key].append(1000 * (time.perf_counter() - start))
        for name in TRANSFORMS:
            own, beside = median(times["dgpath", name]), "| | |"
            if ("torchstain", name) in runs:
                other = median(times["torchstain", name])
                # dgpath passes patches with next to no stain through, and torchstain does not.
                passed = (outputs["dgpath", name] == as_images(patches)).flatten(1).all(1)
                largest = differences(outputs["dgpath", name], outputs["torchstain", name])[~passed].max()
                beside = f"{other:.0f} | {other / own:.1f}× | {passed.sum()} | {largest:.2f}"
            print(f"| {name} | {threads} | {own:.0f} | {beside} |")


if __name__ == "__main__":
    main()
