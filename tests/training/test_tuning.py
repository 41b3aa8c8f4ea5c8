import copy

import pytest
import torch
from torch import nn

from dgpath import Backbone, InputError
from dgpath.training import tuning
from dgpath.training.encoder import build_backbone
from dgpath.training.tuning import apply_tune, parse_tune
from dgpath.training.winograd import use_winograd
from dgpath_plugins.backbones.cnn3 import ThreeLayerCNN
from dgpath_plugins.backbones.hf import HuggingFace
from dgpath_plugins.backbones.resnet import ResNet18
from dgpath_plugins.backbones.timm import Timm

VIT = Timm(model="vit_tiny_patch16_224", arguments={"img_size": 32, "embed_dim": 12, "depth": 3})


def trainable(module):
    return [name for name, weight in module.named_parameters() if weight.requires_grad]


@pytest.mark.parametrize(
    ("text", "canonical"), [(" Full", "full"), ("LAST: 02", "last:2"), ("frozen", "frozen")]
)
def test_spellings_are_made_one(text, canonical):
    assert parse_tune(text) == canonical


@pytest.mark.parametrize(
    "text", ["", "last", "last:0", "last:-1", "lora:1.5", "lora:5000", "full:2", "last:" + "9" * 30]
)
def test_anything_else_is_refused(text):
    with pytest.raises(InputError, match="--tune"):
        parse_tune(text)


def test_lora_names_the_missing_extra(monkeypatch):
    monkeypatch.setattr(tuning, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"peft.*extra `hf`"):
        parse_tune("lora:4")


@pytest.mark.parametrize(
    ("backbone", "blocks", "tuned"),
    [
        (VIT, 3, ("blocks.1.", "blocks.2.", "norm.")),
        (ResNet18(), 8, ("layer4.",)),
        (ThreeLayerCNN(), 4, ("6.", "10.")),
    ],
)
def test_last_trains_the_last_blocks_and_what_follows(backbone, blocks, tuned):
    module = backbone.build(32)
    expected = [name for name in trainable(module) if name.startswith(tuned)]
    with pytest.raises(InputError, match=f"more blocks than the {blocks} "):
        apply_tune(backbone, module, f"last:{blocks + 1}")
    assert trainable(apply_tune(backbone, module, "last:2")) == expected


def test_last_finds_a_transformers_models_blocks():
    pytest.importorskip("transformers")
    backbone = HuggingFace(**HuggingFace.check_settings)
    names = trainable(apply_tune(backbone, backbone.build(28), "last:1"))
    assert "model.layernorm.weight" in names
    assert all(".0." in name or "model.layernorm" in name for name in names)
    assert any("norm1" in name for name in names)


def test_lora_starts_as_the_base_and_then_adds_a_product_of_its_rank():
    pytest.importorskip("peft")
    base, images = build_backbone(VIT, 32, None).eval(), torch.randn(2, 3, 32, 32)
    module = apply_tune(VIT, copy.deepcopy(base), "lora:2")
    assert torch.equal(module(images), base(images))
    weights = {name: module.get_parameter(name) for name in trainable(module)}
    assert len(weights) == 3 * 4 * 2
    with torch.no_grad():
        for name in (name for name in weights if "lora_B" in name):
            up, down = weights[name].normal_(), weights[name.replace("lora_B", "lora_A")]
            assert len(down) == 2
            base.get_submodule(name.partition(".lora_B")[0]).weight += up @ down
    torch.testing.assert_close(module(images), base(images), atol=1e-4, rtol=1e-4)


def test_lora_adapts_the_same_layers_on_any_processor():
    pytest.importorskip("peft")
    plain, fast = (ThreeLayerCNN().build(32) for _ in range(2))
    use_winograd(fast)
    first, second = (trainable(apply_tune(ThreeLayerCNN(), each, "lora:1")) for each in (plain, fast))
    assert first == second
    assert len(first) == 4 * 2


def test_lora_with_nothing_to_adapt_is_refused():
    pytest.importorskip("peft")
    with pytest.raises(InputError, match="no plain linear layer"):
        apply_tune(Backbone(), nn.Sequential(nn.Conv2d(3, 3, 3, groups=3)), "lora:1")
