from collections.abc import Mapping
from typing import Any

import timm
import torch
from torch import Tensor, nn

from dgpath import Backbone, InputError, option
from dgpath_plugins.backbones.timm_arguments import as_keywords, read_value
from dgpath_plugins.backbones.timm_config import cause_of, full_name, resolve


class Timm(Backbone):
    """Any timm model, without its classifier: `timm:NAME`, `timm:hf-hub:ORG/REPO` or `timm:FOLDER`.

    Its normalisation and input size are those of its own configuration. Patches are never cropped for it.
    """

    name = "timm"

    model: str = option("resnet18.a1_in1k", "A timm name, hf-hub:ORG/REPO, local-dir:PATH or a folder")
    arguments: dict[str, Any] = option({}, "Constructor arguments, as in timm.arguments.init_values=1e-5")
    resolved: dict[str, Any] = option(
        {}, "The model's configuration. It is filled in, for use with no network"
    )

    def check_options(self) -> None:
        self.arguments = {key: read_value(value) for key, value in self.arguments.items()}
        self.resolved = self.resolved or resolve(self.model)
        if self.resolved.get("model") != self.model:
            raise InputError(f"timm.resolved does not describe {self.model}. Leave it out: it is filled in.")
        self._keywords = as_keywords({**self.resolved["arguments"], **self.arguments})
        self._keywords.pop("num_classes", None)
        config = self.resolved["config"]
        self.mean, self.std = tuple(config["mean"]), tuple(config["std"])
        self.min_size = max(config["min_input_size"] or [32])
        if self.resolved["needs_size"]:
            self.fixed_size = self._side(self._keywords.get("img_size") or config["input_size"][1:])

    def build(self, input_size: int) -> nn.Module:
        architecture, config = self.resolved["architecture"], self.resolved["config"]
        try:
            module = timm.create_model(architecture, pretrained_cfg=config, num_classes=0, **self._keywords)
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            raise self._misfit(error) from error
        module.register_forward_hook(_pool_tokens)
        return module

    def pretrained_state(self) -> Mapping[str, Tensor]:
        # The classifier stays as in the file: with another, timm passes over missing weights in silence.
        stored = self.resolved["arguments"]
        overlay = {"num_classes": stored["num_classes"]} if "num_classes" in stored else None
        try:
            return timm.create_model(
                full_name(self.model), pretrained=True, pretrained_cfg_overlay=overlay, **self._keywords
            ).state_dict()
        except (TypeError, AssertionError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "loading state_dict" not in str(error):
                raise
            raise self._misfit(error) from error

    def load_state(self, module: nn.Module, state: Mapping[str, Tensor]) -> None:
        classifiers = self.resolved["config"]["classifier"] or []
        classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
        # Some heads hold more than their linear layer, and go as a whole.
        emptied = [
            name
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Identity) and any(each.startswith(f"{name}.") for each in classifiers)
        ]
        self.head_names = (*classifiers, *emptied)
        super().load_state(module, state)

    def _side(self, size: Any) -> int:
        match size:
            case int(side) | [int(side), int()] if side > 0 and size in (side, [side, side]):
                return side
        raise InputError(f"{self.model} needs a square size, not {size}. Set timm.arguments.img_size=PX.")

    def _misfit(self, error: Exception) -> InputError:
        return InputError(
            f"The arguments do not fit {self.model} ({cause_of(error)}). Give those of its model card, as "
            "--set timm.arguments.KEY=VALUE."
        )


def _pool_tokens(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Tokens (N, T, D) → the class token, if any, beside the mean patch token. Registers are left out."""
    if output.ndim != 3:
        return output
    patches = output[:, getattr(module, "num_prefix_tokens", 0) :].mean(1)
    return (
        patches if getattr(module, "cls_token", None) is None else torch.cat([output[:, 0], patches], dim=1)
    )
