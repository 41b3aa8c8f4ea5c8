"""A published vision transformer, built from stated facts. Only its weights need a network."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import timm
import torch
from timm.models import load_state_dict_from_hf
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from dgpath import Backbone, InputError, option
from dgpath_plugins.backbones.hub import cause_of, explained_download
from dgpath_plugins.backbones.timm_arguments import as_keywords, read_value
from dgpath_plugins.backbones.tokens import Pooling, centre, pool_tokens
from dgpath_plugins.backbones.transformers_layout import is_from_transformers, to_timm_names

_SIDE = 224


class NamedEncoder(Backbone):
    """A ``fixed_size`` above 224 px is the maker's resize, after which the centre is cropped."""

    fixed_size = _SIDE
    learning_rate = 1e-5
    head_names = ("head", "pooler", "classifier")
    check_settings: ClassVar = {"arguments": {"depth": 1, "embed_dim": 12, "num_heads": 1}}

    source: ClassVar[str]
    """ORG/REPO on the Hugging Face Hub, or the address of the maker's file."""
    architecture: ClassVar[str]
    makers_arguments: ClassVar[Mapping[str, Any]] = {}
    token_width: ClassVar[int]
    licence: ClassVar[str]
    gated: ClassVar[bool] = True
    antialiases_positions: ClassVar[bool] = True
    """How the maker's code shrinks position embeddings that were stored for a larger image."""

    pooling: Pooling = option("cls", "The class token, the mean patch token, or both")
    arguments: dict[str, Any] = option({}, "timm's constructor arguments, on top of the maker's")

    @classmethod
    def facts(cls) -> dict[str, str]:
        return {
            "width": str(cls.token_width * (2 if cls().pooling == "cls+mean" else 1)),
            "licence": cls.licence,
            "gated": "yes" if cls.gated else "no",
            "trained on TCGA": "yes" if cls.trained_on_tcga else "not known to be",
        }

    def check_options(self) -> None:
        self.arguments = {key: read_value(value) for key, value in self.arguments.items()}

    def build(self, input_size: int) -> nn.Module:
        headless = {"img_size": _SIDE, "num_classes": 0, "global_pool": ""}
        keywords = as_keywords({**self.makers_arguments, **self.arguments, **headless})
        try:
            module = timm.create_model(self.architecture, **keywords)
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"{self.name}.arguments do not fit ({cause_of(error)}). Leave them out."
            ) from error
        module.register_forward_pre_hook(_crop)
        module.register_forward_hook(partial(_pool, self.pooling))
        return module

    def pretrained_state(self) -> Mapping[str, Tensor]:
        if "://" in self.source:
            return torch.hub.load_state_dict_from_url(
                self.source, map_location="cpu", file_name=f"dgpath-{self.name}.pth", weights_only=True
            )
        with explained_download(self.source, "For a copy of its weights file, give --weights FILE."):
            return load_state_dict_from_hf(self.source)

    def load_state(self, module: nn.Module, state: Mapping[str, Tensor]) -> None:
        state = to_timm_names(state) if is_from_transformers(state) else dict(state)
        stem = "patch_embed.proj.weight"
        # timm's filter reads DINOv2's own layout and fits the positions to 224 px. It would also resample
        # the patch embedding of another model, which must be refused instead.
        if stem in state and state[stem].shape == module.get_parameter(stem).shape:
            if "register_tokens" in state:
                state.setdefault("mask_token", torch.empty(0))  # The filter knows that layout by this key.
            try:
                state = checkpoint_filter_fn(state, module, antialias=self.antialiases_positions)  # type: ignore[arg-type]
            except (KeyError, ValueError, RuntimeError) as error:
                raise InputError(
                    f"The weights do not fit the backbone {self.name}: their tokens or positions are another "
                    f"model's. Give --weights FILE with the file from {self.source}."
                ) from error
        super().load_state(module, state)


def _crop(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return centre(inputs[0], _SIDE)


def _pool(pooling: str, module: Any, inputs: tuple[Tensor], tokens: Tensor) -> Tensor:
    return pool_tokens(tokens, module.num_prefix_tokens, pooling)
