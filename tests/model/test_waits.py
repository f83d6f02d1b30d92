"""A later chunk waits for a GPU at most five times, and loses no check."""

import math

import oracle
import pytest
import torch
import zoo
from synchronisations import PretendDevice
from torch import nn

import sublace
from sublace import SublaceError

EXAMPLES, LENGTH, VOCABULARY, BATCH, CHUNK = 54, 8, 20, 9, 18
MOST_WAITS = 5


def mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    return model, {"input": torch.randn(EXAMPLES, 4)}, torch.randint(3, (EXAMPLES,)), "categorical"


def regression():
    model, inputs, _, _ = mlp()
    return model, inputs, torch.randn(EXAMPLES, 3), sublace.Gaussian(0.5)


def _classifier(family, **more):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "vocab_size": VOCABULARY, "num_labels": 3}
    depth = {"num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes, **depth, **more)
    model = getattr(transformers, f"{family}ForSequenceClassification")(config)
    mask = (torch.arange(LENGTH) < torch.randint(5, LENGTH + 1, (EXAMPLES, 1))).long()
    inputs = {"input_ids": torch.randint(1, VOCABULARY, mask.shape) * mask, "attention_mask": mask}
    return model.eval(), inputs, torch.randint(3, (EXAMPLES,)), "categorical"


def bert():
    return _classifier("Bert", max_position_embeddings=LENGTH)


def llama():
    return _classifier("Llama")


@pytest.fixture
def device(monkeypatch):
    """A pretended GPU on which a chunk spans two batches."""
    monkeypatch.setattr("sublace.model.runner.Runner.examples_that_fit", lambda *_, **__: CHUNK)
    return PretendDevice(monkeypatch)


def cut(data):
    starts = range(0, EXAMPLES, BATCH)
    return [{key: value[s : s + BATCH].clone() for key, value in data.items()} for s in starts]


def fit(model, data, likelihood, structure):
    weights = sum(parameter.numel() for parameter in model.parameters())
    subset = torch.arange(0, weights, 7) if structure == "full" else "all"
    options = {"subset": subset, "structure": structure, "prior_precision": 1.0}
    return sublace.laplace(model, data, likelihood, **options)


def assert_few_waits(device):
    """Check the worst chunk after a first, since the last call."""
    worst, device.passes = max(device.later_chunks(), key=len), []
    assert 0 < len(worst) <= MOST_WAITS, "\n".join(worst)


def test_the_count_sees_reads_and_copies(device):
    values = torch.randn(4)
    with device:
        values.sum().item(), bool(values.any()), values[values > 0], values.unique(), values.cpu()
        values[[0, 1]], torch.ones(4).to(values.device)
        assert len(device.waits) == 7
        values.square().sum(), torch.ones(4).sum().item()
        assert len(device.waits) == 7


@pytest.mark.parametrize(("structure", "on_host"), [("full", True), ("kfac", False)])
@pytest.mark.parametrize("build", [mlp, regression, bert, llama])
def test_a_later_chunk_seldom_waits(build, structure, on_host, device):
    model, inputs, labels, likelihood = build()
    data, unlabelled = cut(inputs | {"labels": labels}), cut(inputs)
    device.on_host((data, unlabelled) if on_host else ())
    expected = fit(model, data, likelihood, structure).predict(unlabelled).output_var
    device.passes.clear()
    with device:
        posterior = fit(model, data, likelihood, structure)
        assert_few_waits(device)
        variances = posterior.predict(unlabelled).output_var
        assert_few_waits(device)
    torch.testing.assert_close(variances, expected, rtol=1e-3, atol=0)


def test_a_later_chunk_of_the_default_posterior_seldom_waits(device):
    model, inputs, labels, likelihood = mlp()
    posterior = sublace.subnetwork(model, inputs | {"labels": labels}, likelihood, size=10)
    device.passes.clear()
    with device:
        posterior.predict(cut(inputs))
    assert_few_waits(device)


@pytest.mark.parametrize(
    ("build", "key", "value", "message"),
    [
        (mlp, "input", math.nan, "the inputs hold NaN"),
        (mlp, "labels", 3, "the label 3 is out of range"),
        (mlp, "labels", 0.5, "a label is not an integer"),
        (mlp, "labels", math.nan, "the targets hold NaN"),
        (regression, "labels", math.inf, "the targets hold NaN"),
        (regression, "labels", 1e30, "a target has no finite log-likelihood"),
    ],
)
def test_a_check_that_is_put_off_still_names_its_batch(build, key, value, message, device):
    model, inputs, labels, likelihood = build()
    data = cut(inputs | {"labels": labels.float()})
    data[-1][key][2] = value
    with device, pytest.raises(SublaceError, match=f"In batch 5 of the data, {message}"):
        fit(model, data, likelihood, "kfac")


@pytest.mark.parametrize("change", [torch.neg, lambda x: x.flip(0), lambda x: x.nextafter(2 * x)])
def test_inputs_on_a_device_that_change_before_their_novelty_is_read_are_noticed(change, device):
    model, inputs, labels, likelihood = mlp()
    posterior, batches = fit(model, inputs | {"labels": labels}, likelihood, "kfac"), cut(inputs)
    with device:
        first, second = posterior.predict(batches), posterior.predict(batches)
        assert first.novelty.shape == (EXAMPLES,)
        batches[3]["input"].copy_(change(batches[3]["input"]))
        with pytest.raises(SublaceError, match="inputs"):
            _ = second.novelty


@pytest.mark.parametrize("name", ["gpt2", "packed_sequences"])
def test_masking_the_padding_gives_the_factors_that_dropping_it_does(name, monkeypatch):
    case = zoo.build(name)
    expected = case.fit(structure="kfac").precision()
    with PretendDevice(monkeypatch):
        posterior = case.fit(structure="kfac")
    oracle.assert_exact(posterior.precision(), expected, 1e-6)
