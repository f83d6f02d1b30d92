"""The pass of moments, against closed forms and against sampling."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import sublace
from sublace import SublaceError

LIKELIHOOD = sublace.Gaussian(0.3)
DRAWS = 20_000


def fit(model, x, prior=1e3, likelihood=LIKELIHOOD, **options):
    y = model.eval()(x).detach()
    y = y if likelihood is LIKELIHOOD else y.argmax(1)
    options = {"structure": "diag", "prior_precision": prior} | options
    return sublace.laplace(model, (x, y), likelihood, **options)


def mlp(activation, inputs=3, outputs=2):
    layers = nn.Linear(inputs, 24), activation, nn.Linear(24, 24), activation
    return nn.Sequential(*layers, nn.Linear(24, outputs)).double()


def sample(posterior, model, x, input_var=0.0, draws=DRAWS):
    """The real network's outputs under draws of all the weights and the inputs."""
    values, vectors = torch.linalg.eigh(posterior.covariance())
    changes = torch.randn(draws, len(values)).double() * values.clamp(min=0).sqrt() @ vectors.T
    means, weights = posterior.mean(), {}
    for name, change in posterior.subset.split(changes).items():
        weights[name] = means[name] + change.view(-1, *means[name].shape)
    noisy = x + torch.randn(draws, *x.shape) * torch.as_tensor(input_var).sqrt()
    with torch.no_grad():
        return torch.vmap(lambda w, x: functional_call(model, w, (x,)))(weights, noisy)


def assert_like(prediction, draws, share):
    """The mean is within a `share` of the deviation, and so is the deviation."""
    deviation = draws.std(0)
    assert ((prediction.output_mean - draws.mean(0)).abs() / deviation).max() < share
    assert (prediction.output_var.sqrt() / deviation - 1).abs().max() < share


@pytest.mark.parametrize("structure", ["diag", "full", "kfac"])
@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (5, 3), (5, 1)])
def test_a_linear_model_is_exact(structure, shape, unchanged):
    model, x = nn.Linear(3, 1).double(), torch.randn(5, 3).double()
    posterior, input_var = fit(model, x, 1.0, structure=structure), torch.rand(shape).double()
    with unchanged(model):
        prediction = posterior.predict(x, method="moments", input_var=input_var, memory=2000)
    covariance, design = posterior.covariance(), torch.cat([x, torch.ones(5, 1)], 1)
    squares = model.weight[0].detach() ** 2 + covariance.diagonal()[:3]
    expected = (design @ covariance * design).sum(1) + input_var.expand(5, 3) @ squares
    assert prediction.method == "moments"
    assert_close(prediction.output_mean, model(x).detach())
    assert_close(prediction.output_var[:, 0], expected)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(inplace=True), nn.Tanh(), nn.GELU()])
def test_one_hidden_layer_of_independent_weights_is_exact(activation):
    model = nn.Sequential(nn.Linear(2, 6), activation, nn.Linear(6, 1)).double()
    posterior, x = fit(model, torch.randn(2, 2).double(), 2.0), torch.randn(4, 2).double()
    draws = sample(posterior, model, x, draws=200_000)
    assert_like(posterior.predict(x, method="moments"), draws, 0.01)


def test_a_wide_input_to_a_tanh_is_integrated_finely():
    model, x = (
        nn.Sequential(nn.Linear(1, 1), nn.Tanh()).double(),
        torch.arange(9.0).double()[:, None],
    )
    nn.init.ones_(model[0].weight)
    prediction = fit(model, x, 1e12).predict(x, method="moments", input_var=100.0)
    quantiles = torch.special.ndtri((torch.arange(DRAWS).double() + 0.5) / DRAWS)
    assert_like(prediction, model(x + 10 * quantiles[:, None, None]).detach(), 0.01)


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()])
@pytest.mark.parametrize(("prior", "input_var"), [(50, 0.0), (1e6, 0.05), (1e3, 0.05)])
def test_a_deep_network_is_near_sampling(activation, prior, input_var):
    model, x = mlp(activation), torch.randn(6, 3).double()
    posterior = fit(model, x, prior)
    prediction = posterior.predict(x, method="moments", input_var=input_var)
    assert_like(prediction, sample(posterior, model, x, input_var, 4000), 0.12)


def test_correlated_weights_keep_their_correlations():
    model, x = mlp(nn.Tanh()), torch.randn(200, 3).double()
    posterior = fit(model, x, 1.0, structure="full", subset="last_layer")
    plain = posterior.predict(x[:4], method="moments")
    assert_close(plain.output_var, posterior.predict(x[:4]).output_var)
    noisy = posterior.predict(x[:4], method="moments", input_var=0.05)
    assert_like(noisy, sample(posterior, model, x[:4], 0.05), 0.05)


class Mixed(nn.Module):
    """One of each kind of operation that has a rule."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.gate, self.last_norm, self.head = nn.Linear(8, 64), nn.LayerNorm(32), nn.Linear(32, 2)
        self.norm.running_var.fill_(0.25)

    def forward(self, x):
        x = nn.functional.dropout(self.norm(self.conv(x)), training=self.training).tanh_()
        x = torch.cat([nn.functional.avg_pool2d(x, 2).mean((2, 3)), x.sum(2)[..., 0] / 2], 1)
        value, gate = self.gate(x.view(len(x), -1)).chunk(2, dim=1)
        value = 1 - value * gate.sigmoid()
        value += 0.5
        return self.head(self.last_norm(value.T.T))


@pytest.mark.parametrize(("subset", "input_var"), [("head.*", 1e-3), (["gate.*", "last*"], 0.0)])
def test_other_layers_are_near_sampling(subset, input_var):
    model, x = Mixed().double(), torch.randn(3, 1, 4, 4).double()
    posterior = fit(model, x, 1e5, subset=subset)
    prediction = posterior.predict(x, method="moments", input_var=input_var)
    assert_like(prediction, sample(posterior, model, x, input_var, 4000), 0.1)


def test_a_pool_averages_independent_noise():
    model = nn.Sequential(nn.Embedding(6, 2), nn.Flatten(), nn.AvgPool1d(4))
    posterior = fit(model.double(), tokens := torch.arange(6).view(1, 6))
    expected = posterior.predict(tokens, method="glm").output_var
    assert_close(posterior.predict(tokens, method="moments").output_var, expected)


def test_many_inputs_take_random_directions():
    model, x = nn.Linear(300, 200).double(), torch.randn(1, 300).double()
    prediction = fit(model, x, 1e12).predict(x, method="moments", input_var=1.0)
    ratios = prediction.output_var[0] / model.weight.detach().square().sum(1)
    assert abs(ratios.mean() - 1) < 0.03
    assert ratios.std() < 0.15  # the root of 2 / 128 is 0.125


@pytest.mark.parametrize("classes", [3, 40])
@pytest.mark.parametrize("structure", ["diag", "kfac"])
def test_noise_softens_a_classifier_that_ends_in_a_softmax(classes, structure):
    body, x = nn.Linear(3, classes).double(), torch.randn(8, 3).double()
    options = {"likelihood": "categorical", "structure": structure}
    posterior = fit(nn.Sequential(body, nn.Softmax(1)), x, 30.0, **options)
    assert_close(posterior.predict(x, method="moments").probs, posterior.predict(x).probs)
    draws = sample(fit(body, x, 30.0, **options), body, x, 1.0, 4000).softmax(-1).mean(0)
    errors = [posterior.predict(x, method="moments", input_var=v).probs - draws for v in (1.0, 0.0)]
    assert errors[0].abs().mean() < errors[1].abs().mean()


def test_a_mean_field_posterior_is_near_sampling():
    model, x = (
        nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).double(),
        torch.randn(9, 2),
    )
    data, options = (x.double(), x[:, :1].double()), {"subset": "all", "steps": 20}
    posterior = sublace.variational(model, data, LIKELIHOOD, family="mean_field", **options)
    prediction = posterior.predict(data[0], method="moments")
    assert_like(prediction, sample(posterior, model, data[0]), 0.04)
    with pytest.raises(SublaceError, match="needs independent weights"):
        sublace.variational(model, data, LIKELIHOOD, family="full", **options).predict(
            x, method="moments"
        )


def test_batches_do_not_matter():
    model, x = mlp(nn.ReLU()).float(), torch.randn(7, 3)
    posterior, options = fit(model, x), {"method": "moments", "input_var": torch.rand(7, 3).numpy()}
    batched = posterior.predict(DataLoader(TensorDataset(x), batch_size=2), memory=1e3, **options)
    with torch.inference_mode():
        assert_close(batched.output_var, posterior.predict(x.clone(), **options).output_var)


class After(nn.Linear):
    """A function of a linear layer's output."""

    def __init__(self, function):
        super().__init__(3, 2)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


@pytest.mark.parametrize(
    ("function", "input_var"),
    [
        (lambda h: h * h, 1.0),
        (lambda h: h * (h + 1), 1.0),
        (lambda h: h.clamp(min=0), 9.0),
        (lambda h: nn.functional.linear(input=h, weight=torch.ones(1, 2).type_as(h)), 1.0),
        (lambda h: torch.layer_norm(nn.functional.pad(h, (0, 2), value=1.0), (4,))[:, :2], 1e-4),
    ],
)
def test_products_clamps_and_any_form_of_call_are_near_sampling(function, input_var):
    model, x = After(function).double(), torch.randn(3, 3).double()
    posterior = fit(model, x, 1e12)
    prediction = posterior.predict(x, method="moments", input_var=input_var)
    assert_like(prediction, sample(posterior, model, x, input_var), 0.06)


def test_variances_may_be_a_series_and_go_to_evaluate():
    posterior = fit(nn.Linear(3, 1), x := torch.randn(5, 3))
    options = {"method": "moments", "input_var": pd.Series([1.0, 2.0, 0.0], list("abc"))}
    expected = posterior.predict(x, method="moments", input_var=[1, 2, 0]).log_prob(x[:, :1])
    found = sublace.evaluate(posterior, (x, x[:, :1]), **options)["log_likelihood"]
    assert found == pytest.approx(float(expected.mean()))


def fill_a_view(h):
    (filled := torch.zeros_like(h))[:, :1].add_(h[:, :1])
    return filled


def fill_under_a_view(h):
    view = (filled := torch.zeros_like(h))[:, :1]
    filled += h
    return view


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_does_not_swallow_the_variance():
    model = nn.Sequential(nn.Linear(3, 2), torch.jit.script(nn.Tanh()), nn.Linear(2, 1))
    with pytest.raises(SublaceError, match="TorchScript"):
        fit(model, x := torch.randn(4, 3)).predict(x, method="moments")


class Writes(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        output[:, 0].mul_(2)
        return output


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (mlp(nn.Softmin(1)), {}, r"through the model's softmin\(\)"),
        (Writes(3, 2), {}, "change in place"),
        (After(fill_a_view), {}, "change in place"),
        (After(fill_under_a_view), {}, "change in place"),
        (nn.Linear(3, 1), {"input_var": -1}, "not negative"),
        (nn.Linear(3, 1), {"input_var": "small"}, "must be a number"),
        (nn.Linear(3, 1), {"input_var": torch.ones(4)}, r"shape \(4,\)"),
        (nn.Linear(3, 1), {"input_var": torch.ones(9, 3)}, r"shape \(9, 3\)"),
        (nn.Linear(3, 1), {"input_var": torch.ones(2, 3)}, r"shape \(2, 3\)"),
        (nn.Linear(3, 1), {"input_var": 1, "method": "glm"}, 'is for method="moments"'),
        (nn.Linear(3, 1), {"covariance": "joint"}, "neither a covariance"),
    ],
)
def test_what_it_cannot_do_is_refused(model, options, message):
    posterior = fit(model.double(), x := torch.randn(4, 3).double())
    with pytest.raises(SublaceError, match=message):
        posterior.predict(x, **{"method": "moments"} | options)
