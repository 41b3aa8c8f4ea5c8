"""The algorithm extension point."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from dgpath.plugin.base import Plugin
from dgpath.training.batch import Batch, Output
from dgpath.training.network import Network

if TYPE_CHECKING:
    from dgpath.training.source_data import SourceData

InputKind = Literal["pixels", "features", "bags"]


@dataclass(frozen=True)
class Task:
    """What is known before the data. ``input_shape`` is (3, H, W) or (D,); sites are source sites."""

    num_classes: int
    num_sites: int
    input_shape: tuple[int, ...]
    steps: int
    lr: float
    weight_decay: float
    seed: int


class Algorithm(Plugin, nn.Module):
    """The source sites' data → a predictor. Most methods derive from `StepAlgorithm` instead.

    A saved model is rebuilt by `build` and `load_state_dict`, so all that `fit` learns must be in parameters
    and buffers. A buffer may change its shape in `fit`.
    """

    kind = "algorithm"

    accepts: ClassVar[tuple[InputKind, ...]] = ("pixels", "features", "bags")
    min_sites: ClassVar[int] = 1
    """With fewer source sites than this, a study is refused."""
    transforms: ClassVar[tuple[str, ...]] = ()
    """Transforms that every arm of this algorithm has."""
    defaults: ClassVar[Mapping[str, Any]] = {}
    """Settings for its arms, as in a study file (``{"train.swad": True}``). The user's own come first."""

    task: Task

    def build(self) -> None:
        """Create modules and buffers. ``self.task`` is set; dgpath moves them to the device afterwards."""

    def fit(self, data: "SourceData") -> None:
        raise NotImplementedError

    def forward(self, inputs: Tensor) -> Output:
        """Features and logits, whose softmax is the predicted probability."""
        raise NotImplementedError

    def _attach(self, task: Task, make_network: Callable[[], Network]) -> None:
        self.task = task
        self.build()


class StepAlgorithm(Algorithm):
    """An algorithm that turns each batch into one update. Define `loss`, or `update` to own the step.

    dgpath runs the loop, the schedule, validation and checkpoints. Parameters, buffers and optimisers that
    are attributes are checkpointed; any other attribute that changes is lost on resume. Draw from the global
    generators of torch, NumPy or `random`: they are seeded before every step.
    """

    network: Network
    optimizer: torch.optim.Optimizer
    """Adam on every parameter that `build` gave to no other optimiser."""
    step: int
    """The number of updates made so far."""

    def loss(self, batch: Batch) -> Tensor:
        """The scalar to minimise."""
        raise NotImplementedError

    def update(self, batch: Batch) -> Tensor:
        """Make one update, and return the loss to show in the training curve."""
        self.optimizer.zero_grad()
        loss = self.loss(batch)
        loss.backward()
        self.optimizer.step()
        return loss

    def forward(self, inputs: Tensor) -> Output:
        return self.network(inputs)

    def make_optimizer(self, parameters: Iterable[Tensor], **settings: Any) -> torch.optim.Optimizer:
        """Fused Adam with the run's rate and decay. Kept as an attribute, it follows the schedule too."""
        settings = {"lr": self.task.lr, "weight_decay": self.task.weight_decay, **settings}
        return torch.optim.AdamW(parameters, fused=True, **settings)

    def _attach(self, task: Task, make_network: Callable[[], Network]) -> None:
        # The network comes first, so that every arm draws the same initial weights.
        self.network = make_network()
        self.step = 0
        super()._attach(task, make_network)
        if not hasattr(self, "optimizer"):
            groups = (group for optimizer in optimizers_of(self) for group in optimizer.param_groups)
            taken = {parameter for group in groups for parameter in group["params"]}
            self.optimizer = self.make_optimizer(
                p for p in self.parameters() if p.requires_grad and p not in taken
            )


def optimizers_of(algorithm: Algorithm) -> list[torch.optim.Optimizer]:
    """The optimisers among an algorithm's attributes, and in its lists and dicts."""
    found = []
    for value in vars(algorithm).values():
        members = (
            value.values()
            if isinstance(value, dict)
            else value
            if isinstance(value, list | tuple)
            else [value]
        )
        found += [member for member in members if isinstance(member, torch.optim.Optimizer)]
    return found
