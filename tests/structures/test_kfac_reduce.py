"""KFAC-reduce where theory says that it is exact, and against its definition elsewhere."""

import dense
import oracle
import pytest
import torch
import zoo
from structures.test_structure_cases import PADDED, curvature_of, padded
from structures.test_structures import blocks_of
from torch import nn
from torch.nn import functional
from zoo.table import features, tokens

import sublace


def pooled(pool, *layers, width):
    return zoo.Net(
        lambda m, x, *mask: m.head(pool(m.body(x), *mask)),
        body=nn.Sequential(*layers),
        head=nn.Linear(width, 2),
    )


def over_tokens():
    layers = nn.Linear(3, 4), nn.Linear(4, 5, bias=False)
    return pooled(lambda h: h.mean(1), *layers, width=5), features(4, 3)


def over_pixels():
    layers = nn.Conv2d(2, 4, 3, stride=2, padding=1), nn.Conv2d(4, 6, 1)
    return pooled(lambda h: h.mean((2, 3)), *layers, width=6), features(2, 5, 4)


def over_unpadded_tokens():
    def pool(hidden, mask):
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    mask = torch.arange(4) <= tokens(4, 1)
    return pooled(pool, nn.Linear(3, 4), nn.Linear(4, 5), width=5), (features(4, 3), mask)


@pytest.mark.parametrize("builder", [over_tokens, over_pixels, over_unpadded_tokens])
def test_it_is_exact_for_a_linear_network_that_averages_its_positions(builder):
    case = zoo.make_case(builder, "gaussian")
    exact = blocks_of(case, case.ggn)
    oracle.assert_exact(curvature_of(case.fit(structure="kfac_reduce")), exact)
    assert (curvature_of(case.fit(structure="kfac")) - exact).norm() > 0.05 * exact.norm()


def test_a_pooled_embedding_gets_the_exact_block_of_each_token():
    def builder():
        return pooled(lambda h: h.mean(1), nn.Embedding(5, 3), width=3), tokens(5, 4)

    case = zoo.make_case(builder, "gaussian")
    found = curvature_of(case.fit(structure="kfac_reduce"))[:15, :15]
    oracle.assert_exact(found, case.ggn[:15, :15] * torch.block_diag(*torch.ones(5, 3, 3)))


def test_it_follows_its_definition_on_a_classifier(tmp_path):
    def builder():
        layers = nn.Conv2d(2, 3, 2, bias=False), nn.Tanh(), nn.Flatten(), nn.Linear(18, 3)
        return nn.Sequential(*layers), features(2, 4, 3)

    case, gradient_factor = zoo.make_case(builder), 0
    rest = case.model[1:]
    for value, target in zip(case.model[0](case.inputs).detach(), case.targets, strict=True):
        hessian = case.density.hessian(rest(value[None])[0].detach(), target)
        slopes = torch.autograd.functional.jacobian(rest, value[None]).reshape(3, 3, -1).sum(2)
        gradient_factor += slopes.T @ hessian @ slopes
    means = functional.unfold(case.inputs, 2).mean(2)
    case.fit(structure="kfac_reduce").save(tmp_path / "file")
    posterior = sublace.load(tmp_path / "file", case.model)
    expected = torch.kron(gradient_factor, means.T @ means / len(means))
    oracle.assert_exact(curvature_of(posterior)[:24, :24], expected)
    dense.assert_approximates(posterior, case)


def test_without_positions_it_is_kfac():
    case = zoo.build("classifier")
    oracle.assert_exact(*(case.fit(structure=s).precision() for s in ("kfac_reduce", "kfac")))


@pytest.mark.parametrize("builder", PADDED, ids=lambda builder: builder.__name__)
def test_more_padding_changes_nothing(builder):
    case, data = zoo.make_case(builder), []
    for (inputs, labels), extra in zip(case.data, (1, 4, 2), strict=True):
        pairs = zip(inputs, PADDED[builder], strict=True)
        data.append((tuple(padded(x, extra, v) for x, v in pairs), padded(labels, extra, -100)))
    dense.assert_same(*(case.fit(d, structure="kfac_reduce") for d in (data, None)), case)
