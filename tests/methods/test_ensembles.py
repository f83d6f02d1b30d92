"""Ensembles, dropout and the prior, against mixtures that are worked out by hand."""

import copy
import math

import pytest
import torch
import zoo
from oracle import assert_exact
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import sublace

NOISE = 0.3


def members(outputs=2):
    layers = (nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, outputs)) for _ in range(3))
    return [zoo.randomise(model) for model in layers], torch.randn(7, 2, dtype=torch.float64)


@torch.no_grad()
def outputs_of(models, x):
    return torch.stack([model(x) for model in models])


@pytest.mark.parametrize("fitted", [False, True], ids=["networks", "posteriors"])
def test_classes_have_the_mean_probabilities_and_the_entropy_splits(fitted):
    (models, x), y = members(3), torch.arange(7) % 3
    probs = outputs_of(models, x).softmax(-1)
    aleatoric = Categorical(probs).entropy()
    if fitted:
        models = [sublace.laplace(m, (x, y), "categorical", prior_precision=1) for m in models]
        probs = torch.stack([member.predict(x).probs for member in models])
        aleatoric = torch.stack([member.predict(x).aleatoric for member in models])
    prediction, mixture = sublace.ensemble(models, "categorical").predict(x), probs.mean(0)
    assert_exact(prediction.probs, mixture)
    assert_exact(prediction.log_prob(y), Categorical(mixture).log_prob(y))
    assert_exact(prediction.total, Categorical(mixture).entropy())
    assert_exact(prediction.aleatoric, aleatoric.mean(0))
    assert_exact(prediction.epistemic, prediction.total - aleatoric.mean(0))
    assert_exact(functional.one_hot(prediction.sample(5000)).double().mean(0), mixture, 0.05)


@pytest.mark.parametrize("kind", ["networks", "posteriors", "heteroscedastic"])
def test_values_follow_the_mixture_of_gaussians(kind):
    models, x = members(4 if kind == "heteroscedastic" else 2)
    means, y, likelihood = outputs_of(models, x), x.sin(), sublace.Gaussian(NOISE)
    own, noise = torch.zeros_like(means), torch.full_like(means, NOISE**2)
    if kind == "posteriors":  # each with a noise of its own
        models = [sublace.laplace(model, (x, y), "gaussian") for model in models]
        own = torch.stack([member.predict(x).epistemic for member in models])
        noise = torch.stack([member.predict(x).aleatoric for member in models])
    elif kind == "heteroscedastic":
        means, own, noise, likelihood = means[..., :2], own[..., :2], means[..., 2:].exp(), kind
    prediction = sublace.ensemble(models, likelihood).predict(x)
    components = Normal(means, (own + noise).sqrt())
    assert_exact(prediction.mean, means.mean(0))
    assert_exact(prediction.epistemic, own.mean(0) + means.var(0, correction=0))
    assert_exact(prediction.aleatoric, noise.mean(0))
    assert_exact(prediction.log_prob(y), components.log_prob(y).sum(2).exp().mean(0).log())
    for end, level in zip(prediction.interval(0.8), (0.1, 0.9), strict=True):
        assert_exact(components.cdf(end).mean(0), torch.full_like(y, level), 1e-4)
        assert ((prediction.sample(5000) < end).double().mean(0) - level).abs().max() < 0.02


@pytest.mark.parametrize("covariance", ["outputs", "joint"])
def test_the_covariance_is_that_within_the_members_and_between_them(covariance):
    models, x = members()
    last = sublace.laplace(models[2], (x, x.sin()), "gaussian")
    posterior = sublace.ensemble([*models[:2], last], "gaussian")
    between = outputs_of(models, x).flatten(1).T.cov(correction=0)
    expected = between + last.predict(x, covariance="joint").output_cov / 3
    if covariance == "outputs":
        expected = torch.einsum("ninj->nij", expected.view(7, 2, 7, 2))
    assert_exact(posterior.predict(x, covariance=covariance).output_cov, expected)


@pytest.mark.parametrize("method", ["ensemble", "dropout", "prior"])
def test_an_unknown_noise_is_never_taken_for_one(method, tmp_path):
    models, x = members()
    model = models[0].insert(2, nn.Dropout())
    given = models if method == "ensemble" else model
    getattr(sublace, method)(given, "gaussian").save(tmp_path / "file")
    posterior = sublace.load(tmp_path / "file", given)
    prediction = posterior.predict(x, samples=5)
    assert prediction.mean.shape == (7, 2) and prediction.epistemic.all()
    for call in (
        lambda: prediction.aleatoric,
        lambda: prediction.total,
        lambda: prediction.log_prob(x),
        lambda: prediction.sample(1),
        prediction.interval,
        lambda: sublace.evaluate(posterior, (x, x), samples=5),
    ):
        with pytest.raises(sublace.SublaceError, match="knows no noise"):
            call()


@pytest.mark.parametrize("convolved", [False, True])
def test_validation_data_give_the_noise_of_each_column_or_channel(convolved):
    models, x = members()
    if convolved:
        models, x = [nn.Conv1d(2, 2, 1).double() for _ in models], torch.randn(7, 2, 5).double()
    posterior = sublace.ensemble(models, "gaussian", validation=zoo.batches(x, x.sin(), 3))
    squares = (outputs_of(models, x).mean(0) - x.sin()).square()
    assert_exact(posterior.likelihood.noise, squares.transpose(0, 1).flatten(1).mean(1).sqrt())


@pytest.mark.parametrize("name", ["head_convolutional", "head_per_token"])
def test_labels_show_an_ensemble_its_class_axis(name):
    case = zoo.build(name)
    expected = case.fit().predict(case.test_inputs, method="map").probs
    posterior = sublace.ensemble([case.model], "categorical", validation=case.data)
    assert_exact(posterior.predict(case.test_inputs).probs, expected)
    unsettled = sublace.ensemble([case.model], "categorical")
    assert sublace.evaluate(unsettled, case.data) == sublace.evaluate(posterior, case.data)


def test_the_members_see_a_shuffling_loader_in_one_order():
    models, x = members()
    posterior = sublace.ensemble(models, "gaussian")
    found = posterior.predict(DataLoader(TensorDataset(x, x), 3, shuffle=True)).mean
    assert_exact(found.sort(0).values, posterior.predict(x).mean.sort(0).values)
    apart = DataLoader(TensorDataset(x, x), 3, shuffle=True, generator=torch.Generator())
    with pytest.raises(sublace.SublaceError, match="does not shuffle"):
        posterior.predict(apart)


def test_members_that_do_not_belong_together_are_refused(tmp_path):
    models, x = members()
    labels = sublace.laplace(models[0], (x, (x > 0).double()), "bernoulli")
    sublace.ensemble(models, "gaussian").save(tmp_path / "file")
    for message, call in {
        "not an empty one": lambda: sublace.ensemble([], "gaussian"),
        "list of models": lambda: sublace.ensemble(models[0], "gaussian"),
        "Member 0 has the likelihood": lambda: sublace.ensemble([labels], "gaussian"),
        "same kind": lambda: sublace.ensemble([labels, *models], "categorical").predict(x).probs,
        "shapes": lambda: sublace.ensemble(models + members(3)[0], "gaussian").predict(x),
        "2 models were given": lambda: sublace.load(tmp_path / "file", models[:2]),
        "Member 0 .* another model": lambda: sublace.load(tmp_path / "file", models[::-1]),
    }.items():
        with pytest.raises(sublace.SublaceError, match=message):
            call()


DROPPING = {
    "module": lambda: nn.Dropout(0.4, inplace=True),
    "channels": lambda: nn.Dropout1d(0.4),
    "function": lambda: zoo.Net(lambda m, x: functional.dropout(x, 0.4, m.training)),
    "attention": lambda: zoo.Net(
        lambda m, x: m.layer(x, x, x)[0], layer=nn.MultiheadAttention(4, 2, 0.4, batch_first=True)
    ),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.4, batch_first=True),
    "lstm": lambda: zoo.Net(
        lambda m, x: m.layer(x)[0], layer=nn.LSTM(4, 4, 2, dropout=0.4, batch_first=True)
    ),
}


@pytest.mark.parametrize("kind", DROPPING)
def test_dropout_is_train_mode_but_for_batch_norm(kind, unchanged):
    layers = nn.BatchNorm1d(3), DROPPING[kind](), nn.Flatten(), nn.Linear(12, 2)
    model, x = zoo.randomise(nn.Sequential(*layers)).eval(), torch.randn(5, 3, 4).double()
    with unchanged(model):
        validation = (x, x[:, 0, :2]) if kind == "function" else None
        posterior = sublace.dropout(model, sublace.Gaussian(NOISE), validation=validation)
        found = posterior.predict(x, samples=4, seed=3).output_draws
    assert_exact(posterior.predict(x, method="map").mean, model(x))
    spare = copy.deepcopy(model).train()
    spare[0].eval()
    torch.manual_seed(3)
    assert_exact(found, spare(x.repeat(4, 1, 1)).view(4, 5, 2))


@pytest.mark.filterwarnings("ignore:dropout option")
@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        nn.Tanh,
        lambda: nn.Dropout(0),
        lambda: zoo.Net(lambda _, x: x, unused=nn.Dropout()),
        lambda: zoo.Net(
            lambda m, x: m.one(x[:, None])[0][:, 0], one=nn.GRU(2, 2, 1, True, True, 0.5)
        ),
    ],
    ids=["none", "zero", "unused", "between the layers of one"],
)
def test_a_model_without_dropout_is_refused(layer, validated):
    model, x = nn.Sequential(nn.Linear(2, 2), layer()), torch.randn(5, 2)
    with pytest.raises(sublace.SublaceError, match="no dropout"):
        sublace.dropout(model, "gaussian", validation=(x, x) if validated else None).predict(
            x, samples=1
        )


@pytest.mark.parametrize("mean", [None, 0.5])
def test_the_priors_draws_have_its_mean_and_precision(mean):
    (model, *_), x = members()
    precisions = {"2.weight": 4.0, "2.bias": 25.0}
    posterior = sublace.prior(
        model, "gaussian", subset="2", prior_precision=precisions, prior_mean=mean
    )
    draws = torch.stack([posterior.subset.gather(draw) for draw in posterior.sample(2000)])
    standard = (draws - (mean or 0)) * torch.tensor([2] * 8 + [5] * 2)
    assert standard.mean(0).abs().max() < 4 / math.sqrt(2000)
    assert_exact(standard.T.cov(), torch.eye(10), 0.1)
    functions = [torch.func.functional_call(model, draw, x) for draw in posterior.sample(3)]
    assert_exact(posterior.predict(x, samples=3).output_draws, torch.stack(functions))
