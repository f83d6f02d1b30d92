"""The forms of data and of files mean the same to the approximate structures."""

import oracle
import pytest
import torch
import zoo
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import sublace

pytestmark = pytest.mark.parametrize("kind", ["kfac", "ekfac", "inf", "low_rank", "implicit"])


def variances(case, kind, data=None, likelihood=None):
    rank = {"rank": 16} if kind == "implicit" else {}
    posterior = case.fit(data, likelihood, structure=kind, **rank)
    return posterior.predict(case.test_inputs).output_var.flatten()


def test_the_shapes_of_scalar_outputs_and_targets(kind):
    model, x, y = nn.Linear(3, 1).double(), torch.randn(9, 3).double(), torch.randn(9).double()
    found = [
        sublace.laplace(network, (x, targets), "gaussian", structure=kind, prior_precision=1.0)
        .predict(x)
        .total.flatten()
        for network in (model, nn.Sequential(model, nn.Flatten(0)))
        for targets in (y, y[:, None])
    ]
    for other in found[1:]:
        oracle.assert_exact(other, found[0])


def test_containers_and_one_hot_targets(kind):
    case = zoo.build("classifier")
    examples = TensorDataset(case.inputs, case.targets)

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(examples)

    expected = variances(case, kind)
    for data in (
        examples,
        Stream(),
        DataLoader(examples, batch_size=2),
        {"input": case.inputs, "labels": case.targets},
        ([case.inputs], nn.functional.one_hot(case.targets, 3)),
    ):
        oracle.assert_exact(variances(case, kind, data), expected)


def test_one_logit_with_binary_targets(kind):
    model, data = nn.Linear(3, 1).double(), (torch.randn(9, 3).double(), torch.arange(9) % 2)
    first, second = (
        sublace.laplace(model, data, name, structure=kind, prior_precision=1.0).predict(data[0])
        for name in ("categorical", "bernoulli")
    )
    oracle.assert_exact(first.probs, second.probs)


def test_an_ambiguous_class_axis_asks_for_dim(kind):
    model, data = nn.Conv2d(1, 3, 1), (torch.randn(4, 1, 3, 3), torch.randint(3, (4, 3, 3)))
    with pytest.raises(sublace.SublaceError, match="dim="):
        sublace.laplace(model, data, "categorical", structure=kind)
    posterior = sublace.laplace(model, data, sublace.Categorical(dim=1), structure=kind)
    oracle.assert_exact(posterior.predict(data[0]).probs.sum(1), torch.ones(4, 3, 3), 1e-5)


def test_files_are_refused_beside_other_weights_or_when_truncated(kind, tmp_path):
    case, path = zoo.build("classifier"), tmp_path / "posterior.safetensors"
    case.fit(structure=kind).save(path)
    with pytest.raises(sublace.SublaceError, match=r"'0\.weight'"):
        sublace.load(path, zoo.randomise(zoo.build("classifier").model))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(sublace.SublaceError, match="truncated"):
        sublace.load(path, case.model)
