"""The backbone extension point."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dgpath.errors import InputError
from dgpath.plugin.base import Plugin


class Backbone(Plugin):
    """Images → features. A backbone states its input size, its normalisation and its weights."""

    kind = "backbone"

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    fixed_size: int | None = None
    """The only input side it takes. Without one, patches keep their size, and so their µm/px."""
    min_size: int = 16
    learning_rate: float = 1e-4
    """The default of ``train.lr`` when it is fine-tuned."""
    head_names: tuple[str, ...] = ()
    """Modules of a weights file that `build` leaves out, such as ImageNet's classifier."""

    def build(self, input_size: int) -> nn.Module:
        """A module with random weights, from images (N, 3, ``input_size``, ``input_size``) to (N, D)."""
        raise NotImplementedError

    def pretrained_state(self) -> Mapping[str, Tensor]:
        """Fetch the pretrained weights. It is called once, before any job starts."""
        raise LookupError("it has none")

    def load_state(self, module: nn.Module, state: Mapping[str, Tensor]) -> None:
        """Put weights into the module of `build`. All must fit: a part left random would pass unnoticed."""
        heads = tuple(f"{name}." for name in self.head_names)
        wanted = module.state_dict()
        given = {key: value for key, value in state.items() if key in wanted or not key.startswith(heads)}
        problems = [
            *(f"{key} is missing" for key in wanted if key not in given and "num_batches_tracked" not in key),
            *(f"{key} is not in the model" for key in given if key not in wanted),
            *(
                f"{key} is {tuple(value.shape)}, not {tuple(wanted[key].shape)}"
                for key, value in given.items()
                if key in wanted and value.shape != wanted[key].shape
            ),
        ]
        if problems:
            raise InputError(
                f"The weights do not fit the backbone {self.name}: {problems[0]} ({len(problems)} "
                "mismatches). Give --weights FILE for this model in torchvision's or timm's layout, or "
                "--weights none."
            )
        module.load_state_dict(given, strict=False)


@torch.no_grad()
def measure_width(module: nn.Module, input_size: int) -> int:
    """The number of features, from a forward pass: a model's stated width is not always what it returns."""
    was_training = module.training
    features = module.eval()(torch.zeros(1, 3, input_size, input_size))
    module.train(was_training)
    if features.ndim != 2:
        raise InputError(
            f"A backbone must return (N, D) features, not {tuple(features.shape)}. Pool its output."
        )
    return features.shape[1]
