"""The job that fills the cache of frozen features."""

import numpy as np
import torch
from filelock import FileLock

from dgpath.bench.jobs import FeatureJob
from dgpath.bench.progress import Reporter
from dgpath.bench.sites import OpenSites, patches_to_fit
from dgpath.files import atomic_path, remove_partials
from dgpath.plugin.base import from_spec
from dgpath.training.encoder import FrozenEncoder
from dgpath.training.inference import read_chunks
from dgpath.training.pipeline import PixelPipeline


def cache_features(job: FeatureJob) -> None:
    job.path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(job.path.with_suffix(".lock")), job.shared.runtime.applied(), torch.no_grad():
        if not job.path.exists():
            remove_partials(job.path.parent, job.path.name)
            _extract(job)


def _extract(job: FeatureJob) -> None:
    shared, runtime, geometry = job.shared, job.shared.runtime, job.geometry
    assert shared.backbone is not None
    backbone = from_spec("backbone", shared.backbone)
    transforms = [from_spec("transform", spec) for spec in job.transforms]
    pixels = PixelPipeline(geometry.crop, geometry.input_size, transforms, backbone).to(runtime.device)
    if pixels.needs_fit:
        runtime.reseed("fit transforms")
        pixels.fit(
            runtime.upload(runtime.stage(patches_to_fit(shared.cohort, job.holdout, geometry.patch_size)))
        )
    pixels.train(job.view > 0)
    encoder = FrozenEncoder(
        backbone, geometry.input_size, shared.weights, bfloat16=runtime.precision == "bf16"
    )
    encoder.to(runtime.device)

    items = shared.cohort.items
    site = OpenSites.of(shared.cohort, items[items["site"] == job.site], geometry.patch_size)
    total, done = int(site.items["count"].sum()), 0
    report = Reporter(shared.progress_folder, job.path.stem)
    runtime.reseed("view", job.view, job.site)
    # Written as a stream, so that memory does not grow with the site.
    with atomic_path(job.path) as partial, partial.open("wb") as file:
        for patches in read_chunks(
            site.views[0], np.arange(total), runtime, runtime.chunk_size(geometry.input_size)
        ):
            features = encoder(pixels(patches)).cpu().numpy()
            if not done:
                header = {"descr": "<f4", "fortran_order": False, "shape": (total, features.shape[1])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(features.astype("<f4").tobytes())
            done += len(features)
            report(done / total)
