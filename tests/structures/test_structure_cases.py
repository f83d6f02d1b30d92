"""The approximate structures on every model of the zoo, and on awkward data."""

import re

import dense
import oracle
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from zoo.table import features, tokens

import sublace
from sublace import SublaceError

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(params=dense.APPROXIMATE)
def options(request):
    return dense.options(request.param)


def curvature_of(posterior):
    precision = posterior.precision()
    return precision - zoo.PRIOR * torch.eye(len(precision), dtype=torch.float64)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_ekfac_is_the_nearest_matrix_in_kfacs_basis(name, unchanged):
    case = zoo.build(name)
    with unchanged(case.model):
        posteriors = case.fit(structure="kfac"), case.fit(structure="ekfac")
        dense.assert_approximates(posteriors[0], case)
    kfac, ekfac = map(curvature_of, posteriors)
    size = case.ggn.norm()
    # Both are zero outside the blocks, so the entries there add the same to both distances.
    assert (ekfac - case.ggn).norm() <= (kfac - case.ggn).norm() + 1e-9 * size
    for in_the_basis in (kfac, ekfac, torch.eye(case.size)):
        assert ((case.ggn - ekfac) * in_the_basis).sum().abs() < 1e-9 * size * in_the_basis.norm()
    assert torch.linalg.eigvalsh(kfac).min() > -1e-9 * size

    in_pairs = case.fit(zoo.batches(case.inputs, case.targets, 2), structure="kfac")
    oracle.assert_exact(in_pairs.precision(), posteriors[0].precision())


@pytest.mark.parametrize("name", zoo.ZOO)
def test_infs_diagonal_is_exact_unless_clamped(name, unchanged):
    case = zoo.build(name)
    with unchanged(case.model):
        posterior = case.fit(**dense.options("inf"))
        dense.assert_approximates(posterior, case)
    exact = case.ggn.diagonal()
    excess, rounding = curvature_of(posterior).diagonal() - exact, 1e-10 * exact.max()
    assert excess.min() > -rounding
    note = re.search(r"negative for (\d+) of", posterior.summary())
    assert (excess > rounding).sum() == (int(note[1]) if note else 0)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_implicit_draws_from_the_exact_posterior(name, unchanged):
    case = zoo.build(name)
    with unchanged(case.model):
        dense.assert_approximates(case.fit(**dense.options("implicit")), case)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_low_rank_is_exact_at_full_rank(name, unchanged):
    case = zoo.build(name)
    with unchanged(case.model):
        posterior = case.fit(structure="low_rank", rank=case.size)
        variance = posterior.predict(case.test_inputs).output_var
    oracle.assert_exact(posterior.precision(), case.precision())
    oracle.assert_exact(variance, oracle.output_variance(case.test, case.precision()))


@pytest.mark.parametrize(
    "name", ["weight_used_functionally", "weight_used_in_matmul", "module_under_two_names"]
)
def test_the_way_a_function_is_written_does_not_matter(name, options):
    case = zoo.build(name)
    dense.assert_same(case.fit(**options), zoo.build("module_called_twice").fit(**options), case)


LINEAR_LAYERS = {
    "matmul": lambda m, x: x @ m.weight.T + m.bias,
    "bias first": lambda m, x: m.bias + x @ m.weight.T,
    "bias apart": lambda m, x: functional.linear(x, m.weight) + m.bias,
    "flattened": lambda m, x: m(x.flatten(0, 1)).unflatten(0, x.shape[:2]),
    "time major": lambda m, x: m(x.transpose(0, 1)).transpose(0, 1),
    "step by step": lambda m, x: torch.stack([m(step) for step in x.unbind(1)], 1),
    "convolution": lambda m, x: functional.conv1d(x.mT, m.weight[..., None], m.bias).mT,
    "einsum": lambda m, x: torch.einsum("nti,oi->nto", x, m.weight) + m.bias,
}


@pytest.mark.parametrize("form", LINEAR_LAYERS)
def test_the_way_a_layer_is_written_does_not_change_its_block(form):
    def fit(apply):
        def forward(m, x):
            return m.head(apply(m.layer, x).tanh().cumsum(1).sin().mean(1))

        def builder():
            return zoo.Net(forward, layer=nn.Linear(3, 4), head=nn.Linear(4, 3)), features(5, 3)

        return zoo.make_case(builder).fit(structure="kfac").precision()

    oracle.assert_exact(fit(LINEAR_LAYERS[form]), fit(lambda m, x: m(x)))


@pytest.mark.parametrize(
    "name", ["conv2d", "head_per_token", "lstm", "mixture_of_experts", "squeezed_scalar"]
)
def test_neither_batch_size_nor_budget_changes_the_result(name, options):
    case = zoo.build(name)
    whole = case.fit((case.inputs, case.targets), **options)
    dense.assert_same(case.fit(zoo.batches(case.inputs, case.targets, 1), **options), whole, case)
    dense.assert_predicts(whole, case, dense.covariance(whole, case.model), memory=20_000)
    if not dense.is_implicit(whole):
        dense.assert_same(case.fit(memory=20_000, **options), whole, case)


def test_the_batch_size_does_not_change_implicit_draws():
    case, options = zoo.build("classifier"), dense.options("implicit")
    whole, single = (
        case.fit(zoo.batches(case.inputs, case.targets, size), **options) for size in (9, 1)
    )
    variances = (posterior.predict(case.test_inputs).output_var for posterior in (single, whole))
    oracle.assert_exact(*variances, 1e-3)  # the solver's tolerance, far below the sampling error


def _lengths():
    return 1 + tokens(4, 1)


def _pooled(mask_of, padding_idx=None):
    def forward(m, ids, *marks):
        mask = mask_of(ids, *marks)[..., None]
        hidden = m.norm(m.layer(m.embed(ids)).tanh())
        return m.head((hidden * mask).sum(1) / mask.sum(1))

    parts = {"embed": nn.Embedding(6, 3, padding_idx), "layer": nn.Linear(3, 4)}
    return zoo.Net(forward, **parts, norm=nn.LayerNorm(4), head=nn.Linear(4, 3))


def integer_mask():
    mask = (torch.arange(4) < _lengths()).long()
    return _pooled(lambda _, mask: mask), (1 + tokens(5, 4), mask)


def float_mask():
    mask = (torch.arange(4) < _lengths()).double()
    return _pooled(lambda _, mask: mask), (1 + tokens(5, 4), mask)


def mask_of_the_padding():
    return _pooled(lambda _, mask: ~mask), (1 + tokens(5, 4), torch.arange(4) >= _lengths())


def lengths():
    model = _pooled(lambda ids, lengths: torch.arange(ids.shape[1]) < lengths[:, None])
    return model, (1 + tokens(5, 4), _lengths()[:, 0])


def padding_index():
    ids = tokens(5, 4).masked_fill(torch.arange(4) >= _lengths(), 5)
    return _pooled(lambda ids: ids != 5, padding_idx=5), (ids,)


def ignored_labels():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 7))
    return model, (features(4, 3),), tokens(7, 4).masked_fill(torch.arange(4) >= _lengths(), -100)


def attention():
    def forward(m, x, padding):
        hidden = m.encoder(x, src_key_padding_mask=padding).masked_fill(padding[..., None], 0)
        return m.head(hidden.sum(1))

    encoder = nn.TransformerEncoderLayer(4, 2, 5, batch_first=True)
    model = zoo.Net(forward, encoder=encoder, head=nn.Linear(4, 3))
    return model, (features(4, 4), torch.arange(4) >= _lengths())


def recurrent():
    def forward(m, x, mask):
        return m.head((m.gru(x)[0] * mask[..., None]).sum(1))

    model = zoo.Net(forward, gru=nn.GRU(2, 3, batch_first=True), head=nn.Linear(3, 3))
    return model, (features(4, 2), torch.arange(4) < _lengths())


PADDED = {
    integer_mask: (2, 0),
    float_mask: (2, 0),
    mask_of_the_padding: (2, True),
    lengths: (2, None),
    padding_index: (5,),
    ignored_labels: (0.5,),
    attention: (0.5, True),
    recurrent: (0.5, False),
}


def padded(tensor, extra, value):
    if value is None or tensor.dim() == 1:
        return tensor
    filling = tensor.new_full((len(tensor), extra, *tensor.shape[2:]), value)
    return torch.cat([tensor, filling], dim=1)


@pytest.mark.parametrize("builder", PADDED, ids=lambda builder: builder.__name__)
def test_more_padding_changes_nothing(builder, options):
    case, data = zoo.make_case(builder), []
    for (inputs, labels), extra in zip(case.data, (1, 4, 2), strict=True):
        pairs = zip(inputs, PADDED[builder], strict=True)
        data.append((tuple(padded(x, extra, v) for x, v in pairs), padded(labels, extra, -100)))
    dense.assert_same(case.fit(data, **options), case.fit(**options), case)


@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
def test_more_padding_under_an_attention_mask_changes_nothing(name, options):
    case = zoo.build(name)
    data = [
        ({key: padded(x, extra, 0) for key, x in inputs.items()}, padded(labels, extra, -100))
        for (inputs, labels), extra in zip(case.data, (1, 4, 2), strict=True)
    ]
    dense.assert_same(case.fit(data, **options), case.fit(**options), case)


@pytest.mark.parametrize("structure", dense.APPROXIMATE[:-1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["classifier", "conv_grouped", "multihead_attention"])
def test_lower_precision_is_close(name, dtype, structure, unchanged):
    case, exact = zoo.build(name), zoo.build(name)
    case.model.to(dtype)
    exact.model.to(dtype).double()
    inputs, test = case.inputs.to(dtype), case.test_inputs.to(dtype)
    options = {"structure": structure, "rank": case.size if structure == "low_rank" else None}
    expected = exact.fit((inputs.double(), case.targets), **options)
    with unchanged(case.model):
        posterior = case.fit((inputs, case.targets), **options)
        variance = posterior.predict(test).output_var
    tolerance = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}[dtype]
    oracle.assert_exact(posterior.precision(), expected.precision(), tolerance)
    oracle.assert_exact(variance, expected.predict(test.double()).output_var, tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", ["glm", "mc_glm", "lr_glm", "mc"])
def test_every_predictive_runs_in_half_precision(method, dtype, options, unchanged):
    case = zoo.build("head_per_token")
    case.model.to(dtype)
    with unchanged(case.model):
        posterior = case.fit((case.inputs.to(dtype), case.targets), prior_precision=30, **options)
        variance = posterior.predict(case.test_inputs.to(dtype)).output_var
        found = posterior.predict(case.test_inputs.to(dtype), method=method, samples=100)
    assert found.probs.isfinite().all() and found.epistemic.isfinite().all()
    assert found.output_var.sum() / variance.sum() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("structure", ["kfac", "ekfac"])
def test_bfloat16_curvature_survives_thousands_of_batches(structure):
    model = nn.Linear(3, 1).bfloat16()
    inputs, targets = torch.randn(40, 3).bfloat16(), torch.randn(40, 1).bfloat16()
    data, likelihood = 50 * zoo.batches(inputs, targets, 1), sublace.Gaussian(noise=1.0)
    posterior = sublace.laplace(model, data, likelihood, structure=structure, prior_precision=1.0)
    ggn = 50 * oracle.ggn(oracle.linearise(model, inputs), targets.double(), oracle.gaussian(1.0))
    oracle.assert_exact(posterior.precision(), oracle.precision(ggn, 1.0), 0.02)


@pytest.mark.parametrize("structure", dense.APPROXIMATE)
@pytest.mark.parametrize("hidden", [False, True])
def test_nearly_collinear_inputs_in_float32(hidden, structure):
    layers = [nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)] if hidden else [nn.Linear(4, 1)]
    model, likelihood = nn.Sequential(*layers), sublace.Gaussian(noise=1e-3)
    inputs = torch.randn(300, 1) + 1e-4 * torch.randn(300, 4)
    targets = model(inputs).detach() + 1e-3 * torch.randn(300, 1)
    along_and_across = torch.cat([inputs[:10], torch.randn(10, 4)])

    def variance(dtype, structure):
        data = zoo.batches(inputs.to(dtype), targets.to(dtype), 64)
        options = {"structure": structure, "prior_precision": 1.0}
        posterior = sublace.laplace(model.to(dtype), data, likelihood, **options)
        return posterior.predict(along_and_across.to(dtype)).output_var.double()

    implicit = structure == "implicit"
    expected = variance(torch.float64, "full" if implicit else structure)
    found = variance(torch.float32, structure)
    torch.testing.assert_close(found, expected, rtol=0.1 if implicit else 0.02, atol=0)


@pytest.mark.parametrize("prior", [1.0, "auto", "evidence"])
@pytest.mark.parametrize("structure", dense.APPROXIMATE)
def test_intervals_reflect_small_noise(structure, prior):
    model = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))
    inputs = torch.randn(400, 2)
    targets = model(inputs).detach() + 0.05 * torch.randn(400, 1)
    options = {"structure": structure, "prior_precision": prior}
    prediction = sublace.laplace(model, (inputs, targets), "gaussian", **options).predict(inputs)
    assert prediction.aleatoric.sqrt().mean() == pytest.approx(0.05, rel=0.15)
    assert prediction.total.sqrt().mean() == pytest.approx(0.05, rel=0.2)


@pytest.mark.parametrize("name", ["scalar_regressor", "regressor"])
def test_an_estimated_noise_is_the_one_in_the_curvature(name, options):
    case = zoo.build(name)
    estimated = case.fit(likelihood="gaussian", **options)
    given = case.fit(likelihood=estimated.likelihood, **options)
    oracle.assert_exact(*(p.predict(case.test_inputs).total for p in (estimated, given)))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(context, options, unchanged):
    case = zoo.build("conv2d")
    expected = case.fit(**options)
    case.model.to(memory_format=torch.channels_last)
    with unchanged(case.model), context():
        inputs = case.inputs.clone(memory_format=torch.channels_last)
        posterior = case.fit((inputs, case.targets.clone()), **options)
        dense.assert_approximates(posterior, case)
        for method in ("mc_glm", "lr_glm", "mc"):
            posterior.predict(case.test_inputs.clone(), method=method, samples=2)
    dense.assert_same(posterior, expected, case)
    if not dense.is_implicit(posterior):
        posterior.penalty(case.model).backward()


def test_unused_parameters_keep_their_prior(options):
    case = zoo.build("unused_parameters")
    posterior = case.fit(subset=["spare", "discarded"], **options)
    prior = zoo.PRIOR * torch.eye(12, dtype=torch.float64)
    dense.assert_drawn_from(dense.changes(posterior, case.model, dense.DRAWS), prior)
    for method in ("glm", "mc_glm", "lr_glm", "mc"):
        prediction = posterior.predict(case.test_inputs, method=method, samples=2)
        assert not prediction.output_var.any()


@pytest.mark.parametrize(
    "name", ["head_per_token", "head_convolutional", "head_scaled", "tied_embedding_and_head"]
)
def test_the_last_layer_agrees_with_its_dense_form(name, options):
    case = zoo.build(name)
    posterior = case.fit(subset="last_layer", **options)
    covariance = dense.covariance(posterior, case.model)
    dense.assert_predicts(posterior, case, covariance, posterior.subset.indices)


def test_only_kronecker_structures_refuse_a_scattered_subset(options):
    case = zoo.build("classifier")
    indices = zoo.scattered(case.size)
    if options["structure"] in dense.KRONECKER:
        with pytest.raises(SublaceError, match="whole parameters"):
            case.fit(subset=indices, **options)
        case.fit(subset=case.train.indices("0.weight", "2.bias"), **options)
        return
    posterior = case.fit(subset=indices, **options | {"rank": 2000})
    exact = oracle.output_variance(case.test.columns(indices), case.precision(indices=indices))
    found = posterior.predict(case.test_inputs).output_var
    torch.testing.assert_close(found, exact, rtol=0.15, atol=1e-12)


def test_bad_data_are_named(options):
    case = zoo.build("classifier")
    inputs, labels = case.data[1]
    for data, cause in [
        ([case.data[0], (inputs * torch.nan, labels)], "(?is)batch.*nan"),
        ([case.data[0], (inputs, labels + 3)], "(?is)batch.*label"),
        ([], "(?i)no |empty"),
        (iter(case.data), "(?i)once|generator|iterator"),
    ]:
        with pytest.raises(SublaceError, match=cause):
            case.fit(data, **options)
    with pytest.raises(SublaceError, match="positive"):
        case.fit(prior_precision=0.0, **options)


def test_a_curvature_that_is_not_finite_is_refused(options):
    model = zoo.Net(lambda m, x: m.layer(x).abs().sqrt(), layer=nn.Linear(2, 3, bias=False))
    data = torch.cat([torch.randn(3, 2), torch.zeros(1, 2)]), torch.zeros(4).long()
    with pytest.raises(SublaceError, match="NaN"):
        sublace.laplace(model, data, "categorical", **options)


class Tripwire:
    def __init__(self):
        self.remaining, self.crossings = float("inf"), 0

    def __call__(self, model, inputs):
        output = model(inputs)
        self.crossings, self.remaining = self.crossings + 1, self.remaining - 1
        if self.remaining < 0:
            raise KeyboardInterrupt
        return output

    def interrupt(self, action):
        """At the start, in the middle and at the end of what `action` does."""
        action()
        self.crossings = 0
        action()
        for moment in {0, self.crossings // 2, self.crossings - 1}:
            self.remaining = moment
            with pytest.raises(KeyboardInterrupt):
                action()
        self.remaining = float("inf")


@pytest.mark.parametrize("name", ["batch_norm", "module_under_two_names", "masks_its_own_weight"])
def test_interruptions_harm_neither_model_nor_posterior(name, options, unchanged):
    case, wire = zoo.build(name), Tripwire()
    state = torch.get_rng_state()
    with unchanged(case.model):
        wire.interrupt(lambda: case.fit(forward=wire, **options))
        posterior = case.fit(forward=wire, **options)
        for method in ("mc", "mc_glm", "lr_glm"):
            wire.interrupt(
                lambda m=method: posterior.predict(case.test_inputs, method=m, samples=2)
            )
        dense.assert_approximates(posterior, case)
    assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("structure", dense.EXPLICIT)
def test_a_call_under_inference_mode_does_not_spoil_later_gradients(structure):
    case = zoo.build("regressor")
    posterior, other = case.fit(structure=structure), zoo.randomise(zoo.build("regressor").model)
    with torch.inference_mode():
        posterior.log_evidence()
        logged = posterior.penalty(other)
    penalty = posterior.penalty(other)
    penalty.backward()
    assert penalty == logged and not logged.requires_grad
    posterior.predict(case.test_inputs.requires_grad_()).output_var.sum().backward()


@pytest.mark.parametrize("structure", ["kfac", "ekfac", "low_rank"])
def test_wide_collinear_inputs_in_float32(structure):
    model, inputs = nn.Linear(600, 1), torch.randn(300, 3) @ torch.randn(3, 600)
    data, likelihood = (inputs, model(inputs).detach()), sublace.Gaussian(noise=0.05)
    posterior = sublace.laplace(model, data, likelihood, structure=structure, prior_precision=1.0)
    ggn = oracle.ggn(oracle.linearise(model, inputs), data[1].double(), oracle.gaussian(0.05))
    along_and_across = torch.cat([inputs[:2], torch.randn(2, 600)])
    linear = oracle.linearise(model, along_and_across)
    expected = oracle.output_variance(linear, oracle.precision(ggn, 1.0))
    found = posterior.predict(along_and_across).output_var.double()
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0)


def test_a_loader_that_never_repeats_its_order():
    """Simulated targets must be the same in every pass, or the solver has no system to solve."""
    case = zoo.build("classifier")
    examples, generator = TensorDataset(case.inputs, case.targets), torch.Generator().manual_seed(0)
    loader = DataLoader(examples, batch_size=9, shuffle=True, generator=generator)
    try:
        posterior = case.fit(
            loader, structure="implicit", curvature="mc_fisher", rank=2, memory=4_000
        )
    except SublaceError as error:
        assert re.search("order|shuffl|pass", str(error))
    else:
        assert "not converged" not in posterior.summary()
