import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from dgpath import Cohort, InputError, option
from dgpath_plugins.backbones import hf_config
from dgpath_plugins.backbones.colours import StatedColours
from dgpath_plugins.backbones.hub import cause_of, explained_download
from dgpath_plugins.backbones.published import warnings_about
from dgpath_plugins.backbones.tokens import centre, pool_tokens

_CLASS_TOKENS = ("cls_token", "class_embedding")
_PREFIX_TOKENS = (*_CLASS_TOKENS, "register_tokens", "distillation_token")
_HEADS = {"classifier", "cls_classifier", "distillation_classifier", "decoder", "pooler", "mask_token"}
_TINY = {"model_type": "dinov2", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


class HuggingFace(StatedColours):
    """Any transformers vision model, without its classifier: `hf:ORG/REPO` or `hf:FOLDER`.

    Patches are resized, cropped and normalised as by its own image processor. At any other `--input-size`
    they are not cropped. It needs the extra `hf`.
    """

    name = "hf"
    learning_rate = 1e-5
    check_settings: ClassVar = {
        "model": "tiny",
        "resolved": {"model": "tiny", "config": _TINY, "input": {"mean": [0.5] * 3, "std": [0.5] * 3}},
    }

    model: str = option("facebook/dinov2-small", "ORG/REPO on the Hugging Face Hub, or a folder")
    pooling: Literal["auto", "cls", "mean", "cls+mean", "pooler"] = option(
        "auto", "The class token, the mean patch token, both, or the pooler's output. auto: the model's own"
    )
    resolved: dict[str, Any] = option(
        {}, "The model's configuration. It is filled in, for use with no network"
    )

    def check_options(self) -> None:
        super().check_options()
        hf_config.require_transformers()
        self.resolved = self.resolved or hf_config.resolve(self.model)
        if self.resolved.get("model") != self.model:
            raise InputError(f"hf.resolved does not describe {self.model}. Leave it out: it is filled in.")
        config, stated = self.resolved["config"], self.resolved["input"]
        self.set_colours(self.model, stated.get("mean"), stated.get("std"))
        self.default_size, self.interpolation = stated.get("resize"), stated.get("interpolation", "bilinear")
        patch_size = config.get("patch_size")
        self.min_size = max(patch_size, 16) if isinstance(patch_size, int) else 32

    def warnings_for(self, cohort: Cohort) -> list[str]:
        return warnings_about(self.model, cohort)

    def build(self, input_size: int) -> nn.Module:
        crop = self.resolved["input"].get("crop") if input_size == self.default_size else None
        return Pooled(self._random_model(), self.pooling, crop or input_size)

    def pretrained_state(self) -> Mapping[str, Tensor]:
        with explained_download(self.model, hf_config.LOCAL_COPY):
            return self._loaded(hf_config.location(self.model))

    def load_state(self, module: nn.Module, state: Mapping[str, Tensor]) -> None:
        if state.keys() != module.state_dict().keys():
            # transformers knows how its files, and its earlier releases, name the weights.
            state = self._loaded(None, state_dict={key.removeprefix("model."): state[key] for key in state})
        super().load_state(module, state)

    def _random_model(self) -> Any:
        from transformers import AutoConfig, AutoModel

        stored = hf_config.plain_config(self.resolved["config"])
        is_trusted = hf_config.check_trust(self.model, stored)
        try:
            if is_trusted:
                config = AutoConfig.from_pretrained(hf_config.location(self.model), trust_remote_code=True)
            else:
                config = AutoConfig.for_model(**stored)
            if hasattr(config, "mask_ratio"):
                config.mask_ratio = 0.0  # A masked autoencoder hides patches even in evaluation.
            return AutoModel.from_config(config, trust_remote_code=is_trusted)
        except (OSError, ValueError, TypeError, KeyError, ImportError, AttributeError) as error:
            raise InputError(
                f"transformers cannot build {self.model} ({cause_of(error)}). Check the version of "
                "transformers that its model card asks for."
            ) from error

    def _loaded(self, source: str | None, **keywords: Any) -> dict[str, Tensor]:
        """The state of `build`'s module. transformers only logs what does not fit, and leaves it random."""
        with torch.device("meta"):
            empty = self._random_model()
        with _quiet_transformers():
            model, report = type(empty).from_pretrained(
                source,
                config=empty.config,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **keywords,
            )
        module = Pooled(model, self.pooling, 0)
        used = set(map(id, module.state_dict(keep_vars=True).values()))
        needed = {key for key, value in model.state_dict(keep_vars=True).items() if id(value) in used}
        problems = [
            *(f"{key} is missing" for key in sorted(needed.intersection(report["missing_keys"]))),
            *(f"{misfit} has another shape" for misfit in sorted(map(_key_of, report["mismatched_keys"]))),
            *(
                f"{key} is not in the model"
                for key in sorted(report["unexpected_keys"])
                if _HEADS.isdisjoint(key.split("."))
            ),
        ]
        if problems := [each for each in problems if "num_batches_tracked" not in each]:
            raise InputError(
                f"The weights do not fit {self.model}: {problems[0]} ({len(problems)} mismatches). Give the "
                "weights that were saved with this config.json, or --weights none."
            )
        return module.state_dict()


class Pooled(nn.Module):
    """A transformers model, or the vision half of one, as images → vectors."""

    def __init__(self, model: Any, pooling: str, side: int) -> None:
        super().__init__()
        self.model = model = getattr(model, "vision_model", model).float()
        accepted = inspect.signature(model.forward).parameters
        if "pixel_values" not in accepted:
            raise InputError(f"A {type(model).__name__} does not take images. Name a vision model.")
        if pooling != "pooler" and hasattr(getattr(model, "pooler", None), "dense"):
            model.pooler = None  # ViT's dense pooler is untrained in most checkpoints, or absent.
        tokens = {name: weight for name, weight in model.named_parameters() if name.endswith(_PREFIX_TOKENS)}
        self.has_class_token = any(name.endswith(_CLASS_TOKENS) for name in tokens)
        if "cls" in pooling and not self.has_class_token:
            raise InputError(f"A {type(model).__name__} has no class token. Set hf.pooling=auto.")
        self.prefix = sum(weight.shape[:-1].numel() for weight in tokens.values())
        self.pooling, self.side = pooling, side
        self.keywords = {key: True for key in ["interpolate_pos_encoding"] if key in accepted}

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=centre(images, self.side), **self.keywords)
        if self.pooling in ("auto", "pooler") and output.get("pooler_output") is not None:
            return output.pooler_output.flatten(1)
        if self.pooling == "pooler":
            raise InputError(f"A {type(self.model).__name__} has no pooler. Set hf.pooling=auto.")
        states = output.last_hidden_state
        tokens = states.flatten(2).mT if states.ndim == 4 else states
        own = "cls" if self.has_class_token else "mean"
        return pool_tokens(tokens, self.prefix, own if self.pooling == "auto" else self.pooling)


def _key_of(mismatch: Any) -> str:
    return mismatch if isinstance(mismatch, str) else mismatch[0]  # transformers 5 adds the shapes.


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
