import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Transform, Uniform, option

from ._colour import uniform


class Blur(Transform):
    """Blur or sharpen each image a little, as scanners differ in focus (after Tellez et al. 2019).

    https://arxiv.org/abs/1902.06543
    """

    name = "blur"

    strength: float = option(
        0.5,
        "An image moves by ± this share of the way to its 3 × 3 Gaussian blur",
        search=Uniform(0, 1),
        ge=0,
        le=1,
    )

    def forward(self, images: Tensor) -> Tensor:
        blurred = F.pad(images, (1, 1, 1, 1), mode="replicate")
        for _ in range(2):  # Two sums of neighbours give the weights 1, 2, 1.
            blurred = blurred[:, :, 1:] + blurred[:, :, :-1]
            blurred = blurred[..., 1:] + blurred[..., :-1]
        share = uniform(self.strength, len(images), 1, 1, 1, like=images)
        return torch.lerp(images, blurred.div_(16), share).clamp_(0, 1)
