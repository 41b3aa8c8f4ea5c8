"""The methods that define a loss, against their papers' formulas written the slow way."""

import math
import random
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dgpath import Batch, Output
from dgpath.training.in_memory import prepare
from dgpath.training.loop import fit
from method_steps import CLASSES, PER_SITE, SITES, STEPS, attached, create, make_batch, slope


def sites_of(algorithm, batch):
    return batch.by_site(algorithm.network(batch.inputs))


def risks_of(algorithm, batch):
    return torch.stack([F.cross_entropy(site.logits, site.labels) for site in sites_of(algorithm, batch)])


def assert_same_objective(algorithm, actual, expected):
    assert_close(actual, expected)
    assert_close(slope(actual, algorithm.network), slope(expected, algorithm.network))


def scale_slope(logits, labels):
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(F.cross_entropy(scale * logits, labels), scale, create_graph=True)[0]


def aligned(algorithm, batch):
    return sum(algorithm.alignment(a, b) for a, b in combinations(sites_of(algorithm, batch), 2)) / 3


def risk_variance(algorithm, batch):
    risks = risks_of(algorithm, batch)
    return sum((risk - risks.mean()) ** 2 for risk in risks) / SITES


def squared_logits(algorithm, batch):
    return algorithm.network(batch.inputs).logits.norm() ** 2 / (len(batch) * CLASSES)


def irm_halves(algorithm, batch):
    """The paper's product of two half batches' slopes, over every split that keeps classes balanced."""
    products = []
    for (_, logits, labels), swaps in product(sites_of(algorithm, batch), product([0, 1], repeat=CLASSES)):
        first, second = ([c + CLASSES * (s ^ half) for c, s in enumerate(swaps)] for half in (0, 1))
        products.append(
            scale_slope(logits[first], labels[first]) * scale_slope(logits[second], labels[second])
        )
    return torch.stack(products).mean()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("name", "penalty"),
    [
        ("coral", aligned),
        ("mmd", aligned),
        ("vrex", risk_variance),
        ("sd", squared_logits),
        ("irm", irm_halves),
    ],
)
def test_loss_is_the_risk_plus_the_papers_penalty(name, penalty, seed):
    algorithm, batch = attached(name, weight=7), make_batch(seed)
    expected = risks_of(algorithm, batch).mean() + 7 * penalty(algorithm, batch)
    assert_same_objective(algorithm, algorithm.loss(batch), expected)


@pytest.mark.parametrize("name", ["coral", "mmd"])
def test_an_aligning_algorithm_uses_the_loss_of_its_name(name):
    assert attached(name).alignment.name == name


def test_irm_with_one_sample_a_class_squares_the_slope():
    algorithm, batch = attached("irm"), make_batch(per_site=CLASSES)
    expected = sum(scale_slope(site.logits, site.labels) ** 2 for site in sites_of(algorithm, batch)) / SITES
    assert_close(algorithm.penalty(batch, algorithm.network(batch.inputs)), expected)


def test_irm_estimates_the_squared_slope_without_bias():
    pool = torch.tensor([[2.0, 0.0], [-1.0, 0.5]], dtype=torch.float64)
    labels, algorithm = torch.tensor([0, 1, 0, 1]), attached("irm")
    batch = Batch(labels, labels, torch.zeros_like(labels), (4,))
    draws = [pool[list(rows)] for rows in product([0, 1], repeat=4)]
    mean = torch.stack([algorithm.penalty(batch, Output(logits, logits)) for logits in draws]).mean()
    assert_close(mean, scale_slope(pool[[0, 0, 1, 1]], labels) ** 2)


def test_domainbeds_fishr_equals_per_sample_autograd_with_its_moving_average():
    algorithm, average = attached("fishr", weight=7, ema=0.8), 0
    classifier = algorithm.network.classifier
    for batch in map(make_batch, range(3)):
        losses = F.cross_entropy(algorithm.network(batch.inputs).logits, batch.labels, reduction="none")
        gradients = torch.stack([slope(loss, classifier, create_graph=True) for loss in losses])
        average = 0.8 * average + 0.2 * gradients.view(SITES, PER_SITE, -1).var(1, correction=0)
        penalty = sum(F.mse_loss(site / 0.2, average.mean(0) / 0.2) for site in average) / SITES
        assert_same_objective(algorithm, algorithm.loss(batch), losses.mean() + 7 * penalty)
        average = average.detach()


@pytest.mark.parametrize(("size", "ema"), [(1, 0.5), (30, 0.5), (1, 0.99)])
def test_fishr_pulls_alike_whatever_the_size_of_the_features_and_its_decay(size, ema):
    batch = make_batch()
    features, logits = attached("fishr").network(batch.inputs)
    unit = features / features.square().mean().sqrt()
    plain = attached("fishr", ema=0)
    (expected,) = torch.autograd.grad(plain.penalty(batch, Output(unit, logits)), logits)
    algorithm = attached("fishr", ema=ema, scale_free=True)
    algorithm.variances.copy_(plain.variances)  # As if the average had settled.
    (found,) = torch.autograd.grad(algorithm.penalty(batch, Output(size * features, logits)), logits)
    assert expected.any()
    assert_close(found, expected)


@pytest.mark.parametrize(("name", "options"), [("fishr", {}), ("vrex", {}), ("irm", {"weight": 1000})])
def test_a_late_penalty_does_not_wreck_a_linear_head(name, options):
    """Few noisy, correlated features and a high rate, as on pooled slides."""
    rng, rows = np.random.default_rng(0), np.arange(300)
    labels, sites = rows % 3, rows // 100
    factors = rng.normal(size=(300, 12)) + 2 * np.eye(12)[labels] + rng.normal(size=(3, 12))[sites]
    features = (factors @ rng.normal(size=(12, 192)) + rng.normal(size=(300, 192))).astype(np.float32)
    train = {"head": "linear", "penalty": 0.1, "width": 64, "lr": 0.06, "steps": 60, "evaluations": 1}
    model, data = prepare(create("algorithm", name, **options), features, labels, sites, **train)
    assert fit(model, data, keep_best=False).validation.loss < math.log(3)


@pytest.mark.parametrize(("name", "early_weight"), [("irm", 1), ("vrex", 1), ("fishr", 0)])
def test_warm_up_ends_at_its_share_of_the_steps_and_restarts_adam(name, early_weight):
    batch, start = make_batch(), STEPS // 4
    for step, weight in [(start - 1, early_weight), (start, 50)]:
        warming = attached(name, step=step, weight=50, warm_up=0.25)
        assert_close(warming.loss(batch), attached(name, weight=weight, warm_up=0).loss(batch))
    algorithm, ages = attached(name, weight=50, warm_up=0.25), []
    for algorithm.step in range(start - 2, start + 2):
        algorithm.update(batch)
        ages.append(algorithm.optimizer.state[algorithm.network.classifier.bias]["step"].item())
    assert ages == [1, 2, 1, 2]


def test_groupdro_weighs_sites_by_exponentiated_gradient():
    algorithm, weights = attached("groupdro", eta=2), torch.ones(SITES, dtype=torch.float64)
    for batch in map(make_batch, range(3)):
        risks = risks_of(algorithm, batch)
        weights = weights * torch.exp(2 * risks.detach())
        assert_same_objective(algorithm, algorithm.loss(batch), (weights * risks).sum() / weights.sum())


@pytest.mark.parametrize("step", [0, 10, 99])
def test_dann_descends_the_site_loss_in_the_discriminator_and_climbs_it_in_the_network(step):
    algorithm, batch = attached("dann", step=step, weight=3, width=8), make_batch()
    network, discriminator = algorithm.network, algorithm.discriminator

    def site_loss():
        return F.cross_entropy(discriminator(network(batch.inputs).features), batch.sites)

    expected = risks_of(algorithm, batch).mean() - 3 * math.tanh(5 * step / STEPS) * site_loss()
    assert_close(slope(algorithm.loss(batch), network), slope(expected, network))
    assert_close(slope(algorithm.loss(batch), discriminator), slope(site_loss(), discriminator))
    before = discriminator[-1].weight.clone()
    algorithm.update(batch)
    assert not before.equal(discriminator[-1].weight)


def test_mixup_blends_inputs_and_labels_alike_across_sites_and_classes():
    size, seen = SITES * PER_SITE, []
    algorithm = attached("mixup", alpha=5, extractor=lambda: torch.nn.Linear(size, 4))
    algorithm.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    # With one-hot inputs, each blend spells out what it was made of.
    batch = replace(make_batch(), inputs=torch.eye(size, dtype=torch.float64))
    for seed in range(5):
        random.seed(seed)
        loss, blend = algorithm.loss(batch), seen[-1]
        soft_labels = blend @ F.one_hot(batch.labels).double()
        assert_same_objective(algorithm, loss, F.cross_entropy(algorithm.network(blend).logits, soft_labels))
        partners = (blend - blend.diag().diag()).argmax(1)
        assert blend[0, 0].item() == pytest.approx(random.Random(seed).betavariate(5, 5))
        assert sorted(partners.tolist()) == list(range(size))
        assert (batch.sites[partners] != batch.sites).all() and (batch.labels[partners] != batch.labels).any()
