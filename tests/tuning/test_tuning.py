"""The automatic prior, the tuning on validation data and the novelty score from variances."""

import functools
import math
import pickle

import oracle
import pytest
import torch
import zoo
from torch import nn

import sublace
from sublace import SublaceError

STRUCTURES = ["full", "diag", "kfac", "ekfac", "inf", "low_rank", "implicit", "remainder"]
laplace = functools.partial(sublace.laplace, calibration="scale")
subnetwork = functools.partial(sublace.subnetwork, calibration="scale")
CENTRES = torch.tensor([[0.0, 3], [3, -2], [-3, -2]])


def blobs(count, spread, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    return CENTRES[labels] + spread * torch.randn(count, 2, generator=generator), labels


def curve(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 2, generator=generator)
    return x, x[:, :1].sin() + 0.3 * torch.randn(count, 1, generator=generator)


def trained(data, likelihood, outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU())
    model.append(nn.Linear(16, outputs))
    options = {"epochs": 300, "learning_rate": 0.03, "weight_decay": 1e-5}
    return sublace.train(model, data, likelihood, **options)


@functools.cache
def classifier(spread):
    return trained(blobs(100, spread, 0), "categorical", 3)


@functools.cache
def regressor(likelihood="gaussian"):
    return trained(curve(30, 0), likelihood, 1 if likelihood == "gaussian" else 2)


def fit(structure, *arguments, **options):
    if structure == "remainder":
        return subnetwork(*arguments, size=30, **options)
    rank = 64 if structure == "implicit" else None
    return laplace(*arguments, structure=structure, rank=rank, **options)


def nll(posterior, data, **options):
    return -sublace.evaluate(posterior, data, **options)["log_likelihood"]


@pytest.mark.parametrize("structure", STRUCTURES)
def test_auto_widens_a_classifier_only_as_far_as_is_harmless(structure):
    model, data = classifier(0.6), blobs(100, 0.6, 0)
    automatic = fit(structure, model, data, "categorical")
    allowed = 1.1 * nll(automatic, data, method="map") + 0.01
    assert nll(automatic, data) == pytest.approx(allowed, rel=0.15)
    evidence = fit(structure, model, data, "categorical", prior_precision="evidence")
    assert nll(evidence, data) > 2 * allowed


@pytest.mark.parametrize("structure", STRUCTURES)
def test_validation_repairs_an_overconfident_classifier(structure):
    model, data, test = classifier(2.0), blobs(100, 2.0, 0), blobs(2000, 2.0, 2)
    posterior = fit(structure, model, data, "categorical", validation=blobs(500, 2.0, 1))
    assert nll(posterior, test) < 0.7 * nll(posterior, test, method="map")
    prediction = posterior.predict(test[0])
    torch.testing.assert_close(prediction.output_mean, model(test[0]).detach())
    assert torch.equal(prediction.probs.argmax(1), prediction.output_mean.argmax(1))


@pytest.mark.parametrize("seed", range(5))
def test_a_calibrated_classifier_keeps_a_wide_posterior_at_no_cost(seed):
    train, x = blobs(400, 3.0, 0), blobs(300, 3.0, 1)[0]
    model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3))
    model = sublace.train(model, train, "categorical", learning_rate=0.03, epochs=30)
    torch.manual_seed(seed)  # the labels are drawn from the network, so nothing can beat it
    validation = x, torch.distributions.Categorical(logits=model(x).detach()).sample()
    posterior = laplace(model, train, "categorical", validation=validation)
    assert posterior.prior_precision < 2 * posterior.with_prior("evidence").prior_precision
    assert nll(posterior, validation) < nll(posterior, validation, method="map") + 1e-3


def test_validation_without_a_single_mistake_does_not_make_a_classifier_certain():
    model, data = classifier(0.6), blobs(100, 0.6, 0)
    posterior = laplace(model, data, "categorical", validation=blobs(10, 0.6, 1))
    assert posterior.predict(blobs(100, 3.0, 2)[0]).total.mean() > 0.05


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("prior", ["auto", 1.0])
def test_validation_gives_an_overfitted_regressor_honest_intervals(structure, prior):
    options = {"validation": curve(300, 1), "prior_precision": prior}
    posterior = fit(structure, regressor(), curve(30, 0), "gaussian", **options)
    assert 0.85 < sublace.evaluate(posterior, curve(2000, 2))["coverage"] < 0.97
    assert prior == "auto" or posterior.prior_precision == prior


@pytest.mark.parametrize("prior", ["auto", 1.0])
@pytest.mark.parametrize("curvature", ["ggn", "empirical_fisher"])
def test_a_calibrated_regressor_is_the_posterior_of_its_prior_and_noise(prior, curvature):
    case, options = zoo.build("regressor"), {"curvature": curvature}
    validation = case.test_inputs, case.test.outputs + 0.5
    tuned = case.fit(likelihood="gaussian", prior_precision=prior, validation=validation, **options)
    given = case.fit(likelihood=tuned.likelihood, prior_precision=tuned.prior_precision, **options)
    oracle.assert_exact(tuned.precision(), given.precision())
    assert tuned.log_evidence() == pytest.approx(given.log_evidence())


@pytest.mark.parametrize("structure", ["full", "remainder"])
def test_a_regression_keeps_the_evidences_prior_unless_validation_rejects_it(structure):
    x, y = curve(60, 1)
    same_core = {"reference": x} if structure == "remainder" else {}
    fitted = functools.partial(fit, structure, regressor(), curve(30, 0), "gaussian", **same_core)
    untuned = fitted().predict(x)

    def share_against_the_evidences(targets):
        tuned = fitted(validation=(x, targets)).predict(x)
        return (tuned.epistemic / tuned.aleatoric) / (untuned.epistemic / untuned.aleatoric)

    agreeing = untuned.mean + 3 * (untuned.sample(1)[0] - untuned.mean)
    oracle.assert_exact(share_against_the_evidences(agreeing), torch.ones_like(y), 1e-3)
    # Errors that are as large near the data as far from them leave no room for a posterior.
    x = x * torch.logspace(-1, 2, len(x))[:, None]
    untuned = fitted().predict(x)
    assert share_against_the_evidences(untuned.mean + torch.randn_like(y)).max() < 0.5


def test_a_given_noise_stays_and_a_predicted_one_is_scaled():
    train, validation, test = curve(30, 0), curve(300, 1), curve(1000, 2)
    given = laplace(regressor(), train, sublace.Gaussian(0.25), validation=validation)
    assert given.likelihood.noise.item() == 0.25
    model = regressor("heteroscedastic")
    plain = laplace(model, train, "heteroscedastic", prior_precision=1e4)
    tuned = laplace(model, train, "heteroscedastic", prior_precision=1e4, validation=validation)
    ratio = tuned.predict(test[0]).aleatoric / plain.predict(test[0]).aleatoric
    assert ratio.min() > 1.5 and ratio.max() / ratio.min() < 1.001


def test_the_logit_scale_minimises_the_validation_loss_up_to_its_error():
    model, validation = classifier(2.0), blobs(500, 2.0, 1)
    posterior = laplace(
        model, blobs(100, 2.0, 0), "categorical", prior_precision=1e9, validation=validation
    )
    logits = model(validation[0]).detach()
    losses = [
        nn.functional.cross_entropy(scale * logits, validation[1], reduction="none")
        for scale in torch.logspace(-2, 1, 300)
    ]
    gap = -posterior.predict(validation[0]).log_prob(validation[1]) - min(losses, key=torch.mean)
    assert float(gap.mean()) == pytest.approx(2 * float(gap.std()) / math.sqrt(500), rel=0.15)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_model_calibrates_scores_novelty_and_saves(name, tmp_path, unchanged):
    case = zoo.build(name)
    likelihood = "gaussian" if isinstance(case.likelihood, sublace.Gaussian) else case.likelihood
    with unchanged(case.model):
        posterior = laplace(
            case.model, case.data[:1], likelihood, validation=case.data[1:], forward=case.forward
        )
        prediction = posterior.predict(case.test_inputs)
        assert prediction.novelty.shape == (4,) and prediction.novelty.isfinite().all()
    posterior.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", case.model, forward=case.forward)
    again = loaded.predict(case.test_inputs)
    assert torch.equal(again.total, prediction.total)
    assert torch.equal(again.novelty, prediction.novelty)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_far_inputs_are_novel(structure):
    far = 30 * nn.functional.normalize(torch.randn(50, 2))
    for model, data, near, likelihood in (
        (classifier(0.6), blobs(100, 0.6, 0), blobs(50, 0.6, 3)[0], "categorical"),
        (regressor(), curve(30, 0), curve(50, 3)[0] / 2, "gaussian"),
    ):
        posterior = fit(structure, model, data, likelihood)
        above = posterior.predict(far).novelty[:, None] > posterior.predict(near).novelty
        assert above.float().mean() > 0.95


def test_novelty_follows_its_formula():
    case = zoo.build("classifier")
    centred = case.test.jacobians - case.test.jacobians.mean(1, keepdim=True)
    covariance = case.precision(prior=zoo.PRIOR / 100).inverse()
    weaker = (centred @ covariance * centred).sum(2).mean(1)
    largest = case.test.outputs.amax(1) - case.test.outputs.mean(1)
    novelty = case.fit().predict(case.test_inputs).novelty
    oracle.assert_exact(novelty, weaker.log() - 2 * largest.log1p())


def test_many_outputs_are_probed_whatever_the_batch():
    model, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 300)), torch.randn(40, 3)
    labels = torch.randint(300, (40,))
    posterior = subnetwork(model, (x, labels), "categorical", size=20, validation=(x, labels))
    alone = torch.cat([posterior.predict(row[None]).novelty for row in x[:3]])
    torch.testing.assert_close(posterior.predict(x).novelty[:3], alone, rtol=1e-3, atol=1e-3)


def test_novelty_refuses_inputs_or_weights_that_have_changed():
    case = zoo.build("classifier")
    inputs, posterior = case.test_inputs.clone(), case.fit()
    first, second = posterior.predict(inputs), posterior.predict(case.test_inputs)
    inputs += 1
    with pytest.raises(SublaceError, match="changed since the prediction"):
        _ = first.novelty
    case.model[0].bias.data += 1
    with pytest.raises(SublaceError, match="model has changed"):
        _ = second.novelty


def test_a_fault_in_the_validation_data_is_named():
    case = zoo.build("classifier")
    with pytest.raises(SublaceError, match=r"batch 0 of the validation data.*out of range"):
        case.fit(validation=(case.inputs, case.targets + 5))
    with pytest.raises(SublaceError, match="Every label in the validation data"):
        case.fit(validation=(case.inputs, torch.full_like(case.targets, -100)))


def test_a_finite_mask_calibrates_as_an_infinite_one():
    def calibrated(fill):
        def forward(model, x):
            return model(x).masked_fill((x[:, :1] > 4) & (torch.arange(3) != 1), fill)

        def labelled(x, y):
            return x, y.where(x[:, 0] <= 4, 1)

        data, validation = labelled(*blobs(100, 2.0, 0)), labelled(*blobs(100, 2.0, 1))
        posterior = laplace(
            classifier(2.0), data, "categorical", validation=validation, forward=forward
        )
        return nll(posterior, validation)

    assert calibrated(-1e4) == pytest.approx(calibrated(-math.inf), rel=1e-3)


def test_padding_changes_neither_the_calibration_nor_novelty():
    model = nn.Sequential(nn.Embedding(12, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    ids, labels = torch.randint(1, 12, (60, 4)), torch.randint(2, (60, 4))

    def found(pads):
        def batch(rows):
            columns = {
                "ids": (ids, 0),
                "attention_mask": (ids * 0 + 1, 0),
                "labels": (labels, -100),
            }
            return {
                k: nn.functional.pad(v[rows], (0, pads), value=p) for k, (v, p) in columns.items()
            }

        options = {"validation": batch(slice(30, 60)), "forward": lambda m, x: m(x["ids"])}
        posterior = laplace(model, batch(slice(30)), "categorical", **options)
        return posterior.prior_precision, posterior.predict(batch(slice(5))).novelty

    torch.testing.assert_close(found(0), found(6))


def test_many_columns_in_different_units_are_calibrated_alike():
    def prior(columns):
        torch.manual_seed(0)
        model, x = nn.Linear(3, columns).double(), torch.randn(130, 3).double()
        y = model(x).detach() + torch.randn(130, columns) * (1 + 99 * (torch.arange(columns) == 0))
        posterior = laplace(model, (x[:30], y[:30]), "gaussian", validation=(x[30:], y[30:]))
        return posterior.prior_precision

    assert 0.05 < prior(32) / prior(33) < 20


def test_too_many_outputs_are_sampled_from_all_of_sorted_data(monkeypatch):
    monkeypatch.setattr("sublace.tuning.objective._MOST_OUTPUTS", 450)
    x, y = blobs(1500, 2.0, 1)
    wrong_last = (classifier(2.0)(x).argmax(1) != y).int().argsort(stable=True)
    posterior = laplace(
        classifier(2.0),
        blobs(100, 2.0, 0),
        "categorical",
        validation=(x[wrong_last], y[wrong_last]),
    )
    assert nll(posterior, (x, y)) < 0.7 * nll(posterior, (x, y), method="map")


def test_a_users_likelihood_keeps_its_dtype_and_few_examples_warn():
    class Weighted(sublace.Likelihood):
        def log_prob(self, output, target):
            return -nn.functional.cross_entropy(output, target, torch.ones(3), reduction="none")

    with pytest.warns(UserWarning, match="only 5 targets"):
        laplace(classifier(2.0), blobs(100, 2.0, 0), Weighted(), validation=blobs(5, 2.0, 1))


def test_a_pickled_prediction_keeps_only_a_novelty_that_was_read():
    case = zoo.build("classifier")
    prediction = case.fit(forward=lambda model, x: model(x)).predict(case.test_inputs)
    with pytest.raises(SublaceError, match="pickled without"):
        _ = pickle.loads(pickle.dumps(prediction)).novelty
    assert torch.equal(prediction.novelty, pickle.loads(pickle.dumps(prediction)).novelty)
