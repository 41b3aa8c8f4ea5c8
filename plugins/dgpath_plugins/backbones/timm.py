from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import timm
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from dgpath import Cohort, InputError, option
from dgpath_plugins.backbones.colours import StatedColours
from dgpath_plugins.backbones.hub import cause_of, explained_download
from dgpath_plugins.backbones.published import warnings_about
from dgpath_plugins.backbones.timm_arguments import as_keywords, read_value
from dgpath_plugins.backbones.timm_config import LOCAL_COPY, full_name, repository, resolve
from dgpath_plugins.backbones.tokens import pool_tokens


class Timm(StatedColours):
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
        super().check_options()
        self.arguments = {key: read_value(value) for key, value in self.arguments.items()}
        if not self.resolved:
            self.resolved = resolve(self.model)
            _check_activation({**self.resolved["arguments"], **self.arguments})
        if self.resolved.get("model") != self.model:
            raise InputError(f"timm.resolved does not describe {self.model}. Leave it out: it is filled in.")
        self._keywords = as_keywords({**self.resolved["arguments"], **self.arguments})
        self._keywords.pop("num_classes", None)
        config = self.resolved["config"]
        self.set_colours(self.model, config["mean"], config["std"])
        self.min_size = max(config["min_input_size"] or [32])
        if self.resolved["needs_size"]:
            self.fixed_size = self._side(self._keywords.get("img_size") or config["input_size"][1:])

    def warnings_for(self, cohort: Cohort) -> list[str]:
        return warnings_about(repository(self.model), cohort)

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
            with explained_download(repository(self.model), LOCAL_COPY), _missing_keys() as missing:
                module = timm.create_model(
                    full_name(self.model), pretrained=True, pretrained_cfg_overlay=overlay, **self._keywords
                )
        except (TypeError, AssertionError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "loading state_dict" not in str(error):
                raise
            raise self._misfit(error) from error
        # timm loads some families leniently, for the sake of its own checkpoints that lack a head.
        heads = {name.partition(".")[0] for name in self._classifiers}
        if lost := sorted(key for key in missing if key.partition(".")[0] not in heads):
            raise self._misfit(LookupError(f"its weights lack {', '.join(lost)}"))
        return module.state_dict()

    def load_state(self, module: nn.Module, state: Mapping[str, Tensor]) -> None:
        classifiers = self._classifiers
        # Some heads hold more than their linear layer, and go as a whole.
        emptied = [
            name
            for name, layer in module.named_modules()
            if isinstance(layer, nn.Identity) and any(each.startswith(f"{name}.") for each in classifiers)
        ]
        self.head_names = (*classifiers, *emptied)
        super().load_state(module, state)

    @property
    def _classifiers(self) -> list[str]:
        names = self.resolved["config"]["classifier"] or []
        return [names] if isinstance(names, str) else names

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


def _check_activation(arguments: Mapping[str, Any]) -> None:
    """No weight's shape betrays a wrong activation."""
    if "SwiGLU" in str(arguments.get("mlp_layer")) and "act_layer" not in arguments:
        raise InputError(
            "With a SwiGLU mlp_layer alone, timm may keep GELU, and the features are then wrong. Add "
            "--set timm.arguments.act_layer=torch.nn.SiLU, or the activation of the model's card."
        )


@contextmanager
def _missing_keys() -> Iterator[set[str]]:
    """What `load_state_dict` finds missing in the modules that are made inside the block."""
    missing: set[str] = set()

    def watch(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        parent.register_load_state_dict_post_hook(lambda _, keys: missing.update(keys.missing_keys))

    with register_module_module_registration_hook(watch):
        yield missing


def _pool_tokens(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Tokens (N, T, D) → the class token, if any, beside the mean patch token. Registers are left out."""
    if output.ndim != 3:
        return output
    pooling = "mean" if getattr(module, "cls_token", None) is None else "cls+mean"
    return pool_tokens(output, getattr(module, "num_prefix_tokens", 0), pooling)
