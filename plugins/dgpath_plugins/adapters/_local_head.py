import numpy as np
import torch
from torch import Tensor

from dgpath import LinearAdapter, NewSite


class LocalHead(LinearAdapter):
    """A new head, from the local labels alone. A class with no local label keeps the model's probability."""

    classes: Tensor

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        self.register_buffer("classes", torch.zeros(0, dtype=torch.long))

    def solve(self, coordinates: np.ndarray, labels: np.ndarray, site: NewSite) -> tuple[np.ndarray, ...]:
        """The head's weight and bias. ``labels`` count from 0 over the classes that ``site`` has."""
        raise NotImplementedError

    def fit(self, site: NewSite) -> None:
        classes, labels = np.unique(site.labels, return_inverse=True)
        self.classes = torch.tensor(classes)
        self.set_head(
            site.sources, *self.solve(site.sources.space.coordinates(site.descriptors), labels, site)
        )

    def forward(self, descriptors: Tensor, logits: Tensor) -> Tensor:
        together = logits[:, self.classes].logsumexp(1, keepdim=True)
        return logits.index_copy(1, self.classes, together + self.head(descriptors).log_softmax(1))
