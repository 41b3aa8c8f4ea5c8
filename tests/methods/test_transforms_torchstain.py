"""Macenko and Reinhard beside torchstain, on real patches."""

import pytest

pytest.importorskip("torchstain")

from stain import differences, ours, read_patches, theirs

# In levels of 255. torchstain rounds its result down, which accounts for one.
TOLERANCE = 2


@pytest.mark.parametrize("cohort", ["kather2016", "amibr"])
@pytest.mark.parametrize("name", ["macenko", "reinhard"])
def test_every_pixel_agrees_with_torchstain(real_data, name, cohort):
    patches = read_patches(real_data / cohort, 256)
    found = ours(name, patches[0])(patches)
    wanted = theirs(name, patches[0])(patches.permute(0, 3, 1, 2))
    levels = differences(found, wanted)
    print(f"\n{name} on {cohort}: mean {levels.mean():.2f}, largest {levels.max():.2f}")
    assert levels.max() < TOLERANCE
