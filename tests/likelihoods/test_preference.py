"""Preferences are a logistic regression on the difference between two inputs."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from torch import nn

import sublace

RANDOM = np.random.default_rng(0)
PAIRS = torch.tensor(RANDOM.normal(size=(200, 2, 3)))
GAPS = (PAIRS[:, 1] - PAIRS[:, 0]).numpy()
WINNERS = torch.tensor(GAPS @ [1.0, -2.0, 0.5] + RANDOM.logistic(size=200) > 0).long()
TRAIN, HELD_OUT = (PAIRS[:120], WINNERS[:120]), (PAIRS[120:], WINNERS[120:])
SINGLES = PAIRS[:7, 0]


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1), nn.Dropout(0.05)).double()
    return sublace.train(model, TRAIN, "preference", learning_rate=0.05, epochs=40)


def test_a_linear_reward_has_the_bounds_of_statsmodels():
    logit = sm.Logit(WINNERS.numpy(), GAPS).fit(disp=0)
    model = nn.Linear(3, 1, bias=False).double()
    model.load_state_dict({"weight": torch.tensor(logit.params)[None]})
    posterior = sublace.laplace(model, (PAIRS, WINNERS), "preference", prior_precision=1e-9)
    assert np.linalg.inv(posterior.precision()) == pytest.approx(logit.cov_params(), rel=1e-6)
    x = SINGLES.numpy()
    spread = np.einsum("ni,ij,nj->n", x, logit.cov_params(), x) ** 0.5
    bound = posterior.predict(SINGLES).interval(0.9)[0][:, 0].numpy()
    assert bound == pytest.approx(stats.norm.ppf(0.05, x @ logit.params, spread))
    scores = sublace.evaluate(posterior, (PAIRS, WINNERS), method="map")
    assert scores["log_likelihood"] == pytest.approx(logit.llf / 200)


def test_pairs_of_images_take_the_fast_path():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(8, 1)).double()
    images = torch.randn(12, 2, 1, 4, 4).double()

    def both(model, pairs):
        return torch.cat([model(pairs[:, 0]), model(pairs[:, 1])], 1)

    data = images, WINNERS[:12]
    found = sublace.laplace(model, data, "preference", prior_precision=1.0)
    expected = sublace.laplace(model, data, "categorical", forward=both, prior_precision=1.0)
    torch.testing.assert_close(found.precision(), expected.precision())
    assert "generic" not in found.summary()


def test_pairs_of_padded_text():
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = BertConfig(vocab_size=11, num_hidden_layers=1, num_labels=1, **sizes)
    model = BertForSequenceClassification(config).double().eval()
    tokens, mask = torch.randint(11, (10, 2, 5)), torch.arange(5) < torch.randint(2, 6, (10, 2, 1))
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": WINNERS[:10]}
    posterior = sublace.laplace(
        model, batch, "preference", subset=["*pooler*"], prior_precision=1.0
    )
    singles = {"input_ids": tokens.flatten(0, 1), "attention_mask": mask.flatten(0, 1).long()}
    rewards = model(**singles).logits
    torch.testing.assert_close(posterior.predict(singles).mean, rewards.detach())
    gaps, weights = rewards.view(10, 2).diff()[:, 0], list(model.bert.pooler.parameters())
    slopes = (torch.autograd.grad(gap, weights, retain_graph=True) for gap in gaps)
    rows = torch.stack([torch.cat([each.flatten() for each in slope]) for slope in slopes])
    curvature = rows.T @ (rows * (gaps.sigmoid() * (-gaps).sigmoid()).detach()[:, None])
    torch.testing.assert_close(
        posterior.precision() - torch.eye(72), curvature, atol=1e-12, rtol=1e-6
    )


METHODS = {
    "subnetwork": lambda m: sublace.subnetwork(m, TRAIN, "preference", size=8, validation=HELD_OUT),
    "kfac": lambda m: sublace.laplace(m, TRAIN, "preference", structure="kfac"),
    "swag": lambda m: sublace.swag(m, TRAIN, "preference"),
    "variational": lambda m: sublace.variational(m, TRAIN, "preference", steps=20),
    "dropout": lambda m: sublace.dropout(m, "preference"),
    "ensemble": lambda m: sublace.ensemble(
        [sublace.laplace(m, TRAIN, "preference"), m], "preference"
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_scores_single_inputs(network, method, tmp_path):
    posterior = sublace.calibrate(METHODS[method](network), HELD_OUT, data=TRAIN)
    prediction = posterior.predict(SINGLES)
    rewards = network(PAIRS[:, 0]).detach()
    found = torch.cat([posterior.predict(PAIRS[:, 0]).mean, rewards], 1)
    assert found.T.corrcoef()[0, 1] > 0.9
    assert (prediction.interval(0.9)[0] < prediction.mean).all() and not prediction.aleatoric.any()
    assert posterior.predict(50 * SINGLES).familiarity.max() < prediction.familiarity.median()
    assert sublace.evaluate(posterior, HELD_OUT)["accuracy"] > 0.7
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", network).predict(SINGLES)
    torch.testing.assert_close(loaded.interval(0.9), prediction.interval(0.9))


def test_the_module_serves_the_rewards(network):
    posterior = sublace.laplace(
        network, TRAIN, "preference", subset="last_layer", validation=HELD_OUT
    )
    served, prediction = posterior.to_module(PAIRS[:, 0])(SINGLES), posterior.predict(SINGLES)
    for name in ("mean", "epistemic", "novelty", "familiarity"):
        torch.testing.assert_close(served[name], getattr(prediction, name))
    with pytest.raises(sublace.SublaceError):
        prediction.interval(0.9, conformal=True)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (nn.Linear(3, 1), (PAIRS[:, 0], WINNERS), r"need \(example, 2, ...\)"),
        (nn.Linear(3, 2), (PAIRS, WINNERS), "need one reward"),
        (nn.Linear(3, 1), (PAIRS, WINNERS + 1), "out of range"),
    ],
)
def test_what_is_no_preference_is_refused(model, data, message):
    with pytest.raises(sublace.SublaceError, match=message):
        sublace.laplace(model, data, "preference")
