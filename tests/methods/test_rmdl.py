import numpy as np
import pytest
import torch
from torch import nn

from dgpath import InputError, load_model
from dgpath.training.algorithm import Task, attach
from dgpath.training.in_memory import prepare
from dgpath.training.loop import fit
from dgpath_plugins.algorithms.rmdl import RMDL, vote
from dgpath_plugins.backbones.cnn3 import ThreeLayerCNN


def cohort(kind, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(120) % 3
    if kind == "features":
        samples = (rng.normal(size=(120, 6)) + 4 * np.eye(6)[labels]).astype(np.float32)
    else:
        samples = (rng.integers(150, size=(120, 8, 8, 3)) + 100 * np.eye(3)[labels, None, None]).astype(
            np.uint8
        )
    return samples, labels, np.arange(120) // 60


def trained(kind, steps=40, lr=1e-2, **options):
    backbone = ThreeLayerCNN() if kind == "pixels" else None
    algorithm = RMDL(**{**RMDL.check_settings, **options})
    model, data = prepare(
        algorithm, *cohort(kind), backbone=backbone, steps=steps, lr=lr, batch_size=12, seed=3
    )
    shares = []
    data._report = shares.append
    fit(model, data, keep_best=True)
    assert shares == [step / steps for step in range(1, steps + 1)]
    return model


def drawn(seed, shape=(3, 32, 32), **options):
    algorithm = RMDL(**options)
    algorithm.task = Task(3, 2, shape, 1, 1e-3, 0, seed)
    with torch.device("meta"):
        algorithm.build()
    return algorithm


def layers(member, kind):
    return [layer for layer in member.extractor.modules() if isinstance(layer, kind)]


@pytest.mark.parametrize("kind", ["pixels", "features"])
def test_every_member_learns_and_the_ensemble_survives_saving(kind, tmp_path):
    model, (samples, labels, _) = trained(kind), cohort(kind, seed=1)
    inputs = model.preprocess(torch.from_numpy(samples))
    for member in model.algorithm.members:
        assert (member(inputs).logits.argmax(1).numpy() == labels).mean() > 0.85
    assert (model.predict(samples).argmax(1) == labels).mean() > 0.9
    model.save(tmp_path)
    np.testing.assert_array_equal(load_model(tmp_path, device="cpu").predict(samples), model.predict(samples))


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop", "adagrad"])
def test_each_optimiser_learns_at_the_default_rate(optimizer):
    model = trained("features", 100, RMDL.defaults["train.lr"], cnns=0, rnns=0, optimizers=[optimizer])
    samples, labels, _ = cohort("features", seed=1)
    assert (model.predict(samples).argmax(1) == labels).mean() > 0.85


def test_one_seed_trains_the_same_weights():
    torch.testing.assert_close(*(trained("pixels", steps=3).state_dict() for _ in range(2)), rtol=0, atol=0)


def test_default_draws_keep_to_their_ranges_and_cover_them():
    ensembles = [drawn(seed, (3, 64, 64)) for seed in range(12)]
    mlps = [layers(member, nn.Linear) for each in ensembles for member in each.members[:3]]
    cnns = [layers(member, nn.Conv2d) for each in ensembles for member in each.members[3:6]]
    rnns = [layers(member, nn.RNNBase) for each in ensembles for member in each.members[6:]]
    assert {len(mlp) for mlp in mlps} == set(range(1, 8))
    assert {len(cnn) for cnn in cnns} == {3, 4, 5, 6}  # 64 px can be halved six times.
    assert all(128 <= layer.out_features <= 1023 for mlp in mlps for layer in mlp)
    assert all(128 <= layer.out_channels <= 511 for cnn in cnns for layer in cnn)
    assert all(32 <= layer.hidden_size <= 127 for rnn in rnns for layer in rnn)
    assert {tuple(map(type, rnn)) for rnn in rnns} == {(nn.LSTM, nn.LSTM), (nn.GRU, nn.GRU)}
    assert {name for each in ensembles for name in each._drawn_optimizers} == {"adam", "rmsprop", "adagrad"}
    assert len({str(each) for each in ensembles}) == 12
    assert str(drawn(0, (3, 64, 64))) == str(ensembles[0])


def test_on_features_all_nine_members_are_mlps():
    members = drawn(0, (16,)).members
    assert len(members) == 9 and not any(layers(member, nn.Conv2d | nn.RNNBase) for member in members)


def test_an_odd_input_size_fits_the_deepest_cnn():
    algorithm = RMDL(**{**RMDL.check_settings, "cnn_blocks": "9,9"})
    attach(algorithm, Task(3, 2, (3, 23, 23), 1, 1e-3, 0, 0), None)
    assert algorithm(torch.randn(2, 3, 23, 23)).logits.shape == (2, 3)


def test_the_majority_beats_one_sure_member_and_probability_breaks_ties():
    outvoted = torch.tensor([[[0.55, 0.45]], [[0.55, 0.45]], [[0.01, 0.99]]])
    torch.testing.assert_close(vote(outvoted.log()).exp(), torch.tensor([[2.185, 1.315]]) / 3.5)
    assert vote(outvoted[1:].log()).argmax() == 1
    assert vote(torch.tensor([[[500.0, -500.0]]])).isfinite().all()


def test_a_diverging_loss_names_its_step():
    with pytest.raises(FloatingPointError, match="by step 20"):
        trained("features", lr=1e30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mlps": 0, "cnns": 0, "rnns": 0}, "needs a member"),
        ({"mlp_units": "64,32"}, "mlp_units takes LOW,HIGH"),
        ({"cnn_blocks": [0, 2]}, "cnn_blocks takes LOW,HIGH"),
        ({"optimizers": "none"}, "optimizers"),
        ({"optimizers": "sgd"}, "optimizers"),
    ],
)
def test_impossible_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        RMDL(**options)
