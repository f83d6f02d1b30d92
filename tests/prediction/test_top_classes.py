"""`top_glm` has the closed form's top variances, and its mean variance within a known error."""

import pytest
import torch
from torch import nn

import sublace
from sublace import SublaceError
from sublace.jacobians.engine import Trace
from sublace.prediction import predictor

PRIOR = 30.0
MANY = {"method": "top_glm", "samples": 200}


def fit(classes, prior=PRIOR, gain=4.0):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, classes)).double()
    model[2].weight.data *= gain
    x, y = torch.randn(20, 4, dtype=torch.float64), torch.randint(classes, (20,))
    options = {"structure": "full", "curvature": "ggn", "prior_precision": prior}
    return model, sublace.laplace(model, (x, y), "categorical", **options), x[:6] * 1.5


def brute_force(model, posterior, x):
    """The (example, class, class) covariance of the logits."""
    weights = dict(model.named_parameters())
    parts = torch.func.jacrev(lambda w: torch.func.functional_call(model, w, x))(weights)
    jacobian = torch.cat([each.flatten(2) for each in parts.values()], 2).detach()
    return jacobian @ posterior.precision().inverse() @ jacobian.mT


def test_the_top_classes_are_exact_and_the_probabilities_close():
    model, posterior, x = fit(150)
    prediction, covariance = (
        posterior.predict(x, **MANY),
        brute_force(model, posterior, x),
    )
    logits, variances = model(x).detach(), covariance.diagonal(0, 1, 2)
    top = logits.topk(2).indices
    torch.testing.assert_close(prediction.output_var.gather(1, top), variances.gather(1, top))
    shared = variances.mean(1) - covariance.mean((1, 2))
    expected = (logits / (1 + torch.pi / 8 * shared[:, None]).sqrt()).softmax(1)
    assert (prediction.probs - expected).abs().max() < 0.01


@pytest.mark.filterwarnings("ignore:.*standard error")
def test_the_shared_variance_of_a_fixed_number_of_probes_is_unbiased():
    model, posterior, x = fit(40)
    options = {"method": "top_glm", "samples": 3}
    draws = [posterior.predict(x, **options, seed=s).output_var.mean(1) for s in range(100)]
    draws, exact = torch.stack(draws), brute_force(model, posterior, x).diagonal(0, 1, 2).mean(1)
    assert ((draws.mean(0) - exact).abs() < 4 * draws.std(0) / 10).all()


def test_more_probes_are_spent_where_they_matter_and_no_example_depends_on_its_batch():
    _, posterior, x = fit(60, prior=3.0, gain=20.0)
    together, exact = posterior.predict(x, **MANY).probs, posterior.predict(x, method="glm").probs
    alone = torch.cat([posterior.predict(each[None], **MANY).probs for each in x])
    torch.testing.assert_close(together, alone)
    assert (together - exact).abs().max() < 0.03


def test_an_error_that_is_left_brings_a_warning():
    _, posterior, x = fit(60, prior=3.0, gain=20.0)
    with pytest.warns(UserWarning, match="standard error"):
        posterior.predict(x, method="top_glm")


def test_the_default_takes_at_most_twelve_passes_for_any_number_of_classes(monkeypatch):
    monkeypatch.setattr(predictor, "_LITTLE_WORK", 0)
    passes, jacobian = [], Trace.jacobian
    for classes in 130, 260:
        _, posterior, x = fit(classes)
        passes.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Trace, "jacobian", lambda t, v: passes.append(len(v)) or jacobian(t, v))
            assert posterior.predict(x).method == "top_glm"
        assert passes in ([6], [6, 6])
    assert posterior.predict(x, samples=10).method == "mc_glm"
    assert posterior.predict(x, link="probit").method == "mc_glm"


def test_a_masked_class_stays_impossible():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 9))
    model[2].bias.data[1:8] = -1e9
    x, y = torch.randn(20, 4), 8 * torch.randint(2, (20,))
    posterior = sublace.laplace(model, (x, y), "categorical", prior_precision=1.0)
    found, exact = (posterior.predict(x, method=m).probs for m in ("top_glm", "glm"))
    torch.testing.assert_close(found, exact)


def test_anything_but_one_softmax_is_refused():
    x = torch.randn(9, 4)
    posterior = sublace.laplace(nn.Linear(4, 5), (x, torch.randn(9, 5)), "gaussian")
    with pytest.raises(SublaceError, match="one softmax"):
        posterior.predict(x, method="top_glm")
