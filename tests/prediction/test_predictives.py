"""The predictives besides the plain closed form, and derivatives of predictions."""

import math

import dense
import oracle
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional
from zoo.table import features, tokens

import sublace
from sublace import SublaceError

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def pushed(linear, changes):
    """The joint covariance that these (draw, weight) changes give the linearised network."""
    return dense.joint(linear, changes.T @ changes / len(changes))


def shared_probit(linear, covariance, dim):
    logits = linear.outputs.movedim(dim, -1)
    rows = linear.jacobians.view(*linear.outputs.shape, -1).movedim(dim % logits.dim(), -2)
    rows = rows - rows.mean(-2, keepdim=True)
    scale = (1 + math.pi / 8 * (rows @ covariance * rows).sum(-1).mean(-1, True)).rsqrt()
    return ((logits - logits.mean(-1, keepdim=True)) * scale).softmax(-1).movedim(-1, dim)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_sampled_predictives_push_the_posteriors_own_draws(name, unchanged):
    """With fewer draws than outputs, no Jacobian is formed."""
    case = zoo.build(name)
    posterior = case.fit(structure="diag", prior_precision=20.0)
    count = min(2, max(1, case.test.outputs[0].numel() - 1))
    changes = dense.changes(posterior, case.model, count, seed=3)
    with unchanged(case.model):
        linear = posterior.predict(
            case.test_inputs, method="mc_glm", samples=count, seed=3, covariance="joint"
        )
        sampled = posterior.predict(case.test_inputs, method="mc", samples=2, seed=3)
    oracle.assert_exact(linear.output_mean, case.test.outputs)
    oracle.assert_exact(linear.output_cov, pushed(case.test, changes), 1e-6)

    outputs = []
    for draw in posterior.sample(2, seed=3):
        spare = zoo.build(name)
        with torch.no_grad():
            for key, value in draw.items():
                spare.model.get_parameter(key).copy_(value)
            outputs.append((case.forward or oracle.call)(spare.model.eval(), spare.test_inputs))
    oracle.assert_exact(sampled.output_mean, torch.stack(outputs).mean(0))
    oracle.assert_exact(sampled.output_var, torch.stack(outputs).var(0, correction=0))


@pytest.mark.parametrize("structure", dense.EVERY)
def test_mc_glm_converges_to_glm(structure):
    case = zoo.build("classifier")
    posterior = case.fit(**dense.options(structure))
    count = dense.DRAWS if structure == "implicit" else 20_000
    exact = posterior.predict(case.test_inputs, covariance="joint")
    found = posterior.predict(case.test_inputs, method="mc_glm", samples=count, covariance="joint")
    tolerance = 1e-8 if structure == "implicit" else 5 * (2 / count) ** 0.5
    oracle.assert_exact(found.output_cov, exact.output_cov, tolerance)
    oracle.assert_exact(found.probs, exact.probs, tolerance)


class OnceDifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].cos()


ACTIVATIONS = {
    "smooth": torch.sin,
    "no second derivative": OnceDifferentiable.apply,
    "none on one branch": lambda x: x + zoo.unusual.SineInNumpy.apply(x),
}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_mc_glm_converges_with_more_outputs_than_draws(activation):
    def forward(m, x):
        return m.head(ACTIVATIONS[activation](m.layer(x)))

    model, inputs = zoo.Net(forward, layer=nn.Linear(2, 2), head=nn.Linear(2, 110)), features(2, 2)
    data = inputs, zoo.randomise(model)(inputs).detach()
    posterior = sublace.laplace(
        model, data, sublace.Gaussian(noise=1.0), structure="kfac", prior_precision=1.0
    )
    linear = oracle.linearise(model, inputs[:2])
    found = posterior.predict(inputs[:2], method="mc_glm", samples=200).output_var
    drawn = pushed(linear, dense.changes(posterior, model, 200))
    oracle.assert_exact(found.flatten(), drawn.diagonal(), 1e-6)
    exact = oracle.output_variance(linear, posterior.precision())
    assert (found / exact - 1).abs().max() < 5 * (2 / 200) ** 0.5


@pytest.mark.parametrize("method", ["mc_glm", "lr_glm", "mc"])
def test_a_sampled_prediction_depends_on_the_seed_alone(method):
    case = zoo.build("head_per_token")
    posterior = case.fit(structure="kfac")

    def predict(**options):
        found = posterior.predict(case.test_inputs, method=method, samples=3, **options)
        return torch.cat([found.output_var.flatten(), found.probs.flatten()])

    oracle.assert_exact(predict(memory=5_000), predict())
    assert not torch.equal(predict(seed=1), predict())


@pytest.mark.parametrize("directions", ["predictive", "fisher", "covariance"])
@pytest.mark.parametrize("structure", dense.EVERY)
def test_lr_glm_is_a_lower_bound_that_is_exact_at_full_rank(structure, directions):
    case = zoo.build("classifier")
    posterior = case.fit(**dense.options(structure))
    options = {"method": "lr_glm", "directions": directions, "covariance": "joint"}
    if structure == "implicit" and directions != "predictive":
        with pytest.raises(SublaceError, match="implicit"):
            posterior.predict(case.test_inputs, **options)
        return
    exact = dense.joint(case.test, dense.covariance(posterior, case.model))
    full_rank = posterior.predict(case.test_inputs, rank=case.size, **options)
    oracle.assert_exact(full_rank.output_cov, exact)
    for rank in (2, 5):
        found = posterior.predict(case.test_inputs, rank=rank, **options).output_cov
        assert torch.linalg.eigvalsh(exact - found).min() > -1e-9 * exact.max()
        assert torch.linalg.matrix_rank(found, atol=1e-9) <= rank
        if directions == "predictive":
            assert found.trace() > 0.98 * torch.linalg.eigvalsh(exact)[-rank:].sum()


@pytest.mark.parametrize("directions", ["fisher", "covariance"])
@pytest.mark.parametrize("structure", dense.EXPLICIT)
def test_lr_glm_takes_the_eigenvectors_that_it_names(structure, directions):
    case = zoo.make_case(lambda: (nn.Linear(2, 2), features(2)), "heteroscedastic")
    posterior = case.fit(**dense.options(structure))
    values, vectors = torch.linalg.eigh(posterior.precision())
    kept = slice(-1, None) if directions == "fisher" else slice(0, 1)
    covariance = vectors[:, kept] / values[kept] @ vectors[:, kept].T
    dense.assert_predicts(
        posterior, case, covariance, method="lr_glm", rank=1, directions=directions
    )


@pytest.mark.parametrize(("name", "dim"), [("classifier", -1), ("head_convolutional", 1)])
def test_the_bridge_link(name, dim):
    case = zoo.build(name)
    prediction = case.fit().predict(case.test_inputs, link="bridge")
    logits = case.test.outputs.movedim(dim, -1)
    rows = case.test.jacobians.view(*case.test.outputs.shape, -1).movedim(dim % logits.dim(), -2)
    rows, classes = rows - rows.mean(-2, keepdim=True), logits.shape[-1]
    variance = (rows @ torch.linalg.inv(case.precision()) * rows).sum(-1)
    sums = (-logits).exp().sum(-1, keepdim=True)
    alpha = (1 - 2 / classes + logits.exp() * sums / classes**2) / variance
    total = alpha.sum(-1, keepdim=True)
    oracle.assert_exact(prediction.probs, (alpha / total).movedim(-1, dim))
    entropy = -(alpha / total * (torch.digamma(alpha + 1) - torch.digamma(total + 1))).sum(-1)
    oracle.assert_exact(prediction.aleatoric, entropy)
    oracle.assert_exact(prediction.aleatoric + prediction.epistemic, prediction.total)


def _deep(head, inputs, after=lambda y: y, body=None):
    body = body or nn.Linear(2, 2)
    return zoo.Net(lambda m, x: after(m.head(m.body(x).tanh())), body=body, head=head), inputs


def _input_major():
    def forward(m, x):
        return torch.addmm(m.head.bias, m.body(x).tanh(), m.head.weight)

    head = zoo.Net(None, weight=zoo.table.parameter(2, 34), bias=zoo.table.parameter(34))
    return zoo.Net(forward, body=nn.Linear(2, 2), head=head), features(2)


WIDE = {
    "classes": (lambda: _deep(nn.Linear(2, 34), features(2)), "categorical", -1),
    "no bias": (lambda: _deep(nn.Linear(2, 34, bias=False), features(2)), "categorical", -1),
    "stored by input": (_input_major, "categorical", -1),
    "scaled": (lambda: _deep(nn.Linear(2, 34), features(2), lambda y: y / 3), "categorical", -1),
    "reversed": (
        lambda: _deep(nn.Linear(2, 34), features(2), lambda y: y.flip(1)),
        "categorical",
        -1,
    ),
    "tokens": (lambda: _deep(nn.Linear(2, 5), features(7, 2)), "categorical", -1),
    "last token": (
        lambda: _deep(nn.Linear(2, 34), features(3, 2), lambda y: y[:, -1]),
        "categorical",
        -1,
    ),
    "pixels": (
        lambda: _deep(nn.Conv2d(2, 3, 2), features(2, 7, 3), body=nn.Tanh()),
        "categorical",
        1,
    ),
    "grouped pixels": (
        lambda: _deep(nn.Conv1d(2, 4, 2, groups=2), features(2, 10), body=nn.Tanh()),
        "gaussian",
        -1,
    ),
    "columns": (lambda: _deep(nn.Linear(2, 34), features(2)), "gaussian", -1),
}


@pytest.mark.parametrize("structure", dense.EVERY)
@pytest.mark.parametrize("name", WIDE)
def test_more_than_32_outputs(name, structure):
    builder, likelihood, dim = WIDE[name]
    case = zoo.make_case(builder, likelihood, class_dim=dim)
    for subset in (["head"], ["head.weight"], "all"):
        posterior = case.fit(subset=subset, **dense.options(structure))
        test = case.test.columns(posterior.subset.indices)
        covariance = dense.covariance(posterior, case.model)
        prediction = posterior.predict(case.test_inputs)
        oracle.assert_exact(prediction.output_var, dense.variance(test, covariance))
        if likelihood == "categorical":
            oracle.assert_exact(prediction.probs, shared_probit(test, covariance, dim))


@pytest.mark.parametrize("structure", ["diag", "kfac", "ekfac"])
def test_auto_is_the_closed_form_for_a_last_layer_of_any_width(structure):
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 9000, bias=False)).double()
    inputs = features(2)
    data, likelihood = (inputs, model(inputs).detach()), sublace.Gaussian(noise=1.0)
    options = {"structure": structure, "curvature": "empirical_fisher", "prior_precision": 2.0}
    # Residuals of zero leave the prior alone, so each variance is that of the features.
    posterior = sublace.laplace(model, data, likelihood, subset="last_layer", **options)
    expected = model[:2](inputs).detach().square().sum(1, keepdim=True) / 2
    oracle.assert_exact(posterior.predict(inputs).output_var, expected.expand(-1, 9000))


def test_auto_samples_where_outputs_are_many_and_the_subset_is_deep():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 1))
    inputs, labels = torch.randn(2, 1, 66, 66), torch.randint(3, (2, 64, 64))
    posterior = sublace.laplace(model, (inputs, labels), "categorical", prior_precision=1.0)
    found, expected = (posterior.predict(inputs, method=m) for m in ("auto", "mc_glm"))
    assert torch.equal(found.probs, expected.probs)
    assert found.epistemic.shape == labels.shape


def test_the_automatic_structure_follows_size_and_budget():
    model, data = nn.Linear(700, 3), (torch.randn(4, 700), torch.arange(4) % 3)

    def chosen(**options):
        posterior = sublace.laplace(model, data, "categorical", prior_precision=1.0, **options)
        return repr(posterior).removeprefix("Posterior(").split(",")[0]

    assert chosen(subset=["bias"], memory=1e6) == "full"
    assert chosen() == "full"
    assert chosen(memory=1e7) == "kfac"
    assert chosen(memory=1e7, subset=torch.arange(1, 2103)) == "diag"


def each_input(case):
    inputs = case.test_inputs
    if isinstance(inputs, dict):
        return tuple(inputs.values())
    return inputs if isinstance(inputs, tuple) else (inputs,)


def assert_differentiable(posterior, case, fields, **options):
    inputs = each_input(case)

    def value(first):
        given = oracle.map_tensors(lambda x: first if x is inputs[0] else x, case.test_inputs)
        prediction = posterior.predict(given, **options)
        parts = torch.cat([getattr(prediction, field).flatten() for field in fields])
        return parts @ torch.arange(len(parts), dtype=torch.float64).cos()

    point, direction = inputs[0].clone().requires_grad_(), torch.randn_like(inputs[0])
    found = value(point)
    found.backward()
    oracle.assert_exact(found.detach(), value(inputs[0]))
    slope = (value(inputs[0] + 1e-6 * direction) - value(inputs[0] - 1e-6 * direction)) / 2e-6
    assert float((point.grad * direction).sum()) == pytest.approx(float(slope), rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("covariance", [None, "outputs", "joint"])
@pytest.mark.parametrize("structure", dense.EVERY)
@pytest.mark.parametrize("name", ["regressor", "conv2d", "bare_parameters", "multihead_attention"])
def test_gradients_in_the_inputs(name, structure, covariance, unchanged):
    case = zoo.build(name)
    posterior = case.fit(**dense.options(structure))
    fields = ["output_mean", "output_var", "output_cov" if covariance else "total"]
    with unchanged(case.model):
        assert_differentiable(posterior, case, fields, covariance=covariance)


NO_SECOND_DERIVATIVE = "custom_function_in_numpy", "custom_function_with_a_weight", "prototypes"
TAKE_INDICES = """gpt2 gpt2_lora_next_token distilbert embedding embedding_padding_index
embedding_max_norm embedding_sparse embedding_bag tied_embedding_and_head indexed_parameter"""


@pytest.mark.parametrize("name", TAKE_INDICES.split())
def test_a_model_is_spared_the_gradient_only_if_it_takes_indices(name):
    assert not each_input(zoo.build(name))[0].is_floating_point()


@pytest.mark.parametrize("name", [name for name in zoo.ZOO if name not in TAKE_INDICES.split()])
def test_gradients_in_the_inputs_of_any_model_are_right_or_refused(name, unchanged):
    case = zoo.build(name)
    posterior = case.fit(structure="diag")
    with unchanged(case.model):
        try:
            assert_differentiable(posterior, case, ["output_var"])
        except SublaceError:
            assert name in NO_SECOND_DERIVATIVE


@pytest.mark.parametrize("link", ["shared_probit", "centred_probit", "probit", "bridge"])
@pytest.mark.parametrize("wide", [False, True])
def test_gradients_of_probabilities(wide, link):
    case = zoo.make_case(WIDE["classes"][0]) if wide else zoo.build("classifier")
    posterior = case.fit(structure="kfac", subset="last_layer")
    assert_differentiable(posterior, case, ["probs", "total", "output_var"], link=link)


@pytest.mark.parametrize("method", ["mc_glm", "lr_glm", "mc"])
def test_sampled_predictives_refuse_to_be_differentiated(method):
    case = zoo.build("regressor")
    with pytest.raises(SublaceError, match="gradient"):
        case.fit().predict(case.test_inputs.requires_grad_(), method=method)


@pytest.mark.parametrize("structure", dense.APPROXIMATE)
def test_lora_with_a_collator(structure, unchanged):
    peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
    base = zoo.build("distilbert")
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin", "v_lin"])
    model = zoo.randomise(peft.get_peft_model(base.model, config))
    sentences = [1 + tokens(5, 2 + index % 5)[0] for index in range(7)]

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([sentences[row] for row in rows], batch_first=True)
        batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
        return transformers.BatchEncoding(batch | {"labels": torch.tensor(rows) % 3})

    def fit(size):
        loader = torch.utils.data.DataLoader(range(7), batch_size=size, collate_fn=collate)
        options = dense.options(structure) | {"prior_precision": 1.0}
        return sublace.laplace(model, loader, "categorical", **options)

    everything = collate(list(range(7)))
    inputs = {key: value for key, value in everything.items() if key != "labels"}
    linear = oracle.linearise(model, inputs)
    with unchanged(model):
        posterior = fit(3)
        variance = posterior.predict(everything).output_var
    oracle.assert_exact(variance, dense.variance(linear, dense.covariance(posterior, model)))
    if structure == "implicit":
        exact = oracle.precision(oracle.ggn(linear, everything.labels, oracle.categorical()), 1.0)
        dense.assert_drawn_from(dense.changes(posterior, model, dense.DRAWS), exact)
    else:
        oracle.assert_exact(posterior.precision(), fit(1).precision())


def test_a_masked_class_stays_impossible_under_every_predictive():
    def forward(m, x):
        return functional.pad(m.head(x), (0, 1), value=-math.inf)

    model, inputs = zoo.Net(forward, head=nn.Linear(2, 3)), torch.randn(6, 2)
    posterior = sublace.laplace(
        model, (inputs, torch.arange(6) % 3), "categorical", structure="kfac"
    )
    for method in ("glm", "mc_glm", "lr_glm", "mc"):
        for link in ("auto", "mc", "bridge"):
            prediction = posterior.predict(inputs, method=method, link=link, samples=2)
            assert not prediction.probs[:, -1].any(), (method, link)
            assert prediction.probs.isfinite().all() and prediction.epistemic.isfinite().all()
