from dgpath import PatchGrid, PatchSampler, option, part


class RandomSubset(PatchSampler):
    """A seeded random subset of another sampler's patches. Only those that it keeps are read."""

    name = "random"

    base: PatchSampler = part("otsu", "The sampler to draw from.")
    count: int = option(1000, "Most patches per slide.", ge=1)
    seed: int = option(0, "Seed of the draw.", ge=0)

    def sample(self, grid: PatchGrid) -> PatchGrid:
        return self.base.sample(grid).shuffled(self.seed).select(slice(self.count))
