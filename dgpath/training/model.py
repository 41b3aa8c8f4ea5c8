"""A whole model, from patches to probabilities, and its two files."""

import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch import Tensor, nn

import dgpath
from dgpath.errors import InputError
from dgpath.files import atomic_path, read_versioned_json, write_json
from dgpath.plugin.base import from_spec
from dgpath.training.aggregator import Aggregator, BagPooling
from dgpath.training.algorithm import Algorithm, StepAlgorithm, Task
from dgpath.training.backbone import measure_width
from dgpath.training.batch import Output
from dgpath.training.card import Geometry, ModelCard
from dgpath.training.encoder import FrozenEncoder, build_backbone
from dgpath.training.network import Network, feature_mlp
from dgpath.training.options import TrainOptions
from dgpath.training.pipeline import FeatureScaler, PixelPipeline
from dgpath.training.runtime import Runtime, choose_device, has_bfloat16
from dgpath.training.weights import plain_tensors

MODEL_FORMAT = 1
CARD_FILE, WEIGHTS_FILE, BACKBONE_FILE = "model.json", "model.safetensors", "backbone.safetensors"
FEATURE_CHUNK = 4096  # rows of features in one forward pass


class Model(nn.Module):
    """A trained model with its classes, resolution and preprocessing. For research, not for diagnosis.

    Get one from `load_model`.
    """

    def __init__(self, card: ModelCard, runtime: Runtime, backbone_weights: Path | None = None) -> None:
        super().__init__()
        self._card, self._runtime, self._backbone_weights = card, runtime, backbone_weights
        self._train = TrainOptions(**card.train)
        self._aggregator: Aggregator = from_spec("aggregator", card.aggregator)
        self._backbone = from_spec("backbone", card.backbone) if card.backbone else None
        # A tuple keeps the frozen backbone out of the state: many models share its file.
        self._encoder: tuple[FrozenEncoder] | None = None
        self.pixels = None
        if card.geometry and self._backbone:
            transforms = [from_spec("transform", spec) for spec in card.transforms]
            self.pixels = PixelPipeline(
                card.geometry.crop, card.geometry.input_size, transforms, self._backbone
            )
        self.scaler = FeatureScaler(card.feature_width) if card.feature_width else None
        self.algorithm: Algorithm = from_spec("algorithm", card.algorithm)
        runtime.reseed(card.seed, "initial weights")
        self.algorithm._attach(self._task(), self._make_network)
        self.to(runtime.device)

    @property
    def classes(self) -> list[str]:
        """The names of the probabilities' columns."""
        return list(self._card.classes)

    @property
    def mpp(self) -> float | None:
        """The resolution that patches should have, in µm/px, where it is known."""
        return self._card.mpp

    @property
    def patch_size(self) -> int | None:
        """The side that patches should have, in pixels. Others are resized to it."""
        return self._card.geometry.patch_size if self._card.geometry else None

    def predict(self, samples: np.ndarray) -> np.ndarray:
        """Probabilities (N, classes) of uint8 RGB patches (N, H, W, 3), or of features (N, D)."""
        outputs = [self._infer_singly(self._as_tensor(chunk)) for chunk in self._chunks(samples)]
        return torch.cat([output.logits for output in outputs]).softmax(1).cpu().numpy()

    def predict_slide(self, samples: np.ndarray) -> np.ndarray:
        """Probabilities (classes,) of the slide that these patches or features come from."""
        if self._bag_size is None:
            return self._aggregator.aggregate(self.predict(samples))
        bag = torch.cat([self.eval()._encode(self._as_tensor(chunk)) for chunk in self._chunks(samples)])
        return self._infer(bag[None]).logits.softmax(1)[0].cpu().numpy()

    def save(self, folder: str | Path) -> None:
        """Write ``model.json`` and safetensors files that need nothing outside ``folder``."""
        shared = None
        if self._card.is_frozen:
            shared = Path(folder) / BACKBONE_FILE
            _save_tensors(self._frozen_encoder().backbone, shared)
        self._save(Path(folder), shared)

    def _save(self, folder: Path, frozen_backbone: Path | None) -> None:
        _save_tensors(self, folder / WEIGHTS_FILE)
        header = {
            "format": MODEL_FORMAT,
            "dgpath": dgpath.__version__,
            "use": "Research only, not diagnosis.",
        }
        link = os.path.relpath(frozen_backbone, folder) if frozen_backbone else None
        write_json(folder / CARD_FILE, {**header, **asdict(self._card), "backbone_file": link})

    @property
    def _bag_size(self) -> int | None:
        return self._aggregator.bag_size if isinstance(self._aggregator, BagPooling) else None

    @property
    def _chunk_size(self) -> int:
        geometry = self._card.geometry
        return self._runtime.chunk_size(geometry.input_size) if geometry else FEATURE_CHUNK

    def _prepare(self, samples: Tensor) -> Tensor:
        """Patches, features or bags on the device → the algorithm's input."""
        samples = self._encode(samples)
        return self.scaler(samples) if self.scaler else samples

    def _encode(self, samples: Tensor) -> Tensor:
        if samples.dtype != torch.uint8:
            return samples
        assert self.pixels is not None
        images = self.pixels(samples)
        return self._frozen_encoder()(images) if self._card.is_frozen else images

    @torch.no_grad()
    def _infer(self, samples: Tensor) -> Output:
        if self.training:
            self.eval()
        return self.algorithm(self._prepare(samples))

    def _infer_singly(self, samples: Tensor) -> Output:
        """To a model of bags, each sample is a bag of one."""
        return self._infer(samples if self._bag_size is None else self.eval()._encode(samples)[:, None])

    @torch.no_grad()
    def _attention(self, bag: Tensor) -> Tensor:
        assert isinstance(self._aggregator, BagPooling) and isinstance(self.algorithm, StepAlgorithm)
        return self._aggregator.attention(self.algorithm.network.extractor, self._prepare(bag[None]))[0]

    def _chunks(self, samples: np.ndarray) -> list[np.ndarray]:
        samples = np.asarray(samples)
        is_pixels = samples.dtype == np.uint8 and samples.ndim == 4 and samples.shape[3] == 3 and self.pixels
        is_features = samples.dtype.kind == "f" and samples.shape[1:] == (self._card.feature_width,)
        if not (is_pixels or is_features) or not len(samples):
            wanted = (
                "uint8 patches (N, H, W, 3)" if self.pixels else f"features (N, {self._card.feature_width})"
            )
            raise InputError(f"This model takes {wanted}, not {samples.dtype} {samples.shape}.")
        return np.split(samples, range(self._chunk_size, len(samples), self._chunk_size))

    def _as_tensor(self, chunk: np.ndarray) -> Tensor:
        if chunk.dtype == np.uint8 and (side := self.patch_size) and chunk.shape[1:3] != (side, side):
            resized = (
                Image.fromarray(each).resize((side, side), Image.Resampling.BILINEAR) for each in chunk
            )
            chunk = np.stack([np.asarray(image) for image in resized])
        tensor = torch.tensor(chunk, dtype=torch.uint8 if chunk.dtype == np.uint8 else torch.float32)
        return self._runtime.upload(tensor)

    def _frozen_encoder(self) -> FrozenEncoder:
        if self._encoder is None:
            assert self._backbone and self._card.geometry
            size, bfloat16 = self._card.geometry.input_size, self._runtime.precision == "bf16"
            encoder = FrozenEncoder(self._backbone, size, self._backbone_weights, bfloat16=bfloat16)
            self._encoder = (encoder.to(self._runtime.device),)
        return self._encoder[0]

    def _task(self) -> Task:
        card, train = self._card, self._train
        side = card.geometry.input_size if card.geometry else 0
        shape = (card.feature_width,) if card.feature_width else (3, side, side)
        assert train.lr is not None
        return Task(
            len(card.classes), len(card.sites), shape, train.steps, train.lr, train.weight_decay, card.seed
        )

    def _make_network(self) -> Network:
        card, train = self._card, self._train
        if card.feature_width and isinstance(self._aggregator, BagPooling):
            return Network(
                self._aggregator.build(card.feature_width, train.width), train.width, len(card.classes)
            )
        if card.feature_width:
            return Network(
                feature_mlp(card.feature_width, train.width, train.dropout), train.width, len(card.classes)
            )
        assert self._backbone and card.geometry
        extractor = build_backbone(self._backbone, card.geometry.input_size, self._backbone_weights)
        width = measure_width(extractor, card.geometry.input_size)
        return Network(extractor, width, len(card.classes), bfloat16=self._runtime.precision == "bf16")


def _save_tensors(module: nn.Module, path: Path) -> None:
    with atomic_path(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain_tensors(module.state_dict())))


def load_state(module: nn.Module, state: dict[str, Tensor]) -> None:
    """`load_state_dict`, for modules whose buffers changed shape as they were fitted."""
    for key, buffer in module.named_buffers():
        if key in state and (buffer.shape, buffer.dtype) != (state[key].shape, state[key].dtype):
            owner, _, name = key.rpartition(".")
            setattr(module.get_submodule(owner), name, torch.empty_like(state[key], device=buffer.device))
    untouched = {key: value for key, value in module.state_dict().items() if not isinstance(value, Tensor)}
    module.load_state_dict({**untouched, **state})


def load_model(path: str | Path, *, device: str = "auto") -> Model:
    """Load the model in a folder that holds ``model.json``. It needs no network."""
    path = Path(path)
    folder = path.parent if path.is_file() else path
    if not (folder / CARD_FILE).is_file():
        raise InputError(
            f"{path} holds no {CARD_FILE}. Give a model's folder: final/<arm> of a study run with --final, "
            "or a run's `folder` in results.json."
        )
    stored = read_versioned_json(folder / CARD_FILE, MODEL_FORMAT)
    device = choose_device(device)
    try:
        fields = {name: stored[name] for name in ModelCard.__dataclass_fields__}
        card = ModelCard(**{**fields, "geometry": fields["geometry"] and Geometry(**fields["geometry"])})
        runtime = Runtime(device, card.precision if has_bfloat16(device) else "fp32")
        with runtime.applied():
            model = Model(card, runtime, stored["backbone_file"] and folder / stored["backbone_file"])
        load_state(model, safetensors.torch.load_file(folder / WEIGHTS_FILE))
        if card.is_frozen:
            model._frozen_encoder()
    except (OSError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"The model in {folder} is incomplete or damaged ({error}). Copy it again."
        ) from error
    return model.eval()
