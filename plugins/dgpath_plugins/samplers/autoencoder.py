from typing import Any, ClassVar

import numpy as np

from dgpath import PatchGrid, PatchSampler, option, part
from dgpath_plugins.samplers.otsu import Otsu

_SIDE = 32
_BATCH = 32
_READ_AT_ONCE = 4096


class AutoencoderFilter(PatchSampler):
    """Splits a slide's patches in two by k-means on a convolutional autoencoder's codes, and drops the
    cluster with less tissue, unless both are tissue.

    It is fitted on each slide alone, so no site affects another's patches. The method's source text has
    lost its equations: the network and the rule for dropping are an interpretation.
    """

    name = "autoencoder"
    check_settings: ClassVar = {"steps": 10}

    base: PatchSampler = part("otsu", "The sampler whose patches are filtered.", min_tissue=0.05)
    min_tissue: float = option(0.5, "A cluster with this mean share of tissue is kept.", ge=0, le=1)
    code_size: int = option(16, "Length of a patch's code.", ge=1)
    steps: int = option(150, "Training steps for each slide.", ge=1)
    fit_patches: int = option(1024, "Most patches to train on.", ge=2)
    seed: int = option(0, "Seed of the training and of k-means.", ge=0)

    def sample(self, grid: PatchGrid) -> PatchGrid:
        from sklearn.cluster import KMeans

        grid = self.base.sample(grid)
        if len(grid) < 2:
            return grid
        codes = self._codes(grid)
        if not np.ptp(codes, axis=0).any():
            return grid
        clusters = KMeans(2, n_init=4, random_state=self.seed).fit_predict(codes)
        tissue = grid.share(Otsu().tissue(grid))
        means = [tissue[clusters == cluster].mean() for cluster in (0, 1)]
        return grid if min(means) >= self.min_tissue else grid.select(clusters == np.argmax(means))

    def _codes(self, grid: PatchGrid) -> np.ndarray:
        """(N, code_size)"""
        import torch  # Here, so that the other samplers and the list of plugins do without it.

        def load(patches: PatchGrid) -> torch.Tensor:
            return torch.from_numpy(patches.read(_SIDE)).permute(0, 3, 1, 2) / 127.5 - 1

        fits_at_once = len(grid) <= self.fit_patches
        images = load(grid if fits_at_once else grid.shuffled(self.seed).select(slice(self.fit_patches)))
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(self.seed)
            network = _autoencoder(self.code_size)
            optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)
            for _ in range(self.steps):
                batch = images[torch.randint(len(images), (_BATCH,))]
                optimiser.zero_grad()
                torch.nn.functional.mse_loss(network(batch), batch).backward()
                optimiser.step()
        starts = range(0, len(grid), _READ_AT_ONCE)
        parts = (
            [images] if fits_at_once else (load(grid.select(slice(at, at + _READ_AT_ONCE))) for at in starts)
        )
        with torch.no_grad():
            return torch.cat([network[0](each) for each in parts]).numpy()


def _autoencoder(code_size: int) -> Any:
    """The encoder and then the decoder, for images of 32 px."""
    from torch import nn

    encoder = nn.Sequential(
        *(nn.Conv2d(3, 8, 4, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 8 * 8, code_size)),
    )
    decoder = nn.Sequential(
        *(nn.Linear(code_size, 16 * 8 * 8), nn.ReLU(), nn.Unflatten(1, (16, 8, 8))),
        *(nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, 3, 4, 2, 1)),
    )
    return nn.Sequential(encoder, decoder)
