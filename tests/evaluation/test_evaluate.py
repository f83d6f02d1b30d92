"""The metrics of `evaluate`, recomputed from a prediction."""

import pytest
import torch
import zoo
from torch import distributions, nn

import sublace

COUNT = 200


def binned_error(confidence, correct):
    bins = (15 * confidence).floor().clamp(max=14)
    gaps = [(confidence - correct)[bins == index].sum().abs() for index in range(15)]
    return sum(gaps) / confidence.numel()


def assert_metrics(actual, **expected):
    assert all(isinstance(value, float) for value in actual.values())
    assert actual == pytest.approx({name: float(value) for name, value in expected.items()})


def held_out(case, posterior):
    inputs = 2 * torch.randn(COUNT, *case.inputs.shape[1:], dtype=torch.float64)
    return inputs, posterior.predict(inputs, method="map").sample(1)[0]


@pytest.mark.parametrize(
    "options", [{}, {"method": "map"}, {"link": "mc", "samples": 20, "seed": 4}], ids=str
)
@pytest.mark.parametrize(
    ("name", "dim"), [("classifier", -1), ("head_per_token", -1), ("head_convolutional", 1)]
)
def test_classification(name, dim, options):
    case = zoo.build(name)
    posterior = case.fit()
    inputs, labels = held_out(case, posterior)
    labels[torch.rand(labels.shape) < 0.2] = -100
    metrics = sublace.evaluate(posterior, zoo.batches(inputs, labels, 64), **options)

    probs = posterior.predict(inputs, **options).probs.movedim(dim, -1)[labels >= 0]
    truth = nn.functional.one_hot(labels[labels >= 0], 3)
    correct = (probs.argmax(-1) == truth.argmax(-1)).double()
    assert_metrics(
        metrics,
        log_likelihood=(probs * truth).sum(-1).log().mean(),
        accuracy=correct.mean(),
        calibration_error=binned_error(probs.amax(-1), correct),
        brier=(probs - truth).square().sum(-1).mean(),
    )


def test_binary_labels():
    case = zoo.build("multilabel")
    posterior = case.fit()
    inputs, labels = held_out(case, posterior)
    metrics = sublace.evaluate(posterior, zoo.batches(inputs, labels, 64))

    probs, labels = posterior.predict(inputs).probs, labels.double()
    correct = (probs.round() == labels).double()
    assert_metrics(
        metrics,
        log_likelihood=distributions.Bernoulli(probs).log_prob(labels).mean(),
        accuracy=correct.mean(),
        calibration_error=binned_error(torch.maximum(probs, 1 - probs), correct),
        brier=(probs - labels).square().mean(),
    )


@pytest.mark.parametrize(("options", "level"), [({}, 0.9), ({"level": 0.62}, 0.62)])
@pytest.mark.parametrize("name", ["scalar_regressor", "regressor", "heteroscedastic"])
def test_regression(name, options, level):
    case = zoo.build(name)
    posterior = case.fit(prior_precision=10.0)
    inputs, targets = held_out(case, posterior)
    # A vector of targets must not be broadcast against a column of outputs.
    metrics = sublace.evaluate(posterior, zoo.batches(inputs, targets.squeeze(1), 64), **options)
    prediction = posterior.predict(inputs)

    def coverage(level):
        lower, upper = prediction.interval(level)
        return ((lower <= targets) & (targets <= upper)).double().mean()

    assert_metrics(
        metrics,
        log_likelihood=prediction.log_prob(targets).mean(),
        rmse=(prediction.mean - targets).square().mean().sqrt(),
        coverage=coverage(level),
        calibration_error=sum(abs(coverage(step / 20) - step / 20) for step in range(1, 20)) / 19,
    )


def test_one_hot_labels_score_as_labels_do():
    case = zoo.build("classifier")
    posterior, one_hot = case.fit(), nn.functional.one_hot(case.targets, 3)
    expected = sublace.evaluate(posterior, case.data)
    assert sublace.evaluate(posterior, (case.inputs, one_hot)) == pytest.approx(expected)


def test_bad_data_are_refused_as_in_a_fit():
    case = zoo.build("classifier")
    posterior = case.fit()
    case.targets[-1] = 3
    with pytest.raises(sublace.SublaceError, match=r"(?i)batch 2\b"):
        sublace.evaluate(posterior, case.data)
    with pytest.raises(sublace.SublaceError, match=r"(?i)empty|no (data|examples|batches)"):
        sublace.evaluate(posterior, [])


@pytest.mark.parametrize("method", ["glm", "mc"])
def test_coverage_counts_the_targets_inside_the_intervals(method):
    x = torch.randn(200, 2)
    y = x.sin() + 0.3 * torch.randn(200, 2)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
    posterior = sublace.laplace(model, (x[:20], y[:20]), "gaussian")
    lower, upper = posterior.predict(x, method=method).interval(0.6)
    found = sublace.evaluate(posterior, (x, y), level=0.6, method=method)["coverage"]
    assert found == pytest.approx(float(((lower <= y) & (y <= upper)).double().mean()))
