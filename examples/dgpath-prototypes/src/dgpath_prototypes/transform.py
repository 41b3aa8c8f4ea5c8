import torch
import torch.nn.functional as F
from torch import Tensor

from dgpath import Transform, Uniform, option


class Defocus(Transform):
    """Blends each image with a blurred copy by a random amount, as scanners differ in focus."""

    name = "defocus"

    strength: float = option(0.8, "Largest share of the blurred copy", search=Uniform(0.2, 1), gt=0, le=1)

    def forward(self, images: Tensor) -> Tensor:
        blurred = F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
        return images.lerp(blurred, self.strength * torch.rand(len(images), 1, 1, 1, device=images.device))
