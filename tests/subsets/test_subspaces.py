"""Subsets of directions Q behave as the linear model with the Jacobian J Q."""

import dense
import oracle
import pytest
import torch
import zoo
from torch import nn

import sublace
from sublace import SublaceError

MODELS = [
    "heteroscedastic",
    "conv_grouped",
    "layer_norm",
    "embedding_padding_index",
    "tied_embedding_and_head",
    "multihead_attention",
    "lstm",
    "frozen_first_layer",
    "parametrised",
]
SIZE = 7
kinds = pytest.mark.parametrize("kind", ["eigenbasis", "subspace"])


def choose(function, case, data=None, **options):
    """Call `select`, `subnetwork` or `prune` on a case."""
    given = {"prior_precision": zoo.PRIOR, "reference": case.test_inputs, "forward": case.forward}
    data = case.data if data is None else data
    return function(case.model, data, case.likelihood, **given | options)


def directions(subset, case):
    """(weight, coordinate): Q, among all the weights."""
    basis = torch.zeros(case.size, len(subset), dtype=torch.float64)
    basis[subset.support.indices] = subset.lift(torch.eye(len(subset), dtype=torch.float64)).T
    return basis


def covariance_along(basis, precision):
    """Of the weights, when only those directions are random."""
    return basis @ torch.linalg.solve(basis.T @ precision @ basis, basis.T)


def changes(posterior, case, count):
    """(draw, weight), among all the weights."""
    found = torch.zeros(count, case.size, dtype=torch.float64)
    found[:, posterior.subset.support.indices] = dense.changes(posterior, case.model, count)
    return found


def some(kind, case):
    if kind == "subspace":
        return torch.randn(SIZE, case.size, dtype=torch.float64)
    return choose(sublace.select, case, size=SIZE, rule="eigendamage")


@kinds
@pytest.mark.parametrize("name", MODELS)
def test_full_and_diagonal_posteriors_are_exact(name, kind, unchanged):
    case = zoo.build(name)
    with unchanged(case.model):
        subset = some(kind, case)
        for structure in ("full", "diag"):
            posterior = case.fit(subset=subset, structure=structure)
            basis = directions(posterior.subset, case)
            oracle.assert_exact(basis.T @ basis, torch.eye(SIZE))
            precision = oracle.precision(basis.T @ case.ggn @ basis, zoo.PRIOR, structure)
            oracle.assert_exact(posterior.precision(), precision)
            dense.assert_predicts(posterior, case, basis @ precision.inverse() @ basis.T)


@kinds
def test_project_is_the_transpose_of_lift(kind):
    case = zoo.build("conv_grouped")
    subset = case.fit(subset=some(kind, case)).subset
    weights = torch.randn(2, 3, case.size, dtype=torch.float64)
    projected = subset.project(weights[..., subset.support.indices])
    oracle.assert_exact(projected, weights @ directions(subset, case))


def test_given_directions_are_orthonormalised_in_their_order():
    case = zoo.build("classifier")
    vectors, expected = some("subspace", case) * torch.logspace(-6, 6, SIZE)[:, None], []
    for vector in vectors:
        new = vector - sum(vector @ earlier * earlier for earlier in expected)
        expected.append(new / new.norm())
    oracle.assert_exact(directions(case.fit(subset=vectors).subset, case).T, torch.stack(expected))


def test_a_rotation_of_all_the_weights_is_the_full_posterior():
    case = zoo.build("classifier")
    posterior = case.fit(subset=torch.randn(case.size, case.size))
    oracle.assert_exact(posterior.precision(), case.precision())
    oracle.assert_exact(posterior.log_evidence(), case.fit().log_evidence())
    dense.assert_predicts(posterior, case, case.precision().inverse())


@kinds
@pytest.mark.parametrize("structure", ["low_rank", "implicit"])
@pytest.mark.parametrize("name", ["regressor", "conv_grouped"])
def test_matrix_free_posteriors(name, structure, kind):
    case = zoo.build(name)
    posterior = case.fit(subset=some(kind, case), **dense.options(structure))
    basis = directions(posterior.subset, case)
    curvature = basis.T @ case.ggn @ basis
    if structure == "implicit":
        draws = changes(posterior, case, dense.DRAWS)
        dense.assert_drawn_from(draws @ basis, oracle.precision(curvature, zoo.PRIOR))
        covariance = draws.T @ draws / dense.DRAWS
    else:
        values, vectors = torch.linalg.eigh(curvature)
        values[: -dense.options(structure)["rank"]] = 0
        precision = oracle.precision(vectors * values @ vectors.T, zoo.PRIOR)
        oracle.assert_exact(posterior.precision(), precision, 1e-6)
        covariance = basis @ posterior.precision().inverse() @ basis.T
    dense.assert_predicts(posterior, case, covariance)


@kinds
@pytest.mark.parametrize("name", ["conv_grouped", "tied_embedding_and_head"])
def test_every_predictive(name, kind, unchanged):
    case = zoo.build(name)
    posterior = case.fit(subset=some(kind, case))
    basis = directions(posterior.subset, case)
    covariance = covariance_along(basis, case.precision())
    with unchanged(case.model):
        draws = changes(posterior, case, 400)
        oracle.assert_exact(draws @ basis @ basis.T, draws)
        dense.assert_drawn_from(draws @ basis, basis.T @ case.precision() @ basis)
        for which in ("predictive", "fisher", "covariance"):
            options = {"method": "lr_glm", "rank": SIZE, "directions": which}
            dense.assert_predicts(posterior, case, covariance, **options)
        sampled = posterior.predict(case.test_inputs, method="mc_glm", samples=400).output_var
        exact = dense.variance(case.test, covariance)
        torch.testing.assert_close(sampled, exact, rtol=6 / 200**0.5, atol=1e-20)

        # Under a tight prior the real network is linear.
        tight = posterior.with_prior(1e10)
        sampled = tight.predict(case.test_inputs, method="mc", samples=200).output_var
        exact = tight.predict(case.test_inputs).output_var
        torch.testing.assert_close(sampled, exact, rtol=6 / 100**0.5, atol=1e-20)


@kinds
@pytest.mark.parametrize("centre", ["zero", "number", "model"])
def test_the_evidence_and_the_penalty_see_the_projected_weights(centre, kind):
    case, other = zoo.build("classifier"), zoo.randomise(zoo.build("classifier").model)
    elsewhere = nn.utils.parameters_to_vector(other.parameters()).detach()
    given, mean = {"zero": (None, 0), "number": (0.3, 0.3), "model": (other, elsewhere)}[centre]
    posterior = case.fit(subset=some(kind, case), prior_mean=given)
    basis = directions(posterior.subset, case)
    precision, offset = basis.T @ case.precision() @ basis, (case.train.weights - mean) @ basis
    fitted = oracle.log_likelihood(case.train, case.targets, case.density)
    evidence = oracle.log_evidence(fitted, offset, precision, zoo.PRIOR)
    oracle.assert_exact(posterior.log_evidence(), evidence)
    change = (elsewhere - case.train.weights) @ basis
    oracle.assert_exact(posterior.penalty(other).detach(), change @ precision @ change / 2)


def test_eigenbasis_coordinates_take_their_layer_s_prior():
    case = zoo.build("classifier")
    by_name = {"0.weight": 3.0, "0.bias": 3.0, "2.weight": 0.2, "2.bias": 0.2}
    subset = choose(sublace.select, case, size=20, rule="eigendamage")
    precision = case.precision(prior=case.train.per_weight(by_name))
    covariance = covariance_along(directions(subset, case), precision)
    fitted = case.fit(subset=subset, prior_precision=by_name)
    for posterior in (fitted, case.fit(subset=subset).with_prior(by_name)):
        assert posterior.prior_precision == by_name
        dense.assert_predicts(posterior, case, covariance)


@kinds
def test_updating_saving_and_loading(kind, tmp_path):
    case = zoo.build("conv_grouped")
    subset = some(kind, case)
    saved = case.fit(case.data[:1], subset=subset).update(case.data[1:])
    oracle.assert_exact(saved.precision(), case.fit(subset=subset).precision())
    saved.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", zoo.build("conv_grouped").model)

    def answers(posterior):
        found = posterior.predict(case.test_inputs).output_var, posterior.log_evidence()
        return [*found, *posterior.sample(2), directions(posterior.subset, case)]

    torch.testing.assert_close(answers(loaded), answers(saved), rtol=0, atol=0)
    assert loaded.summary() == saved.summary()


@kinds
def test_what_directions_cannot_do_is_a_clear_error(kind):
    case = zoo.build("classifier")
    subset = case.fit(subset=some(kind, case)).subset
    with pytest.raises(SublaceError, match="no indices"):
        _ = subset.indices
    with pytest.raises(SublaceError, match="share a prior"):
        case.fit(subset=subset, prior_precision={"*.weight": 1.0, "*.bias": 2.0})
    with pytest.raises(SublaceError, match="this model"):
        zoo.build("conv2d").fit(subset=subset)
    for structure in dense.KRONECKER:
        with pytest.raises(SublaceError, match="whole"):
            case.fit(subset=subset, structure=structure)


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (torch.ones(2, 42), "43 candidate weights"),
        (torch.ones(0, 43), "43 candidate weights"),
        (torch.eye(44, 43), "43 candidate weights"),
        (torch.ones(2, 43), "Direction 1"),
        (torch.zeros(1, 43), "Direction 0"),
        (torch.full((1, 43), torch.nan), "Direction 0"),
        (torch.full((1, 43), torch.inf), "Direction 0"),
    ],
)
def test_bad_directions_are_refused(vectors, message):
    with pytest.raises(SublaceError, match=message):
        zoo.build("classifier").fit(subset=vectors)
