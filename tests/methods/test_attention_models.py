"""CLAM, TransMIL and nnMIL against their papers' equations, and on synthetic bags."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.special import expit, softmax

from dgpath import Bag, load_model
from dgpath.cohort.targets import Classification
from dgpath.plugin.base import from_spec
from dgpath.training.algorithm import Task
from dgpath.training.in_memory import prepare
from dgpath.training.loop import fit
from dgpath_plugins.aggregators.transmil import nystrom_attention

TILES, WIDTH, CLASSES = 24, 8, 3
MODELS = {
    "clam": {"name": "clam", "attention_width": 16, "tiles": 2},
    "clam-mb": {"name": "clam", "attention_width": 16, "tiles": 2, "per_class": True, "subtyping": True},
    "nnmil": {"name": "nnmil", "attention_width": 16, "subset": 6},
    "transmil": {"name": "transmil", "heads": 2, "landmarks": 4},
}


def slides(count, seed):
    """Two tiles of each slide carry its class, and all tiles have noise that swamps them in a mean."""
    rng = np.random.default_rng(seed)
    bags, labels = rng.normal(size=(count, TILES, WIDTH)).astype(np.float32), np.arange(count) % 2
    bags[..., 1] *= 4
    for bag, label in zip(bags, labels, strict=True):
        marked = rng.choice(TILES, 2, replace=False)
        bag[marked, 0], bag[marked, 1] = 6, 3 * (2 * label - 1)
    return bags, labels


@functools.cache
def trained(name, algorithm="erm"):
    options = {"metric_widths": [16]} if algorithm == "masf" else {}
    model, data = prepare(
        from_spec("algorithm", {"name": algorithm, **options}),
        *slides(240, seed=0),
        np.arange(240) // 80,
        aggregator=from_spec("aggregator", MODELS[name]),
        steps=120,
        batch_size=24,
        width=16,
        lr=1e-2,
        evaluations=1,
    )
    fit(model, data, keep_best=True)
    return model


def test_a_mean_hardly_tells_the_classes_apart():
    bags, labels = slides(1000, seed=1)
    assert np.mean((bags[..., 1].mean(1) > 0) == labels) < 0.7


@pytest.mark.parametrize(("name", "algorithm"), [*((name, "erm") for name in MODELS), ("clam", "masf")])
def test_a_few_tiles_that_carry_the_label_are_found(name, algorithm):
    model, (bags, labels) = trained(name, algorithm), slides(60, seed=1)
    assert np.mean([model.predict_slide(bag).argmax() for bag in bags] == labels) > 0.9


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_scores_slides_of_any_size(tmp_path, name):
    trained(name).save(tmp_path)
    loaded, tiles = load_model(tmp_path, device="cpu"), slides(20, seed=2)[0].reshape(-1, WIDTH)
    for slide in (tiles, tiles[:1]):
        np.testing.assert_array_equal(loaded.predict_slide(slide), trained(name).predict_slide(slide))


def built(name, **options):
    torch.manual_seed(0)
    pooling = from_spec("aggregator", MODELS[name] | options)
    pooling.task = Task(CLASSES, 1, (WIDTH,), 1, 1, 0, 0, Classification(list("abc")))
    return pooling.build(WIDTH, 6).eval()


def bag_of(*counts):
    mask = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    return Bag(torch.randn(*mask.shape, WIDTH) * mask[..., None], mask)


def linear(layer, inputs):
    return inputs @ layer.weight.detach().numpy().T + (
        0 if layer.bias is None else layer.bias.detach().numpy()
    )


def gated(hidden):
    content, gate = np.split(hidden, 2, axis=1)
    return np.tanh(content) * expit(gate)


@pytest.mark.parametrize("name", MODELS)
def test_a_slide_is_scored_alike_alone_and_in_a_batch(name):
    module, bag = built(name), bag_of(30, 1, 7, 26)
    together = module(bag)
    for at, count in enumerate(bag.mask.sum(1).tolist()):
        alone = module(Bag(bag.features[at : at + 1, :count], bag.mask[at : at + 1, :count]))
        torch.testing.assert_close(alone.features[0], together.features[at])
        torch.testing.assert_close(alone.attention[0], together.attention[at, :count])
    torch.testing.assert_close(together.attention.sum(1), torch.ones(4))


@pytest.mark.parametrize("name", ["clam", "clam-mb"])
def test_clam_follows_its_equations(name):
    module, bag, labels = built(name), bag_of(9, 3), [2, 0]
    classifier, logits, losses = module.make_classifier(CLASSES), [], []
    for tiles, mask, label in zip(bag.features.numpy(), bag.mask.numpy(), labels, strict=True):
        embeddings = np.maximum(linear(module.embed[0], tiles[mask]), 0)
        scores = linear(module.score, gated(linear(module.content_and_gate, embeddings)))
        weights = np.broadcast_to(softmax(scores, axis=0), (len(scores), CLASSES))
        pooled = weights.T @ embeddings
        logits.append((pooled * classifier.weight.detach().numpy()).sum(1) + classifier.bias.detach().numpy())
        count, tile_logits = min(2, len(scores) // 2), linear(module.tile_classifiers, embeddings)
        for each in range(CLASSES):
            ranked = tile_logits[np.argsort(weights[:, each]), each]
            if each == label:
                losses += [*np.logaddexp(0, 1 - ranked[-count:]), *np.logaddexp(0, 1 + ranked[:count])]
            elif name == "clam-mb":
                losses += [*np.logaddexp(0, 1 + ranked[-count:])]
    np.testing.assert_allclose(classifier(module(bag).features).detach(), logits, atol=1e-5)
    loss = module.auxiliary_loss(bag, torch.tensor(labels))
    assert loss.item() == pytest.approx(np.mean(losses) * 0.3 / 0.7, rel=1e-5)


def test_nnmil_scores_with_the_mean_of_sliding_windows():
    module, bag, pooled = built("nnmil", subset=4), bag_of(5), []
    tiles = bag.features[0].numpy()
    for start in range(WIDTH):
        seen = np.roll(np.arange(WIDTH) < 4, start)
        scores = linear(module.score[1], gated(linear(module.content_and_gate, tiles * seen)))
        pooled.append(softmax(scores).T @ tiles)
    np.testing.assert_allclose(module(bag).features.detach(), np.mean(pooled, axis=0), atol=1e-6)


def test_nnmil_trains_its_attention_on_a_subset_of_the_features():
    module = built("nnmil", subset=3).train()
    module(bag_of(5)).features.sum().backward()
    assert module.content_and_gate.weight.grad.any(0).sum() == 3


def test_nystrom_attention_is_exact_where_tokens_come_in_as_many_kinds_as_landmarks():
    torch.manual_seed(0)
    queries = (3 * torch.eye(4) + 0.3 * torch.randn(2, 3, 4, 4)).repeat_interleave(5, 2)
    keys = (3 * torch.eye(4) + 0.3 * torch.randn(2, 3, 4, 4)).repeat_interleave(5, 2)
    values = torch.randn(2, 3, 20, 4)
    exact = F.scaled_dot_product_attention(queries, keys, values)
    torch.testing.assert_close(nystrom_attention(queries, keys, values, 4), exact, atol=1e-4, rtol=0)


def test_transmil_is_two_whole_layers_around_three_convolutions():
    module, bag = built("transmil", landmarks=64), bag_of(7)
    tokens = torch.cat([module.token, module.embed(bag.features[:, [0, 1, 2, 3, 4, 5, 6, 0, 1]])], 1)
    tokens = tokens + module.first(tokens[0], [10])
    image = tokens[:, 1:].mT.reshape(1, 6, 3, 3)
    image = image + sum(
        F.conv2d(image, each.weight, each.bias, padding="same", groups=6) for each in module.positions
    )
    tokens = torch.cat([tokens[:, :1], image.flatten(2).mT], 1)
    tokens = tokens + module.second(tokens[0], [10])
    torch.testing.assert_close(module(bag).features, module.norm(tokens)[:, 0])


def test_transmil_takes_tiles_by_their_place_and_not_by_the_files_order():
    module, bag, order = built("transmil"), bag_of(12), torch.randperm(12)
    places = torch.cartesian_prod(torch.arange(3.0), torch.arange(4.0)).flip(1)[None]
    shuffled = module(Bag(bag.features[:, order], bag.mask, places[:, order]))
    torch.testing.assert_close(shuffled.features, module(bag).features)
    torch.testing.assert_close(shuffled.attention, module(bag).attention[:, order])
