"""A call to predict does no work twice, and still notices a model that has changed."""

import pytest
import torch
from torch import nn

import sublace
from sublace import SublaceError
from sublace.base import fingerprint
from sublace.posteriors import weights

X, Y = torch.randn(60, 4, generator=torch.Generator().manual_seed(0)), torch.arange(60) % 3
pytestmark = pytest.mark.filterwarnings("ignore:.*(constant|worse)")


class Network(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.hidden, self.head, self.gain = nn.Linear(4, width), nn.Linear(width, 3), 1.0
        self.register_buffer("shift", torch.zeros(4))
        self.drop, self.batches = nn.Dropout(0.3), []

    def forward(self, x):
        self.batches.append(len(x))
        return self.head(self.drop(self.gain * self.hidden(x + self.shift).tanh()))


def fit(model):
    return sublace.laplace(model, (X, Y), "categorical", subset=["head.bias"], prior_precision=1.0)


def quiet(model):
    """The model without its count of batches, which is a change of its attributes."""
    model.batches = type("Sink", (), {"append": lambda *_: None})()
    return model


def test_the_weights_are_hashed_again_only_after_a_write(monkeypatch):
    posterior, hashed, checksum = fit(model := quiet(Network())), [], fingerprint.checksum
    monkeypatch.setattr(fingerprint, "checksum", lambda t: hashed.append(t) or checksum(t))
    posterior.predict(X[:1])
    hashed.clear()
    posterior.predict(X[:1])
    assert not hashed
    model.head.weight.detach().mul_(1)  # a write that changes nothing
    posterior.predict(X[:1])
    assert len(hashed) == 5


@torch.no_grad()
def write_one_entry(model):
    model.head.weight[1, 1] += 1


CHANGES = {
    "in place": write_one_entry,
    "through data": lambda model: model.head.weight.data.mul_(1.001),
    "through numpy": lambda model: model.hidden.bias.detach().numpy().fill(0),
    "new data": lambda model: setattr(model.head.bias, "data", torch.ones(3)),
    "new parameter": lambda model: setattr(model.head, "bias", nn.Parameter(torch.ones(3))),
    "buffer": lambda model: model.shift.add_(1),
    "new layer": lambda model: setattr(model, "extra", nn.Linear(1, 1)),
    "cast": lambda model: model.double(),
}


@pytest.mark.parametrize("width", [8, 50_000])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_a_call_is_noticed(change, width):
    posterior = fit(model := quiet(Network(width)))
    posterior.predict(X[:1])
    CHANGES[change](model)
    with pytest.raises(SublaceError, match="has changed"):
        posterior.predict(X[:1])


def test_one_entry_written_through_data_is_noticed_in_a_small_model():
    posterior = fit(model := quiet(Network(500)))
    posterior.predict(X[:1])
    model.hidden.weight.data[333, 1] += 1
    with pytest.raises(SublaceError, match="has changed"):
        posterior.predict(X[:1])


def test_an_attribute_or_a_hook_that_is_set_after_a_call_is_followed():
    posterior = fit(model := quiet(Network().eval()))
    posterior.predict(X)
    model.gain = 2.0
    torch.testing.assert_close(posterior.predict(X).output_mean, model(X))
    model.hidden.register_forward_hook(lambda _, __, output: output + 1)
    torch.testing.assert_close(posterior.predict(X).output_mean, model(X))


@pytest.mark.parametrize("validation", [None, (X + 1, Y)])
def test_probabilities_and_novelty_come_from_one_forward_pass(validation):
    model = Network()
    posterior = sublace.laplace(model, (X, Y), "categorical", validation=validation)
    whole = posterior.predict(X[:5]).novelty
    posterior.predict(X[:1])
    model.batches.clear()
    prediction = posterior.predict(X[:1])
    assert prediction.probs.shape == (1, 3) and prediction.epistemic > 0
    torch.testing.assert_close(prediction.novelty, whole[:1], rtol=1e-3, atol=1e-3)
    assert model.batches == [1]


def test_the_draws_of_dropout_share_a_pass_and_have_the_moments_of_separate_ones():
    posterior = sublace.dropout(model := Network(), "categorical")
    posterior.predict(X[:2], samples=2)
    model.batches.clear()
    prediction = posterior.predict(X[:2], samples=4000)
    assert model.batches == [8000]
    with torch.no_grad():
        variance = model.hidden(X[:2]).tanh().square() @ model.head.weight.square().T * 0.3 / 0.7
        mean = model.eval()(X[:2])
    assert ((prediction.output_mean - mean).abs() < 4 * (variance / 4000).sqrt()).all()
    torch.testing.assert_close(prediction.output_var, variance, rtol=0.12, atol=0)


class DropConnect(Network):
    def forward(self, x):
        return nn.functional.linear(self.drop(self.hidden(x)), self.drop(self.head.weight))


def test_a_mask_that_the_batch_shares_is_drawn_afresh_for_each_draw():
    posterior = sublace.dropout(model := DropConnect(), "categorical")
    variance = posterior.predict(X[:2], samples=1000).output_var
    expected = model.hidden(X[:2]).square() @ model.head.weight.square().T * (1 / 0.7**2 - 1)
    torch.testing.assert_close(variance, expected, rtol=0.25, atol=0)


def test_a_small_write_through_data_to_a_large_model_is_noticed_before_it_is_served():
    posterior = fit(model := quiet(Network(50_000)))
    posterior.predict(X[:1])
    model.hidden.weight.data[333, 1] += 1
    with pytest.raises(SublaceError, match="has changed"):
        posterior.to_module(X)


class Branching(Network):
    def forward(self, x):
        return super().forward(x) * (1 if self.head.bias.sum() > 0 else 2)


class Aliased(Network):
    def __init__(self):
        super().__init__()
        self.again = [self.head.bias]

    def forward(self, x):
        return super().forward(x) + self.again[0]


@pytest.mark.parametrize("kind", [Network, Branching, Aliased])
def test_draws_of_the_weights_side_by_side_equal_those_in_turn(kind, monkeypatch):
    posterior = sublace.prior(model := kind(), "categorical")
    posterior.predict(X[:2], samples=50, seed=1)
    model.batches.clear()
    together = posterior.predict(X[:2], samples=50).output_draws
    assert len(model.batches) == 2 or kind is not Network
    monkeypatch.setattr(weights, "_FEW_DRAWS", 50)
    torch.testing.assert_close(together, posterior.predict(X[:2], samples=50).output_draws)
