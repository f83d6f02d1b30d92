"""Every structure against its own dense form, and against the GGN where theory says how."""

import copy
import itertools

import dense
import oracle
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional
from zoo.table import features, parameter

import sublace
from sublace import SublaceError

MODELS = ["regressor", "conv_grouped", "layer_norm", "tied_embedding_and_head", "gpt2"]
every = pytest.mark.parametrize("structure", dense.EVERY)
explicit = pytest.mark.parametrize("structure", dense.EXPLICIT)
models = pytest.mark.parametrize("name", MODELS)


def fit(case, structure, *data, **options):
    return case.fit(*data, **dense.options(structure) | options)


def layer_of(name):
    return name.rpartition(".")[0]


def uneven_prior(case):
    """One precision for each layer, by name and by weight."""
    layers = list(dict.fromkeys(map(layer_of, case.train.owners)))
    by_name = {name: 0.5 + layers.index(layer_of(name)) for name in case.train.owners}
    return by_name, case.train.per_weight(by_name)


def curvature_of(posterior, prior=zoo.PRIOR):
    precision = posterior.precision()
    return precision - (prior * torch.ones_like(precision[0])).diag()


def evidence(case, curvature, prior):
    fitted = oracle.log_likelihood(case.train, case.targets, case.density)
    return oracle.log_evidence(
        fitted, case.train.weights, oracle.precision(curvature, prior), prior
    )


@every
@models
def test_predictions_and_draws_are_those_of_the_dense_form(name, structure):
    case = zoo.build(name)
    by_name, prior = uneven_prior(case)
    posterior = fit(case, structure, prior_precision=by_name)
    covariance = dense.covariance(posterior, case.model)
    dense.assert_predicts(posterior, case, covariance)
    between = posterior.predict(case.test_inputs, covariance="outputs").output_cov
    oracle.assert_exact(between, case.test.jacobians @ covariance @ case.test.jacobians.mT)
    if structure == "implicit":
        count, precision = dense.DRAWS, case.precision(prior=prior)
    else:
        count, precision = 3000 if name == "regressor" else 300, posterior.precision()
    dense.assert_drawn_from(dense.changes(posterior, case.model, count), precision)


@explicit
@pytest.mark.parametrize("name", MODELS[:4])
def test_another_prior_and_its_evidence(name, structure):
    case = zoo.build(name)
    posterior = fit(case, structure)
    curvature = curvature_of(posterior)
    for given, prior in [(zoo.PRIOR,) * 2, (0.01, 0.01), uneven_prior(case)]:
        changed, precision = posterior.with_prior(given), oracle.precision(curvature, prior)
        oracle.assert_exact(changed.precision(), precision)
        oracle.assert_exact(changed.log_evidence(), evidence(case, curvature, prior))
        dense.assert_predicts(changed, case, torch.linalg.inv(precision))
    oracle.assert_exact(fit(case, structure, prior_precision=given).precision(), precision)
    oracle.assert_exact(curvature_of(posterior), curvature)


@explicit
@pytest.mark.parametrize("tuning", ["evidence", "evidence_per_layer"])
@pytest.mark.parametrize("name", MODELS[:4])
def test_a_tuned_prior_maximises_the_evidence(name, tuning, structure):
    case = zoo.build(name)
    untuned, tuned = fit(case, structure), fit(case, structure, prior_precision=tuning)
    found, curvature = tuned.prior_precision, curvature_of(untuned)
    assert isinstance(found, float) == (tuning == "evidence")
    assert untuned.with_prior(tuning).prior_precision == pytest.approx(found, rel=1e-3)
    prior = case.train.per_weight(
        dict.fromkeys(case.train.owners, found) if tuning == "evidence" else found
    )
    best = evidence(case, curvature, prior)
    oracle.assert_exact(tuned.log_evidence(), best)
    groups = [layer_of(owner) * (tuning != "evidence") for owner in case.train.owners]
    for group, factor in itertools.product(set(groups), (0.97, 1.03)):
        moved = torch.where(torch.tensor([g == group for g in groups]), prior * factor, prior)
        assert evidence(case, curvature, moved) < best + 1e-7


@pytest.mark.parametrize("tuning", ["evidence", "evidence_per_layer"])
@pytest.mark.parametrize("name", ["regressor", "classifier"])
def test_implicit_tunes_its_prior_as_full_does(name, tuning):
    case = zoo.build(name)
    tuned = case.fit(structure="implicit", rank=2000, prior_precision=tuning)
    found = tuned.prior_precision
    assert found == pytest.approx(case.fit(prior_precision=tuning).prior_precision, rel=0.15)
    prior = found if tuning == "evidence" else case.train.per_weight(found)
    dense.assert_drawn_from(dense.changes(tuned, case.model, 2000), case.precision(prior=prior))


@explicit
@models
def test_the_penalty_is_the_quadratic_form(name, structure):
    case, other = zoo.build(name), zoo.randomise(zoo.build(name).model)
    posterior = fit(case, structure)
    change = nn.utils.parameters_to_vector(other.parameters()).detach() - case.train.weights
    penalty = posterior.penalty(other)
    penalty.backward()
    gradient = torch.cat([value.grad.flatten() for value in other.parameters()])
    oracle.assert_exact(penalty.detach(), change @ posterior.precision() @ change / 2)
    oracle.assert_exact(gradient, posterior.precision() @ change)
    assert posterior.penalty(case.model) == 0


@explicit
@models
def test_an_update_adds_the_new_curvature(name, structure):
    case = zoo.build(name)
    rank = {"rank": case.size} if structure == "low_rank" else {}
    first = fit(case, structure, case.data[:1], **rank)
    before, updated = curvature_of(first), first.update(case.data[1:])
    new = oracle.ggn(case.train.rows(slice(4, None)), case.targets[4:], case.density)
    after = curvature_of(updated)
    if structure in ("kfac", "ekfac"):  # what is added is the projection on the old basis
        for in_the_basis in (before, after, torch.eye(case.size)):
            error = ((after - before - new) * in_the_basis).sum()
            assert error.abs() < 1e-9 * new.norm() * in_the_basis.norm()
    elif structure == "inf":
        assert (after - case.ggn).diagonal().min() > -1e-9
        assert torch.isclose(after.diagonal(), case.ggn.diagonal()).double().mean() > 0.5
    else:
        oracle.assert_exact(after, case.ggn.diagonal().diag() if structure == "diag" else case.ggn)
    oracle.assert_exact(updated.log_evidence(), evidence(case, after, zoo.PRIOR))
    dense.assert_approximates(updated, case)
    oracle.assert_exact(curvature_of(first), before)


@explicit
def test_continual_learning_on_a_linear_model_is_learning_all_at_once(structure):
    # Orthogonal inputs make the curvature diagonal, which every structure holds exactly.
    def task(scales):
        inputs = torch.linalg.qr(features(3)).Q * torch.tensor(scales)
        return inputs, features(1)

    def train(inputs, targets, penalty):
        optimiser = torch.optim.LBFGS(
            model.parameters(), max_iter=100, tolerance_change=0, line_search_fn="strong_wolfe"
        )

        def loss():
            optimiser.zero_grad()
            value = (model(inputs) - targets).square().sum() / 2 + penalty(model)
            value.backward()
            return value

        optimiser.step(loss)

    model = nn.Linear(3, 1, bias=False).double()
    first, second = task([1.0, 2.0, 3.0]), task([4.0, 0.5, 1.0])
    train(*first, lambda m: m.weight.square().sum() / 2)
    likelihood = sublace.Gaussian(noise=1.0)
    posterior = sublace.laplace(model, first, likelihood, structure=structure, prior_precision=1.0)
    train(*second, posterior.penalty)
    with pytest.raises(SublaceError, match="changed"):
        posterior.update(second)
    posterior = posterior.update(second, model=model)

    inputs, targets = map(torch.cat, zip(first, second, strict=True))
    precision = oracle.precision(inputs.T @ inputs, 1.0)
    oracle.assert_exact(posterior.precision(), precision)
    mean = inputs @ torch.linalg.solve(precision, inputs.T @ targets)
    oracle.assert_exact(posterior.predict(inputs).mean, mean, 1e-6)
    assert posterior.penalty(model) == 0
    with pytest.raises(SublaceError, match="evidence"):
        posterior.log_evidence()


@explicit
def test_an_update_at_other_weights_is_centred_there(structure, tmp_path, unchanged):
    case = zoo.build("classifier")
    moved, first = zoo.randomise(copy.deepcopy(case.model)), fit(case, structure)
    with unchanged(moved), unchanged(case.model):
        first.update(case.data, model=moved).save(tmp_path / "file")
    updated, linear = sublace.load(tmp_path / "file", moved), oracle.linearise(moved, case.inputs)
    prediction = updated.predict(case.inputs)
    oracle.assert_exact(prediction.output_mean, linear.outputs)
    oracle.assert_exact(prediction.output_var, oracle.output_variance(linear, updated.precision()))
    if structure == "full":
        new = oracle.ggn(linear, case.targets, case.density)
        oracle.assert_exact(updated.precision(), case.precision() + new)
    with pytest.raises(SublaceError, match="architecture"):
        first.update(case.data, model=nn.Linear(4, 3).double())


@every
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float64) for name in MODELS[:4]),
        ("conv2d", torch.float32),
        ("lstm", torch.float32),
    ],
)
def test_a_loaded_posterior_is_the_saved_one(name, dtype, structure, tmp_path):
    case = zoo.build(name)
    case.model.to(dtype)
    saved = fit(case, structure, prior_precision="evidence")
    saved.save(tmp_path / "file")
    loaded = sublace.load(tmp_path / "file", zoo.build(name).model.to(dtype))

    def answers(posterior):
        found = [posterior.prior_precision, *posterior.sample(2, seed=3)]
        for method in ("glm", "mc_glm", "lr_glm", "mc"):
            prediction = posterior.predict(case.test_inputs, method=method, samples=2)
            found += [prediction.output_var, prediction.total]
        if structure != "implicit":
            updated = posterior.update(case.data[0])
            found += [posterior.precision(), posterior.log_evidence(), updated.precision()]
        return found

    torch.testing.assert_close(answers(loaded), answers(saved), rtol=0, atol=0)
    assert loaded.summary() == saved.summary()


def test_what_implicit_lacks_is_a_clear_error():
    case = zoo.build("classifier")
    posterior = case.fit(structure="implicit", rank=8)
    for action in (
        posterior.precision,
        posterior.log_evidence,
        lambda: posterior.with_prior(2.0),
        lambda: posterior.update(case.data),
        lambda: posterior.penalty(case.model),
        lambda: list(posterior.sample(9)),
    ):
        with pytest.raises(SublaceError, match="implicit"):
            action()


@every
def test_options_that_a_structure_lacks_are_refused(structure):
    case = zoo.build("classifier")
    with pytest.raises(SublaceError, match="rank"):
        case.fit(structure=structure, rank=0 if dense.options(structure)["rank"] else 3)
    if structure not in ("full", "low_rank"):
        with pytest.raises(SublaceError, match="hessian"):
            case.fit(structure=structure, curvature="hessian")


@pytest.mark.parametrize("structure", dense.KRONECKER)
def test_a_bias_with_a_prior_of_its_own_gets_a_block_of_its_own(structure):
    case = zoo.build("classifier")
    prior = {"*.weight": 0.5, "*.bias": 3.0}
    posterior = fit(case, structure, prior_precision=prior)
    bias, weight = case.train.indices("2.bias"), case.train.indices("2.weight")
    assert not posterior.precision()[bias][:, weight].any()
    dense.assert_approximates(posterior, case)
    with pytest.raises(SublaceError, match="share a block"):
        fit(case, structure).with_prior(prior)


def blocks_of(case, curvature):
    layers = [layer_of(owner) for owner in case.train.owners]
    return curvature * torch.tensor([[row == column for column in layers] for row in layers])


def _linear_network():
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5, bias=False), nn.Linear(5, 2)), features(3)


KRONECKER_PRODUCTS = {
    "deep linear": _linear_network,
    "per position": lambda: (nn.Linear(3, 2), features(4, 3)),
    "linear per position": lambda: (_linear_network()[0], features(4, 3)),
    "convolution": lambda: (nn.Conv2d(2, 3, 2, stride=2, padding=1), features(2, 4, 3)),
    "large image": lambda: (nn.Conv2d(1, 1, 2), features(1, 7, 7)),
    "volume": lambda: (nn.Conv3d(2, 2, 2, dilation=(2, 1, 1)), features(2, 3, 3, 2)),
    "grouped": lambda: (nn.Conv1d(4, 6, 2, groups=2), features(4, 4)),
    "depthwise": lambda: (nn.Conv1d(3, 3, 3, groups=3, padding=1), features(3, 4)),
    "embedding": lambda: (nn.Embedding(5, 2), zoo.table.tokens(5, 3)),
    "without a rule": lambda: (
        zoo.Net(lambda m, x: x @ (2 * m.w).T, w=parameter(3, 180)),
        features(180),
    ),
}


@pytest.mark.parametrize("structure", dense.KRONECKER)
@pytest.mark.parametrize("name", KRONECKER_PRODUCTS)
def test_kronecker_structures_are_exact_where_the_blocks_are_products(name, structure):
    case = zoo.make_case(KRONECKER_PRODUCTS[name], "gaussian")
    oracle.assert_exact(curvature_of(case.fit(structure=structure)), blocks_of(case, case.ggn))


@pytest.mark.parametrize("structure", dense.KRONECKER)
@pytest.mark.parametrize("name", ["classifier", "regressor", "multilabel", "heteroscedastic"])
def test_kronecker_structures_are_exact_for_one_example(name, structure):
    case = zoo.build(name)
    posterior = case.fit((case.inputs[:1], case.targets[:1]), structure=structure)
    ggn = oracle.ggn(case.train.rows(slice(1)), case.targets[:1], case.density)
    oracle.assert_exact(curvature_of(posterior), blocks_of(case, ggn))


def kfac_by_hand(case):
    """Gradient factors summed over examples and positions, input factors their mean."""
    blocks = []
    for depth, layer in enumerate(case.model):
        if not isinstance(layer, nn.Linear | nn.Conv2d):
            continue
        inputs, gradient_factor = case.model[:depth](case.inputs).detach(), 0
        for value, target in zip(layer(inputs).detach(), case.targets, strict=True):
            rest = case.model[depth + 1 :]
            hessian = case.density.hessian(rest(value[None])[0].detach(), target)
            slopes = torch.autograd.functional.jacobian(rest, value[None])
            slopes = slopes.reshape(len(hessian), len(value), -1)  # (output, channel, position)
            gradient_factor += torch.einsum("cot,cd,dpt->op", slopes, hessian, slopes)
        if isinstance(layer, nn.Conv2d):
            shape = layer.kernel_size, layer.dilation, layer.padding, layer.stride
            inputs = functional.unfold(inputs, *shape).mT.flatten(0, 1)
        inputs = functional.pad(inputs, (0, 1), value=1.0)
        block = torch.kron(gradient_factor.contiguous(), inputs.T @ inputs / len(inputs))
        places = torch.arange(len(block)).view(len(gradient_factor), -1)
        order = torch.cat([places[:, :-1].flatten(), places[:, -1]])
        blocks.append(block[order][:, order])
    return torch.block_diag(*blocks)


def _convolutional():
    # Pooling and dead units leave positions without a gradient, and those are not padding.
    first = nn.Conv2d(2, 2, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 3)
    return nn.Sequential(*first, *second), features(2, 6, 4)


@pytest.mark.parametrize("builder", [zoo.layers.classifier, _convolutional])
def test_kfac_follows_its_convention(builder):
    case = zoo.make_case(builder)
    oracle.assert_exact(curvature_of(case.fit(structure="kfac")), kfac_by_hand(case))


def test_an_integer_input_that_is_no_mask_is_not_taken_for_one():
    def builder(*extra):
        model, inputs = _convolutional()
        return zoo.Net(lambda m, x, *_: m.net(x), net=model), (inputs, *extra)

    plain = zoo.make_case(builder)
    labelled = zoo.make_case(lambda: builder(torch.full((13,), 23)))
    oracle.assert_exact(*(case.fit(structure="kfac").precision() for case in (labelled, plain)))


def test_summary_shows_each_layers_block():
    lines = zoo.build("classifier").fit(structure="kfac").summary().splitlines()
    assert any("0.weight" in line and "Kronecker 5 x 5" in line for line in lines)
    assert any("2.weight" in line and "Kronecker 3 x 6" in line for line in lines)


def leading(matrix, rank):
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values.clamp(min=0))[:, -rank:] @ vectors[:, -rank:].T


@models
def test_low_rank_keeps_the_leading_eigenpairs(name):
    case = zoo.build(name)
    oracle.assert_exact(curvature_of(fit(case, "low_rank")), leading(case.ggn, 5))


def _large():
    return nn.Sequential(nn.Linear(30, 32), nn.Tanh(), nn.Linear(32, 3)), features(30) / 3


def _large_and_shared():
    def forward(m, ids):
        hidden = m.norm(m.conv(m.embed(ids).mT).mT).tanh() * m.scale
        return functional.linear(hidden, m.embed.weight[:4])

    parts = {"embed": nn.Embedding(6, 22), "conv": nn.Conv1d(22, 22, 4, groups=2)}
    model = zoo.Net(forward, **parts, norm=nn.LayerNorm(22), scale=zoo.table.parameter(22))
    return model, zoo.table.tokens(6, 6)


@pytest.mark.parametrize("memory", [None, 200_000])
@pytest.mark.parametrize(("builder", "rank"), [(_large, 4), (_large, 25), (_large_and_shared, 6)])
def test_low_rank_iterates_to_the_leading_eigenpairs(builder, rank, memory):
    case = zoo.make_case(builder)
    assert case.size > 1024
    posterior = case.fit(structure="low_rank", rank=rank, memory=memory)
    expected = leading(case.ggn, rank)
    oracle.assert_exact(curvature_of(posterior), expected, 1e-4)
    dense.assert_approximates(posterior, case)
    updated = posterior.update(case.data, memory=memory)
    oracle.assert_exact(curvature_of(updated), leading(expected + case.ggn, rank), 1e-4)


@pytest.mark.parametrize("name", ["classifier", "conv_grouped", "tied_embedding_and_head"])
def test_implicit_is_exact_where_its_rows_do_not_fit_the_budget(name):
    case = zoo.build(name)
    dense.assert_approximates(fit(case, "implicit", memory=8_000), case)


def hessian(case):
    model = case.model.eval()
    named = {name: value for name, value in model.named_parameters() if value.requires_grad}
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        outputs = oracle.call(model, case.inputs)
    loss = -sum(map(case.density.log_prob, outputs, case.targets))

    def gradient(value, **options):
        found = torch.autograd.grad(value, list(named.values()), materialize_grads=True, **options)
        return torch.cat([part.flatten() for part in found])

    return torch.stack([gradient(x, retain_graph=True) for x in gradient(loss, create_graph=True)])


@pytest.mark.parametrize(
    "name",
    [
        *MODELS[:4],
        *("heteroscedastic", "multilabel", "batch_norm", "head_per_token", "unused_parameters"),
        *("multihead_attention", "closure_over_a_parameter", "mixture_of_experts"),
    ],
)
def test_the_hessian_loses_its_negative_eigenvalues(name, unchanged):
    case, exact = zoo.build(name), hessian(zoo.build(name))
    with unchanged(case.model):
        full = case.fit(curvature="hessian")
        low_rank = fit(case, "low_rank", curvature="hessian")
    oracle.assert_exact(curvature_of(full), leading(exact, case.size))
    oracle.assert_exact(curvature_of(low_rank), leading(exact, 5))
    assert ("negative" in full.summary()) == bool(torch.linalg.eigvalsh(exact)[0] < -1e-8)
    indices = zoo.scattered(case.size)
    some = case.fit(curvature="hessian", subset=indices)
    oracle.assert_exact(curvature_of(some), leading(exact[indices][:, indices], len(indices)))


def test_low_rank_iterates_to_the_hessians_leading_eigenpairs():
    case = zoo.make_case(_large)
    posterior = case.fit(structure="low_rank", rank=4, curvature="hessian")
    oracle.assert_exact(curvature_of(posterior), leading(hessian(case), 4), 1e-4)


@pytest.mark.parametrize(
    "name", ["custom_function_in_numpy", "custom_function_with_a_weight", "checkpointed"]
)
def test_the_hessian_is_right_or_refused_for_a_custom_backward_pass(name):
    case, spare = zoo.build(name), zoo.build(name)
    spare.model.eval()

    def gradient(weights):
        nn.utils.vector_to_parameters(weights, spare.model.parameters())
        loss = -sum(map(case.density.log_prob, spare.model(case.inputs), case.targets))
        return nn.utils.parameters_to_vector(torch.autograd.grad(loss, spare.model.parameters()))

    steps, weights = 1e-5 * torch.eye(case.size, dtype=torch.float64), case.train.weights
    exact = torch.stack([gradient(weights + h) - gradient(weights - h) for h in steps]) / 2e-5
    try:
        posterior = case.fit(curvature="hessian")
    except SublaceError as error:
        assert name.startswith("custom") and "second derivative" in str(error)
    else:
        oracle.assert_exact(curvature_of(posterior), leading(exact, case.size), 1e-6)


def test_implicit_tunes_each_layer_when_the_noise_is_small():
    # Strongly determined directions must not drown the count of a weakly determined layer.
    model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    inputs = torch.linspace(-2, 2, 50, dtype=torch.float64)[:, None]
    problem = model.double(), (inputs, inputs.sin()), sublace.Gaussian(noise=0.01)
    exact = sublace.laplace(*problem, structure="full", prior_precision="evidence_per_layer")
    drawn = sublace.laplace(
        *problem, structure="implicit", rank=256, prior_precision="evidence_per_layer"
    )
    assert drawn.prior_precision == pytest.approx(exact.prior_precision, rel=0.25)
