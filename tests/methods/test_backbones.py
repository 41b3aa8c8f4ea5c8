import functools
import hashlib
import json
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
from timm.layers import SwiGLUPacked
from torch import nn

from dgpath import InputError, load_model
from dgpath.plugin.base import from_spec
from dgpath.plugin.settings import Settings, parse_assignments
from dgpath.training.backbone import measure_width
from dgpath.training.encoder import build_backbone
from dgpath.training.in_memory import prepare
from dgpath.training.loop import fit
from dgpath.training.weights import cache_weights, read_weights
from dgpath_plugins.backbones import alexnet, timm_config
from dgpath_plugins.backbones.cnn3 import ThreeLayerCNN
from dgpath_plugins.backbones.resnet import ResNet18, ResNet50
from dgpath_plugins.backbones.timm import Timm

BOTH_WAYS_OUT = r"--weights FILE.*--weights none"
TINY_VIT = {"img_size": 32, "embed_dim": 16, "depth": 1, "num_heads": 2}
LAYERS = {"mlp_layer": "timm.layers.SwiGLUPacked", "act_layer": "torch.nn.SiLU"}


def images(side):
    return torch.randn(2, 3, side, side, generator=torch.Generator().manual_seed(0))


def loaded(backbone, weights, cache, side=32):
    """The module as a study builds it, through the cache of weights."""
    return build_backbone(backbone, side, cache_weights(backbone, str(weights), cache)).eval()


def trained(backbone, algorithm, steps=2):
    labels = np.arange(40) % 2
    noise = np.random.default_rng(0).integers(150, size=(40, 32, 32, 3))
    patches = (noise + 100 * np.eye(3)[labels, None, None]).astype(np.uint8)
    model, data = prepare(
        from_spec("algorithm", algorithm),
        patches,
        labels,
        np.arange(40) // 20,
        backbone=backbone,
        steps=steps,
        batch_size=8,
        evaluations=1,
    )
    fit(model, data, keep_best=False)
    return model, patches, labels


# Weights files


@pytest.mark.parametrize(
    ("create", "save", "name"),
    [
        (torchvision.models.resnet18, torch.save, "torchvision.pth"),
        (
            functools.partial(timm.create_model, "resnet18", zero_init_last=False),
            safetensors.torch.save_file,
            "timm.SafeTensors",
        ),
    ],
)
def test_resnet_takes_either_librarys_file(create, save, name, tmp_path):
    reference = create(num_classes=5).eval()
    save(reference.state_dict(), tmp_path / name)
    reference.fc = nn.Identity()
    features = loaded(ResNet18(), tmp_path / name, tmp_path)(images(32))
    torch.testing.assert_close(features, reference(images(32)), atol=1e-4, rtol=1e-4)


def test_resnet50_has_torchvisions_layout():
    with torch.device("meta"):
        module, reference = ResNet50().build(32), torchvision.models.resnet50()
    shapes = [{key: value.shape for key, value in each.state_dict().items()} for each in (module, reference)]
    assert shapes[0] == {key: shape for key, shape in shapes[1].items() if not key.startswith("fc.")}


def test_alexnet_gives_torchvisions_features_on_a_full_and_a_small_grid():
    reference = torchvision.models.alexnet().eval()
    state = reference.state_dict()
    del reference.classifier[6]
    for grid, side in [(6, 227), (2, 96)]:
        backbone = alexnet.AlexNet(grid=grid)
        module = backbone.build(side).eval()
        backbone.load_state(module, state)
        torch.testing.assert_close(module(images(side)), reference(images(side)))
    assert measure_width(module, backbone.min_size) == 4096


@pytest.mark.parametrize("wrapper", ["state_dict", "model"])
def test_a_training_scripts_checkpoint_is_unwrapped_to_the_same_cached_file(wrapper, tmp_path):
    state = ThreeLayerCNN().build(32).state_dict()
    torch.save(state, tmp_path / "plain.pt")
    torch.save({wrapper: {f"module.{k}": v for k, v in state.items()}, "epoch": 3}, tmp_path / "wrapped.pt")
    cached = {
        cache_weights(ThreeLayerCNN(), str(tmp_path / f"{n}.pt"), tmp_path) for n in ("plain", "wrapped")
    }
    assert len(cached) == 1
    torch.testing.assert_close(safetensors.torch.load_file(cached.pop()), dict(state))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"0.bias": None}, "0.bias is missing"),
        ({"extra": torch.ones(1)}, "extra is not in the model"),
        ({"0.bias": torch.ones(5)}, r"0.bias is \(5,\), not \(32,\)"),
    ],
)
def test_a_file_of_another_model_is_refused(change, problem, tmp_path):
    torch.save(ThreeLayerCNN().build(32).state_dict() | change, tmp_path / "other.pt")
    with pytest.raises(InputError, match=f"{problem}.*{BOTH_WAYS_OUT}"):
        loaded(ThreeLayerCNN(), tmp_path / "other.pt", tmp_path)


@pytest.mark.parametrize("name", ["page.pth", "page.safetensors", "tensor.pt", "whole-model.pt"])
def test_a_file_that_is_not_plain_weights_is_refused(name, tmp_path):
    if name.startswith("page"):
        (tmp_path / name).write_text("<html>Sign in to download</html>")
    else:
        torch.save(torch.ones(2) if name == "tensor.pt" else nn.Linear(2, 2), tmp_path / name)
    with pytest.raises(InputError, match="not a file of plain weights"):
        read_weights(tmp_path / name)


class Tripwire:
    unpickled = False

    def __getstate__(self):
        return True

    def __setstate__(self, state):
        Tripwire.unpickled = True


def test_a_pickled_object_beside_the_weights_is_never_loaded(tmp_path):
    torch.save({"state_dict": {"weight": torch.ones(1)}, "settings": Tripwire()}, tmp_path / "run.pt")
    with pytest.raises(InputError, match="never unpickles"):
        read_weights(tmp_path / "run.pt")
    assert not Tripwire.unpickled


def test_no_weights_is_a_choice_and_never_a_fallback(tmp_path):
    assert cache_weights(ThreeLayerCNN(), "none", tmp_path) is None
    for weights in ("pretrained", str(tmp_path / "absent.pt")):
        with pytest.raises(InputError, match=BOTH_WAYS_OUT):
            cache_weights(ThreeLayerCNN(), weights, tmp_path)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_file_in_the_cache_is_made_again(damage, tmp_path):
    torch.save(ThreeLayerCNN().build(32).state_dict(), file := tmp_path / "plain.pt")
    cached = cache_weights(ThreeLayerCNN(), str(file), tmp_path)
    cached.write_bytes(damage(whole := cached.read_bytes()))
    assert cache_weights(ThreeLayerCNN(), str(file), tmp_path).read_bytes() == whole


# AlexNet's download


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A small file on a loopback server, named by its hash as torchvision's is, in place of AlexNet's."""
    (folder := tmp_path / "server").mkdir()
    torch.save({"features.0.bias": torch.arange(64.0)}, path := folder / "weights")
    path = path.rename(folder / f"alexnet-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth")
    with HTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(alexnet, "WEIGHTS_URL", f"http://127.0.0.1:{server.server_port}/{path.name}")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield path
        server.shutdown()


def test_alexnet_is_downloaded_once(published, tmp_path):
    cached = cache_weights(alexnet.AlexNet(), "pretrained", tmp_path)
    torch.testing.assert_close(safetensors.torch.load_file(cached), {"features.0.bias": torch.arange(64.0)})
    published.unlink()
    assert cache_weights(alexnet.AlexNet(), "pretrained", tmp_path) == cached


@pytest.mark.parametrize("cause", ["404", "hash"])
def test_a_failed_download_names_both_ways_out_and_can_be_retried(cause, published, tmp_path):
    content = published.read_bytes()
    published.unlink()
    if cause == "hash":
        published.write_bytes(content[:-10])
    with pytest.raises(InputError, match=f"alexnet.*{cause}.*{BOTH_WAYS_OUT}"):
        cache_weights(alexnet.AlexNet(), "pretrained", tmp_path)
    published.write_bytes(content)
    assert cache_weights(alexnet.AlexNet(), "pretrained", tmp_path).is_file()


# cnn3


def test_cnn3_is_the_published_network_at_1000_px():
    module = ThreeLayerCNN().build(1000)
    assert sum(p.numel() for p in [*module.parameters(), *nn.Linear(128, 3).parameters()]) == 553_443
    *convolutions, dense = [layer for layer in module if isinstance(layer, nn.Conv2d | nn.Linear)]
    with torch.no_grad():
        maps = image = images(1000)[:1]
        for convolution, side in zip(convolutions, [200, 40, 8], strict=True):
            maps = F.max_pool2d(convolution(maps).relu(), 5)
            assert maps.shape[-1] == side
        torch.testing.assert_close(module(image), dense(maps.flatten(1)).relu())


@pytest.mark.parametrize("side", [16, 25, 96, 126, 227])
def test_cnn3_takes_smaller_patches(side):
    assert measure_width(ThreeLayerCNN().build(side), side) == 128


def test_cnn3_learns():
    model, patches, labels = trained(ThreeLayerCNN(), {"name": "erm"}, steps=20)
    assert (model.predict(patches).argmax(1) == labels).all()


# timm


@pytest.fixture
def foundation(tmp_path):
    """A folder in the layout of Virchow2, whose model returns tokens, with a tiny random network."""
    arguments = {**TINY_VIT, "reg_tokens": 2, "global_pool": "", "num_classes": 0, "dynamic_img_size": True}
    reference = timm.create_model(
        "vit_tiny_patch16_224", **arguments, mlp_layer=SwiGLUPacked, act_layer=nn.SiLU
    )
    config = {"input_size": [3, 32, 32], "mean": [0.7, 0.6, 0.7], "std": [0.2, 0.3, 0.1], "crop_pct": 0.5}
    (folder := tmp_path / "my model").mkdir()
    (folder / "config.json").write_text(
        json.dumps(
            {"architecture": "vit_tiny_patch16_224", "model_args": arguments, "pretrained_cfg": config}
        )
    )
    safetensors.torch.save_file(reference.state_dict(), folder / "model.safetensors")
    return folder, reference.eval()


@pytest.mark.parametrize("prefix", ["", "local-dir:"])
def test_a_folder_gives_its_own_weights_normalisation_size_and_pooled_tokens(prefix, foundation, tmp_path):
    folder, reference = foundation
    backbone = Timm(model=f"{prefix}{folder}", arguments=LAYERS)
    assert (backbone.mean, backbone.std, backbone.fixed_size) == ((0.7, 0.6, 0.7), (0.2, 0.3, 0.1), 32)
    tokens = reference(images(32))
    assert tokens.shape == (2, 1 + 2 + 4, 16)
    expected = torch.cat([tokens[:, 0], tokens[:, 3:].mean(1)], dim=1)
    torch.testing.assert_close(loaded(backbone, "pretrained", tmp_path)(images(32)), expected)


def test_a_saved_model_needs_neither_folder_nor_network(foundation, tmp_path):
    backbone = Timm(model=str(foundation[0]), arguments=LAYERS)
    shutil.rmtree(foundation[0])
    model, patches, _ = trained(backbone, {"name": "erm"})
    model.save(tmp_path / "saved")
    np.testing.assert_array_equal(
        load_model(tmp_path / "saved", device="cpu").predict(patches), model.predict(patches)
    )


@pytest.mark.parametrize(
    "arguments", [{}, {**LAYERS, "init_values": 1e-5}, {**LAYERS, "depth": 2, "num_classes": 3}]
)
def test_arguments_that_do_not_fit_the_weights_leave_no_layer_random(arguments, foundation, tmp_path):
    with pytest.raises(InputError, match=r"do not fit.*blocks\.\d.*timm\.arguments"):
        loaded(Timm(model=str(foundation[0]), arguments=arguments), "pretrained", tmp_path)


def test_a_family_that_timm_loads_leniently_leaves_no_layer_random(tmp_path):
    config = {"architecture": "dla46x_c", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    state = timm.create_model("dla46x_c").state_dict()
    del state["level0.0.weight"], state["fc.bias"]
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"lack level0\.0\.weight\)"):
        Timm(model=str(tmp_path)).pretrained_state()


def test_swiglu_without_its_activation_is_refused(foundation):
    with pytest.raises(InputError, match=r"act_layer=torch\.nn\.SiLU"):
        Timm(model=str(foundation[0]), arguments={"mlp_layer": LAYERS["mlp_layer"]})


def test_a_folder_that_states_no_normalisation_is_not_given_imagenets(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnet18"}))
    with pytest.raises(InputError, match=r"timm\.rgb_mean=R,G,B"):
        Timm(model=str(tmp_path))
    with pytest.raises(InputError, match="together"):
        Timm(model=str(tmp_path), rgb_mean="0.7,0.6,0.7")
    assert Timm(model=str(tmp_path), rgb_mean="0.7,0.6,0.7", rgb_std="0.1,0.2,0.3").std == (0.1, 0.2, 0.3)


def test_a_folder_without_weights_names_both_ways_out(foundation, tmp_path):
    (foundation[0] / "model.safetensors").unlink()
    with pytest.raises(InputError, match=BOTH_WAYS_OUT):
        loaded(Timm(model=str(foundation[0]), arguments=LAYERS), "pretrained", tmp_path)


def test_a_folder_whose_weights_hold_a_pickled_object_is_refused(foundation, tmp_path):
    (foundation[0] / "model.safetensors").unlink()
    torch.save({"settings": Tripwire()}, foundation[0] / "pytorch_model.bin")
    with pytest.raises(InputError, match=f"weights_only.*{BOTH_WAYS_OUT}"):
        loaded(Timm(model=str(foundation[0]), arguments=LAYERS), "pretrained", tmp_path)
    assert not Tripwire.unpickled


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "must hold timm's config.json"),
        ({"model_type": "dinov2"}, "not a timm model"),
        ({"architecture": "vit_of_tomorrow"}, "Upgrade timm"),
    ],
)
def test_a_folder_of_something_else_is_explained(config, message, tmp_path):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        Timm(model=str(tmp_path))


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "levit_128s"])
def test_a_timm_file_loads_without_its_classifier(name, tmp_path):
    backbone, reference = Timm(model=name), timm.create_model(name, num_classes=7).eval()
    torch.save(reference.state_dict(), tmp_path / "tuned.pt")
    side = backbone.fixed_size or 64
    expected = reference.forward_head(reference.forward_features(images(side)), pre_logits=True)
    features = loaded(backbone, tmp_path / "tuned.pt", tmp_path, side)(images(side))
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "size", "mean"),
    [
        ({"model": "resnet18"}, None, 0.485),
        ({"model": "vit_small_patch16_224"}, 224, 0.5),
        ({"model": "vit_small_patch16_224.dino"}, 224, 0.485),
        ({"model": "vit_small_patch16_224_dino"}, 224, 0.485),
        ({"model": "vit_small_patch14_dinov2"}, 518, 0.485),
        ({"model": "vit_small_patch14_dinov2", "arguments": {"img_size": [224, 224]}}, 224, 0.485),
    ],
)
def test_size_and_normalisation_follow_the_name_and_its_tag(options, size, mean):
    backbone = Timm(**options)
    assert (backbone.fixed_size, backbone.mean[0]) == (size, mean)


def test_arguments_are_read_from_text_one_by_one_or_as_json():
    wanted = {"init_values": 1e-5, "dynamic_img_size": False, "global_pool": "", "act_layer": "torch.nn.SiLU"}
    one_by_one = [f"timm.arguments.{key}={value}" for key, value in wanted.items()]
    for assignments in (one_by_one, [f"timm.arguments={json.dumps(wanted)}"]):
        backbone = Settings(parse_assignments(assignments)).create("backbone", "timm", {"model": "test_vit"})
        assert backbone.arguments == wanted
        assert from_spec("backbone", json.loads(json.dumps(backbone.spec))).spec == backbone.spec


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnet81"}, "Unknown timm model 'resnet81'. Did you mean 'resnet"),
        ({"model": "resnet18.a1_in1"}, "Did you mean 'resnet18.a1_in1k'"),
        ({"model": "MahmoodLab/uni"}, "timm:hf-hub:ORG/REPO"),
        ({"arguments": {"checkpoint_path": "weights.pth"}}, "load no files"),
        ({"arguments": {"pretrained_cfg_overlay": {"file": "weights.pth"}}}, "load no files"),
        ({"arguments": {"act_layer": "math.sqrt"}}, "timm.layers or torch.nn"),
        ({"arguments": {"act_layer": "torch.nn.functional.relu"}}, "timm.layers or torch.nn"),
        ({"arguments": {"act_layer": "timm.layers.get_act_fn"}}, "timm.layers or torch.nn"),
        ({"arguments": {"features_only": "true"}}, "leave out features_only"),
        ({"arguments": {"init_value": 1e-5}}, "do not fit test_vit.*init_value"),
        ({"arguments": {"img_size": "[32, 64]"}}, "square size"),
        ({"resolved": {"model": "resnet18"}}, "Leave it out"),
    ],
)
def test_wrong_names_and_arguments_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        Timm(**{"model": "test_vit", **options}).build(160)


def test_a_hub_that_refuses_is_explained(monkeypatch):
    def refuse(name):
        raise OSError("401 Client Error")

    monkeypatch.setattr(timm_config, "load_model_config_from_hf", refuse)
    with pytest.raises(InputError, match=r"401.*HF_TOKEN.*timm:FOLDER"):
        Timm(model="hf-hub:lab/gated")


def test_the_hub_name_the_timm_name_and_resnet18_give_the_same_weights(tmp_path, monkeypatch):
    try:
        expected = loaded(ResNet18(), "pretrained", tmp_path)(images(32))
        backbones = Timm(model="hf-hub:timm/resnet18.a1_in1k"), Timm(model="resnet18.a1_in1k")
    except InputError as error:
        pytest.skip(f"needs timm/resnet18.a1_in1k from the Hugging Face Hub: {error}")
    monkeypatch.delattr(timm_config, "load_model_config_from_hf")
    for backbone in backbones:
        rebuilt = from_spec("backbone", backbone.spec)
        torch.testing.assert_close(loaded(rebuilt, "pretrained", tmp_path)(images(32)), expected)


def test_a_hub_name_takes_constructor_arguments(tmp_path):
    name = "hf-hub:timm/resnet18.a1_in1k"
    try:
        backbone = Timm(model=name, arguments={"act_layer": "torch.nn.ELU"})
    except InputError as error:
        pytest.skip(f"needs timm/resnet18.a1_in1k from the Hugging Face Hub: {error}")
    reference = timm.create_model(name, pretrained=True, num_classes=0, act_layer=nn.ELU).eval()
    features = loaded(backbone, "pretrained", tmp_path)(images(32))
    torch.testing.assert_close(features, reference(images(32)), atol=1e-4, rtol=1e-3)


def test_second_order_masf_runs_on_a_transformer():
    backbone = Timm(model="vit_tiny_patch16_224", arguments=TINY_VIT)
    masf = {"name": "masf", "metric_widths": [8], "inner_lr": 0.5}
    first, second = (trained(backbone, {**masf, "second_order": order})[0] for order in (False, True))
    weights = [model.algorithm.network.extractor.blocks[0].attn.qkv.weight for model in (first, second)]
    assert weights[1].isfinite().all()
    assert not torch.allclose(*weights, atol=1e-5)
