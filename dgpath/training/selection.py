"""Which weights a run ends with. A rule watches the steps and validations, and is checkpointed."""

from typing import Any

import torch
from torch import Tensor, nn

from dgpath.training.state import changing_state
from dgpath.training.validation import Validation

State = dict[str, Tensor]


def _tensors(module: nn.Module) -> State:
    return {key: value for key, value in changing_state(module).items() if isinstance(value, Tensor)}


class KeepLast:
    """The weights as training leaves them."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.state: dict[str, Any] = {}

    def after_step(self) -> None:
        pass

    def after_validation(self, step: int, validation: Validation) -> None:
        pass

    def finish(self, last_step: int) -> int:
        """Put the kept weights into the module, and return the step they come from."""
        return last_step


class KeepBest(KeepLast):
    """The weights with the best validation score."""

    def after_validation(self, step: int, validation: Validation) -> None:
        if not self.state or validation.rank > tuple(self.state["rank"]):
            self.state.clear()  # Frees the old copy before the new one is made.
            weights = {key: value.clone() for key, value in _tensors(self._module).items()}
            self.state.update(step=step, rank=validation.rank, weights=weights)

    def finish(self, last_step: int) -> int:
        if self.state:
            self._module.load_state_dict(self.state["weights"], strict=False)
        return self.state.get("step", last_step)


class KeepAverage(KeepLast):
    """SWAD (Cha et al. 2021): the mean of every step's weights over the valley of the validation loss.

    The valley starts at the first validation whose loss is the lowest of ``patience`` in a row. It ends
    before ``2 * patience`` in a row that are all above ``tolerance`` times the mean of those first ones. If
    the loss is still falling at the end, the steps since the last validation but one are averaged.
    """

    def __init__(self, module: nn.Module, patience: int, tolerance: float) -> None:
        super().__init__(module)
        self._patience, self._tolerance = patience, tolerance
        self._live = [value for value in _tensors(module).values() if value.is_floating_point()]
        self.state = {"current": None, "waiting": [], "valley": None, "threshold": None, "ended": False}

    def after_step(self) -> None:
        if not self.state["ended"]:
            self.state["current"] = _merge(self.state["current"], {"mean": self._live, "count": 1})

    def after_validation(self, step: int, validation: Validation) -> None:
        state, waiting = self.state, self.state["waiting"]
        if state["ended"]:
            return
        waiting.append({**state["current"], "step": step, "loss": validation.loss})
        state["current"] = None
        if state["threshold"] is None:
            del waiting[: -self._patience]
            losses = [segment["loss"] for segment in waiting]
            if len(losses) < self._patience or losses[0] > min(losses):
                return
            state["threshold"] = self._tolerance * sum(losses) / len(losses)
        # A stretch above the threshold joins the valley only once the loss has come back down.
        while any(segment["loss"] <= state["threshold"] for segment in waiting):
            state["valley"] = _merge(state["valley"], waiting.pop(0))
        if len(waiting) >= 2 * self._patience:
            state.update(ended=True, waiting=[])

    def finish(self, last_step: int) -> int:
        state = self.state
        kept = state["valley"] or (state["waiting"][-1] if state["waiting"] else None)
        if kept is None:
            return last_step
        torch._foreach_copy_(self._live, kept["mean"])
        return kept["step"]


class KeepTail(KeepAverage):
    """The mean of every step's weights from ``first_step`` on, whatever validation says."""

    def __init__(self, module: nn.Module, first_step: int) -> None:
        super().__init__(module, 1, 1)
        self.state["steps_to_skip"] = first_step

    def after_step(self) -> None:
        self.state["steps_to_skip"] = self.state.get("steps_to_skip", 0) - 1
        if self.state["steps_to_skip"] < 0:
            super().after_step()

    def after_validation(self, step: int, validation: Validation) -> None:
        pass

    def finish(self, last_step: int) -> int:
        if self.state["current"]:
            torch._foreach_copy_(self._live, self.state["current"]["mean"])
        return last_step


def _merge(total: dict[str, Any] | None, part: dict[str, Any]) -> dict[str, Any]:
    if total is None:
        return {**part, "mean": [value.clone() for value in part["mean"]]}
    count = total["count"] + part["count"]
    torch._foreach_lerp_(total["mean"], part["mean"], part["count"] / count)
    return {**part, "mean": total["mean"], "count": count}
