"""Sets, conformal intervals, p-values and abstention keep their promises."""

import math
import warnings

import numpy as np
import pytest
import torch
from calibration.problems import blobs, calibrated_classifier, classifier, regressor, wave
from matplotlib.figure import Figure
from torch import nn

import sublace
import sublace.plot
from sublace import SublaceError
from sublace.prediction.guarantees import Guarantees

RESAMPLES = 200


def assert_mean_between(values, low, high):
    error = 3 * np.std(values) / math.sqrt(len(values))
    assert low - error <= np.mean(values) <= high + error


def test_sets_and_p_values_hold_over_fresh_validation_data():
    """With 19 held-out rows a threshold that is one place off, or has seen the fit, shows."""
    (inputs, labels), train = blobs(1000, 0xFEED), blobs(60, 0)
    covered, unfamiliar = [], []
    for seed in range(RESAMPLES):
        options = {"data": train, "shifts": None}
        posterior = sublace.calibrate(classifier(), blobs(38, 10 + seed), "categorical", **options)
        prediction = posterior.predict(inputs)
        covered.append(float(prediction.sets(0.8).gather(1, labels[:, None]).double().mean()))
        unfamiliar.append(float((prediction.familiarity <= 0.101).double().mean()))
    assert_mean_between(covered, 0.8, 0.8)
    assert_mean_between(unfamiliar, 0.1, 0.1)


def test_conformal_intervals_hold_for_each_column_under_a_wrong_likelihood():
    def draw(count, seed):
        generator = torch.Generator().manual_seed(seed)
        x, noise = torch.randn(2, count, 2, generator=generator)
        return x, torch.stack([noise[:, 0] ** 3, 5 * noise[:, 1].sign()], 1) * (1 + x[:, :1].abs())

    model, train, covered = nn.Linear(2, 2), draw(40, 0), []
    for seed in range(RESAMPLES):
        inputs, targets = draw(300, 1000 + seed)
        posterior = sublace.calibrate(model, draw(18, 2000 + seed), "gaussian", data=train)
        low, high = posterior.predict(inputs).interval(0.8, conformal=True)
        covered.append(((low <= targets) & (targets <= high)).double().mean(0).tolist())
    for column in zip(*covered, strict=True):
        assert_mean_between(column, 0.8, 0.8)


def test_a_conformal_interval_owes_nothing_to_the_tuning():
    problem, options = (regressor(), wave(300, 0), "gaussian"), {"validation": wave(100, 1)}
    tuned, other = (sublace.laplace(*problem, prior_precision=p, **options) for p in ("auto", 0.01))
    first, second = (each.predict(torch.linspace(-6, 6, 20)[:, None]) for each in (tuned, other))
    assert not torch.allclose(first.interval()[0], second.interval()[0], atol=0.01)
    ends = [torch.stack(each.interval(conformal=True)) for each in (first, second)]
    assert torch.allclose(*ends, atol=1e-4)
    widths = ends[0][1] - ends[0][0]
    assert widths.max() > 2 * widths.min()


@pytest.mark.parametrize("rows", [60, 400, 3000])
def test_abstention_exceeds_its_risk_at_most_one_time_in_ten(rows):
    """The error rate is 0.3 (1 - c) at a uniform confidence c, and so 0.15 (1 - t) above t."""
    random, risk, empty, thresholds = np.random.default_rng(rows), 0.1, torch.zeros(0), []
    for _ in range(RESAMPLES):
        confidences = np.sort(random.random(rows))[::-1].copy()
        errors = torch.from_numpy(random.random(rows) < 0.3 * (1 - confidences)).double()
        guarantees = Guarantees(empty, empty, torch.from_numpy(confidences), errors, 2)
        with warnings.catch_warnings(action="ignore"):
            thresholds.append(guarantees.least_confidence(risk))
    accepted = 1 - np.clip(thresholds, 0, 1)
    assert np.mean(0.15 * accepted > risk) <= 0.1
    assert rows < 3000 or accepted.mean() > 0.35  # of the two thirds that could be


def test_accept_answers_the_surest_examples():
    inputs, labels = blobs(5000, 2)
    prediction = calibrated_classifier().predict(inputs)
    wrong, accepted = prediction.probs.argmax(1) != labels, prediction.accept(0.05)
    assert wrong[accepted].double().mean() < 0.05 < wrong.double().mean() and accepted.sum() > 1000
    assert prediction.accept(0.5).all()
    unlearnable = sublace.calibrate(nn.Linear(6, 3), blobs(300, 1), "categorical", shifts=None)
    with pytest.warns(UserWarning, match="nothing is accepted"):
        assert not unlearnable.predict(inputs).accept(0.05).any()


def test_yes_or_no_labels_have_a_set_each():
    x = torch.randn(2600, 2)
    y = torch.bernoulli((x * torch.tensor([4.0, 0.5])).sigmoid())
    model = nn.Linear(2, 2, bias=False)
    model.load_state_dict({"weight": torch.eye(2)})
    sets = sublace.calibrate(model, (x[:1800], y[:1800]), "bernoulli").predict(x[1800:]).sets(0.9)
    covered = sets.gather(2, y[1800:, :, None].long()).double().mean(0)
    assert sets.shape == (800, 2, 2) and torch.allclose(
        covered, torch.tensor(0.9).double(), atol=0.05
    )


def test_too_few_rows_are_refused_with_the_number_that_is_needed():
    inputs = blobs(3, 2)[0]
    few = calibrated_classifier(16).predict(inputs)
    with pytest.raises(
        SublaceError, match=r"needs 9 held-out.* there are 8.* at least 18 validation"
    ):
        few.sets(0.9)
    with pytest.raises(SublaceError, match="needs 45 held-out"):
        few.accept(0.05)
    assert calibrated_classifier(18).predict(inputs).sets(0.9).shape == (3, 3)


def test_what_a_prediction_lacks_is_said():
    plain = sublace.laplace(classifier(), blobs(30, 0), "categorical").predict(blobs(3, 2)[0])
    assert not hasattr(plain, "familiarity")
    with pytest.raises(SublaceError, match="validation="):
        plain.sets()
    values = sublace.calibrate(regressor(), wave(60, 1), "gaussian").predict(wave(3, 2)[0])
    for call in (values.sets, values.accept, lambda: plain.interval(conformal=True)):
        with pytest.raises(SublaceError, match="has no"):
            call()


def test_evaluate_and_plot_report_the_sets_and_the_risk_coverage_curve():
    posterior, (inputs, labels) = calibrated_classifier(), blobs(400, 2)
    prediction = posterior.predict(inputs)
    scores = sublace.evaluate(posterior, [(inputs[:90], labels[:90]), (inputs[90:], labels[90:])])
    sets = prediction.sets(0.9).double()
    top = prediction.probs.double().topk(2)
    order = (top.values[:, 1] / top.values[:, 0]).argsort()
    risks = np.cumsum((top.indices[:, 0] != labels)[order].numpy()) / np.arange(1, 401)
    expected = {
        "coverage": sets.gather(1, labels[:, None]).mean(),
        "set_size": sets.sum(1).mean(),
        "aurc": risks.mean(),
        "risk_at_75": risks[299],
    }
    assert {name: scores[name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, abs=1e-4
    )
    (line,) = sublace.plot.risk_coverage(prediction, labels, ax=Figure().subplots()).lines
    assert np.allclose(line.get_xydata(), np.stack([np.arange(1, 401) / 400, risks], 1), atol=0.004)
    assert "coverage" not in sublace.evaluate(calibrated_classifier(16), (inputs, labels))


def test_evaluate_reports_conformal_intervals():
    posterior, (inputs, targets) = (
        sublace.calibrate(regressor(), wave(90, 1), "gaussian"),
        wave(200, 2),
    )
    low, high = posterior.predict(inputs).interval(0.8, conformal=True)
    scores = sublace.evaluate(posterior, (inputs, targets), level=0.8)
    covered = ((low <= targets) & (targets <= high)).double().mean()
    assert scores["conformal_coverage"] == pytest.approx(float(covered))
    assert scores["conformal_width"] == pytest.approx(float((high - low).mean()), rel=1e-5)


def test_rounding_does_not_split_a_tie():
    ones = torch.ones(99)
    tied = Guarantees(ones[:, None], ones, ones, 0 * ones, 2)
    above = ones[:1].nextafter(2 * ones[:1])
    assert above <= tied.threshold(0.9) and tied.p_values(above) == 1


def test_other_draws_than_the_thresholds_saw_have_no_guarantee():
    model = nn.Sequential(*classifier()[:4], nn.Dropout(0.1), classifier()[4])
    posterior = sublace.calibrate(sublace.dropout(model, "categorical"), blobs(60, 1))
    with pytest.raises(SublaceError, match="no guarantees"):
        posterior.predict(blobs(3, 2)[0], samples=2).sets()


def test_thresholds_for_columns_are_not_used_at_another_width():
    short, long = (torch.randn(2, 60, steps).unbind() for steps in (4, 6))
    options = {"forward": lambda model, x: model(x[..., None])[..., 0]}
    posterior = sublace.calibrate(nn.Linear(1, 1), short, sublace.Gaussian(1.0), **options)
    assert "conformal_coverage" in sublace.evaluate(posterior, short)
    assert "conformal_coverage" not in sublace.evaluate(posterior, long)
    with pytest.raises(SublaceError, match="other columns"):
        posterior.predict(long[0]).interval(conformal=True)
