"""`calibrate`, and the default that applies it: what it changes, and what it must leave alone."""

import math
import pickle

import pytest
import torch
import zoo
from calibration.problems import blobs, calibrated_classifier, classifier, nll, regressor, wave
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import sublace
from sublace import SublaceError

TRAIN, VALIDATION, TEST = blobs(300, 0), blobs(200, 1), blobs(3000, 2)


def temperature_scaled(validation, test):
    with torch.no_grad():
        held, logits = (classifier()(x).double() for x in (validation[0], test[0]))
    found = minimize_scalar(lambda s: float(cross_entropy(held * s, validation[1])), bounds=(0, 9))
    return float(cross_entropy(logits * found.x, test[1]))


def auroc(posterior, familiar, foreign):
    scores = posterior.predict(torch.cat([familiar, foreign])).novelty
    return roc_auc_score([0] * len(familiar) + [1] * len(foreign), scores)


def test_it_costs_nothing_on_clean_data_and_gains_under_a_shift_it_never_saw():
    posterior, validation = calibrated_classifier(), blobs(1000, 1)
    assert nll(posterior, TEST) < temperature_scaled(validation, TEST) + 0.01
    inputs = TEST[0].clone()
    inputs[:, 1] += 6 * (torch.arange(3000) % 2)  # a sensor that sticks high half of the time
    inputs[:, 3:] *= 3
    assert nll(posterior, (inputs, TEST[1])) < 0.7 * temperature_scaled(
        validation, (inputs, TEST[1])
    )


def test_far_from_the_data_it_is_a_uniform_guess():
    prediction = calibrated_classifier().predict(1000 * TEST[0][:50])
    assert prediction.probs.max() < 0.4 and (prediction.epistemic > 1).all()
    assert (prediction.familiarity == 1 / 501).all()


def test_the_probabilities_are_a_mixture_of_a_temperature_and_a_uniform_guess():
    prediction = calibrated_classifier().predict(
        torch.logspace(0, 1.5, 200)[:, None] * TEST[0][:200]
    )
    scale, odds = (
        t.double() for t in (prediction._predictive.log_scale, prediction._predictive.log_odds)
    )
    softened, weight = (prediction.output_mean.double() * scale.exp()).softmax(1), odds.sigmoid()
    probs = (1 - weight) * softened + weight / 3
    entropy = torch.special.entr
    assert torch.allclose(prediction.probs.double(), probs, atol=1e-5)
    assert torch.allclose(prediction.total.double(), entropy(probs).sum(1), atol=1e-5)
    aleatoric = (1 - weight[:, 0]) * entropy(softened).sum(1)  # a bare model has no variance
    assert torch.allclose(prediction.aleatoric.double(), aleatoric, atol=1e-4)
    frequencies = nn.functional.one_hot(prediction.sample(4000), 3).double().mean(0)
    assert (frequencies - probs).abs().max() < 0.04
    assert scale.std() > 0.01 and weight.max() > 0.05


def test_with_few_rows_it_is_nearly_a_plain_scale():
    def variation(rows):
        predictive = calibrated_classifier(rows).predict(TEST[0])._predictive
        return float(predictive.log_scale.std()), float(predictive.log_odds.sigmoid().median())

    few, many = variation(16), variation(1000)
    assert few[0] < min(0.15, many[0] / 2) and few[1] < 0.01


def dropping():
    model = nn.Sequential(*classifier()[:4], nn.Dropout(0.1), classifier()[4])
    return sublace.dropout(model, "categorical")


POSTERIORS = {
    "laplace": lambda: sublace.laplace(classifier(), TRAIN, "categorical", structure="kfac"),
    "swag": lambda: sublace.swag(classifier(), TRAIN, "categorical", epochs=3),
    "dropout": dropping,
    "ensemble": lambda: sublace.ensemble([classifier(), dropping()], "categorical"),
    "process": lambda: sublace.gaussian_process(
        TRAIN, likelihood="categorical", inducing=8, steps=9
    ),
    "regression": lambda: sublace.laplace(regressor(), wave(300, 0), "gaussian", structure="diag"),
    "sampled regression": lambda: sublace.swag(regressor(), wave(300, 0), "gaussian", epochs=3),
    "noiseless ensemble": lambda: sublace.ensemble([regressor(), regressor()], "gaussian"),
}


@pytest.mark.parametrize("kind", POSTERIORS)
def test_any_posterior_is_calibrated_and_keeps_its_outputs(kind, tmp_path):
    before = POSTERIORS[kind]()
    validation = blobs(60, 1) if isinstance(before.likelihood, sublace.Categorical) else wave(60, 1)
    after, inputs = sublace.calibrate(before, validation), 3 * validation[0][:9]
    old, new = (each.predict(inputs, covariance="outputs") for each in (before, after))
    for field in ("output_mean", "output_var", "output_cov"):
        assert torch.equal(getattr(old, field), getattr(new, field))
    assert not torch.allclose(old.epistemic, new.epistemic) and (new.epistemic >= 0).all()
    assert new.familiarity.shape == (9,) and "guarantees" in after.summary()
    assert math.isfinite(sublace.evaluate(after, validation)["log_likelihood"])

    after.save(tmp_path / "file")
    members = getattr(after._backend, "members", None)
    models = [each.fitted.network.model for each in members or [after._backend]]
    model = models if members else None if kind == "process" else models[0]
    again = sublace.load(tmp_path / "file", model).predict(inputs, covariance="outputs")
    assert torch.equal(again.total, new.total) and torch.equal(again.familiarity, new.familiarity)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_default_calibrates_every_model_and_is_saved(name, tmp_path, unchanged):
    case = zoo.build(name)
    likelihood = "gaussian" if isinstance(case.likelihood, sublace.Gaussian) else case.likelihood
    options = {"validation": case.data, "forward": case.forward, "structure": "diag"}
    with unchanged(case.model):
        posterior = sublace.laplace(case.model, case.data, likelihood, **options)
        prediction = posterior.predict(case.test_inputs)
    assert prediction.novelty.shape == (4,) and prediction.novelty.isfinite().all()
    assert prediction.total.isfinite().all()
    posterior.save(tmp_path / "file")
    again = sublace.load(tmp_path / "file", case.model, forward=case.forward).predict(
        case.test_inputs
    )
    assert torch.equal(again.total, prediction.total)
    assert torch.equal(again.novelty, prediction.novelty)


def test_the_default_is_calibrate_on_top_of_the_tuned_posterior():
    options = {"validation": VALIDATION, "size": 20}
    default = sublace.subnetwork(classifier(), TRAIN, "categorical", **options)
    scaled = sublace.subnetwork(classifier(), TRAIN, "categorical", calibration="scale", **options)
    bare = sublace.calibrate(classifier(), VALIDATION, "categorical", data=TRAIN)
    found, plain = (each.predict(TEST[0][:50]) for each in (default, scaled))
    assert torch.equal(found.output_var, plain.output_var)
    # So nothing that was tuned on all the validation rows enters the guarantees.
    assert torch.allclose(found.probs, bare.predict(TEST[0][:50]).probs, atol=1e-4)
    assert torch.equal(default.predict(TEST[0][:50], link="shared_probit").probs, plain.probs)
    assert torch.equal(found.probs.argmax(1), found.output_mean.argmax(1))


def test_the_order_and_the_batches_of_the_data_do_not_matter():
    model, (x, y) = nn.Linear(6, 3).double(), VALIDATION
    shuffled = DataLoader(TensorDataset(x.double(), y), batch_size=7, shuffle=True)
    first, second = (
        sublace.calibrate(model, v, "categorical") for v in ((x.double(), y), shuffled)
    )
    inputs = TEST[0][:20].double()
    expected = first.predict(inputs)
    assert torch.allclose(second.predict(list(inputs.split(1))).probs, expected.probs, atol=1e-9)


def test_a_loader_that_never_repeats_itself_is_read_once():
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(TensorDataset(TEST[0][:40]), 8, shuffle=True, generator=generator)
    found, expected = (calibrated_classifier().predict(each) for each in (loader, TEST[0][:40]))
    orders = [each.output_mean[:, 0].argsort() for each in (found, expected)]
    assert torch.allclose(found.novelty[orders[0]], expected.novelty[orders[1]], atol=1e-3)


def test_a_users_own_shift_is_learnt():
    def drift(x):
        return x + torch.tensor([0, 3.0, 0, 1.5, 0, 0])

    shifted, problem = (drift(TEST[0]), TEST[1]), (classifier(), blobs(1000, 1), "categorical")
    own, none = (sublace.calibrate(*problem, data=TRAIN, shifts=s) for s in ([drift], None))
    assert nll(own, shifted) < 0.8 * nll(none, shifted)
    assert "1 changed" in own.summary() and "0 changed" in none.summary()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 4)

    def forward(self, input_ids, attention_mask):
        return 30 * self.head(self.embedding(input_ids))


def tagged(count, padding):
    """Random labels, of which the overconfident tagger knows nothing."""
    generator = torch.Generator().manual_seed(count)
    tokens, labels = torch.randint(1, 4, (2, count, 6), generator=generator)
    mask = torch.arange(6) < torch.randint(2, 7, (count, 1), generator=generator)
    tensors = {
        "input_ids": 3 * tokens * mask,
        "attention_mask": mask.long(),
        "labels": labels.where(mask, -100),
    }
    return {
        k: nn.functional.pad(v, (0, padding), value=-100 * (k == "labels"))
        for k, v in tensors.items()
    }


def test_a_label_for_each_token_is_calibrated_whatever_the_padding():
    posterior, test = sublace.calibrate(Tagger(), tagged(600, 0), "categorical"), tagged(1000, 0)
    scores = sublace.evaluate(posterior, test)
    assert sublace.evaluate(posterior, test, method="map")["log_likelihood"] < -5
    assert scores["log_likelihood"] > -math.log(4) - 0.05 and scores["coverage"] > 0.85
    plain, padded = (posterior.predict(tagged(20, padding)) for padding in (0, 3))
    assert plain.sets().shape == plain.probs.shape == (20, 6, 4)
    assert torch.allclose(padded.probs[:, :6], plain.probs, atol=1e-4)
    assert torch.allclose(padded.novelty, plain.novelty, atol=1e-2)


def test_a_label_for_each_pixel_is_calibrated():
    model, images = nn.Conv2d(1, 2, 1), torch.randn(150, 1, 8, 8)
    model.load_state_dict(
        {"weight": torch.tensor([-4.0, 4]).view(2, 1, 1, 1), "bias": torch.zeros(2)}
    )
    labels = torch.bernoulli((2 * images[:, 0]).sigmoid()).long()
    posterior = sublace.calibrate(model, (images[:120], labels[:120]), "categorical", shifts=None)
    found = posterior.predict(images[120:]).probs[:, 1]
    assert (found - (2 * images[120:, 0]).sigmoid()).abs().mean() < 0.04


def test_a_masked_class_stays_impossible():
    mask = torch.tensor([0, 0, -math.inf])
    data = VALIDATION[0], VALIDATION[1] % 2
    posterior = sublace.calibrate(
        classifier(), data, "categorical", forward=lambda m, x: m(x) + mask
    )
    prediction = posterior.predict(100 * TEST[0][:20])
    assert (prediction.probs[:, 2] == 0).all() and prediction.epistemic.isfinite().all()


@pytest.mark.parametrize("validation", [None, VALIDATION], ids=["without", "with"])
def test_novelty_finds_inputs_far_from_the_data_and_between_the_classes(validation):
    posterior = sublace.laplace(classifier(), TRAIN, "categorical", validation=validation)
    familiar = TEST[0][:300]
    assert auroc(posterior, familiar, 10 * familiar) > 0.99
    assert auroc(posterior, familiar, familiar + torch.tensor([0, 0, 0, 0, 6.0, 0])) > 0.9
    assert ("none against shift" in posterior.summary()) == (validation is None)


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_a_calibrated_prediction_has_the_right_gradient(likelihood):
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    x = torch.randn(80, 2, dtype=torch.float64)
    y = (
        x[:, 0].sign().long() + 1
        if likelihood == "categorical"
        else model(x).detach() + 0.01 * x[:, :1]
    )
    posterior = sublace.laplace(model, (x[:40], y[:40]), likelihood, validation=(x[40:], y[40:]))

    def answer(inputs):
        prediction = posterior.predict(inputs)
        return prediction.probs if likelihood == "categorical" else prediction.interval()[1]

    assert torch.autograd.gradcheck(
        answer, [(2 * x[:2]).requires_grad_()], eps=1e-3, atol=0.02, rtol=0.02
    )
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_calibration_goes_when_what_it_was_fitted_to_does():
    posterior = sublace.laplace(classifier(), TRAIN, "categorical", validation=VALIDATION)
    moved = sublace.train(classifier(), TEST, "categorical", epochs=1)
    assert posterior.update(blobs(20, 3)).predict(TEST[0][:2]).sets().shape == (2, 3)
    for stale in (posterior.with_prior(1.0), posterior.update(blobs(20, 3), model=moved)):
        assert "none against shift" in stale.summary()
        with pytest.raises(SublaceError, match="no guarantees"):
            stale.predict(TEST[0][:2]).sets()


def test_calibrating_again_replaces_the_calibration_and_survives_pickling():
    twice = sublace.calibrate(calibrated_classifier(16), blobs(1000, 1), data=TRAIN)
    prediction = pickle.loads(pickle.dumps(twice.predict(TEST[0][:9])))
    expected = calibrated_classifier().predict(TEST[0][:9])
    assert torch.equal(prediction.probs, expected.probs)
    assert torch.equal(prediction.familiarity, expected.familiarity)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"likelihood": None}, "needs its likelihood"),
        ({"validation": blobs(5, 1)}, "at least 6"),
        ({"validation": None}, "are None"),
        ({"validation": (VALIDATION[0], VALIDATION[1] + 1)}, "validation data, the label 3"),
        ({"shifts": "noise"}, "not understood"),
        ({"shifts": [lambda x: x[:1]]}, "one row for each example"),
        ({"shifts": [lambda x: x * math.nan]}, "shifted validation data, the inputs hold NaN"),
        ({"subject": "model"}, "torch.nn.Module"),
    ],
)
def test_a_mistake_is_named(options, message):
    arguments = {"subject": classifier(), "validation": VALIDATION, "likelihood": "categorical"}
    with pytest.raises(SublaceError, match=message):
        sublace.calibrate(**arguments | options)


def test_one_batch_that_cannot_be_cut_still_fits():
    data = torch.randn(7, 40, 4), torch.randint(3, (40,))  # (time, example, feature)
    posterior = sublace.laplace(
        nn.Linear(4, 3), data, "categorical", forward=lambda m, x: m(x).mean(0)
    )
    assert posterior.predict(data[0]).novelty.isfinite().all()


def test_changes_that_the_model_refuses_are_left_out():
    data = VALIDATION[0] + 8, VALIDATION[1]
    posterior = sublace.calibrate(
        classifier(), data, "categorical", forward=lambda m, x: m((x - 4).log())
    )
    assert "5 changed" not in posterior.summary() and "0 changed" not in posterior.summary()


class Reader(nn.Module):
    def __init__(self, padding_idx):
        super().__init__()
        self.embedding = nn.Embedding(12, 8, padding_idx)
        self.hidden, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 2)

    def forward(self, tokens, mask=None):
        hidden = self.hidden(self.embedding(tokens))
        return self.head((hidden if mask is None else hidden * mask[..., None]).sum(1))


@pytest.mark.parametrize("masked", [False, True], ids=["padding_idx", "positional mask"])
def test_a_sentence_is_as_familiar_under_any_padding(masked):
    def inputs(batch):
        return (batch["input_ids"], batch["attention_mask"]) if masked else batch["input_ids"]

    held = tagged(200, 0)
    validation = inputs(held), held["labels"][:, 0] % 2
    posterior = sublace.calibrate(Reader(None if masked else 0), validation, "categorical")
    plain, padded = (posterior.predict(inputs(tagged(20, padding))) for padding in (0, 9))
    assert torch.allclose(padded.probs, plain.probs, atol=1e-4)
    assert torch.allclose(padded.novelty, plain.novelty, atol=1e-2)


def test_the_callers_autocast_does_not_reach_the_correction():
    expected = calibrated_classifier().predict(TEST[0][:20])
    with torch.autocast("cpu"):
        found = calibrated_classifier().predict(TEST[0][:20])
    assert torch.equal(found.probs, expected.probs) and torch.equal(found.novelty, expected.novelty)


def test_an_input_that_overflows_is_the_most_novel():
    prediction = calibrated_classifier().predict(torch.cat([TEST[0][:3], 1e30 * TEST[0][:1]]))
    assert prediction.novelty.argmax() == 3 and prediction.novelty.isfinite().all()
    assert prediction.probs[3].max() < 0.4


def test_joint_labels_are_correlated_and_have_the_calibrated_frequencies():
    options = {"validation": VALIDATION, "prior_precision": 0.01}
    posterior = sublace.laplace(classifier(), TRAIN, "categorical", **options)
    prediction = posterior.predict(torch.zeros(2, 6), covariance="joint")
    draws, probs = prediction.sample(4000), prediction.probs[0]
    assert (nn.functional.one_hot(draws[:, 0], 3).float().mean(0) - probs).abs().max() < 0.04
    assert (draws[:, 0] == draws[:, 1]).float().mean() > probs.square().sum() + 0.1


def test_accepting_a_text_does_not_depend_on_its_padding():
    posterior = sublace.calibrate(Tagger(), tagged(600, 0), "categorical")
    plain, padded = (posterior.predict(tagged(50, padding)) for padding in (0, 30))
    assert torch.allclose(plain._average_confidence(), padded._average_confidence(), atol=1e-3)
