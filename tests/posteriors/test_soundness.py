"""A posterior that would mislead is mended, or comes with a warning that names the cause."""

import copy
import json
import warnings

import pytest
import torch
from calibration.problems import blobs, classifier, regressor, wave
from torch import nn

import sublace
from sublace import SublaceError

LABELS, VALUES = blobs(300, 0), wave(300, 0)


@pytest.mark.parametrize("method", [sublace.laplace, sublace.subnetwork])
def test_a_sound_fit_brings_no_warning(method):
    problems = (classifier(), LABELS, "categorical", blobs), (regressor(), VALUES, "gaussian", wave)
    for *problem, draw in problems:
        with warnings.catch_warnings(action="error"):
            method(*problem)
            method(*problem, validation=draw(100, 1))


def image_to_image(examples):
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 4, 3, padding=1))
    model.extend([nn.Tanh(), nn.Conv2d(4, 1, 1)]).double()
    images = torch.randn(examples, 1, 18, 18, dtype=torch.float64)
    return model, (images, model(images).detach() + 0.05 * torch.randn_like(images))


def test_many_outputs_get_enough_draws():
    model, (images, targets) = image_to_image(40)
    found = sublace.laplace(model, (images, targets), sublace.Gaussian(0.05), prior_precision=1.0)
    assert "Monte Carlo" in found.summary()

    def jacobian(inputs):
        def run(weights):
            return torch.func.functional_call(model, weights, inputs).flatten()

        parts = torch.func.jacfwd(run)(dict(model.named_parameters()))
        return torch.cat([part.flatten(1) for part in parts.values()], 1).detach()

    rows, new = jacobian(images), torch.randn_like(images[:2])
    precision = rows.T @ rows / 0.05**2 + torch.eye(rows.shape[1])
    exact = (jacobian(new) @ precision.inverse() * jacobian(new)).sum(1).sqrt()
    ratios = found.predict(new).output_var.flatten().sqrt() / exact
    assert ratios.min() > 0.8 and ratios.max() < 1.2


def test_too_few_draws_bring_a_warning():
    with pytest.warns(UserWarning, match="Pass fisher_samples=20"):
        sublace.laplace(*image_to_image(40), "gaussian", curvature="mc_fisher")


def test_sampled_networks_that_depart_from_the_trained_one_bring_a_warning():
    posterior = sublace.laplace(classifier(), LABELS, "categorical", validation=blobs(200, 1))
    with pytest.warns(UserWarning, match='Use method="glm"'):
        posterior.with_prior(0.1).predict(LABELS[0], method="mc")
    with warnings.catch_warnings(action="error"):
        posterior.with_prior(1e4).predict(LABELS[0], method="mc")


def test_sampling_the_last_layer_runs_the_body_once():
    model, calls = copy.deepcopy(classifier()), []
    posterior = sublace.laplace(model, LABELS, "categorical", subset="last_layer")
    model[0].register_forward_hook(lambda *_: calls.append(1))
    draws = posterior.predict(LABELS[0][:9], method="mc", samples=100).output_draws
    assert 0 < len(calls) < 20
    real = [torch.func.functional_call(model, w, LABELS[0][:9]) for w in posterior.sample(100)]
    assert torch.allclose(draws, torch.stack(real), atol=1e-3)


@pytest.mark.parametrize(("factor", "offset"), [(1e6, 0), (1e-6, 0), (1, 1000)])
def test_training_names_the_scale_of_the_targets(factor, offset):
    data = VALUES[0], factor * VALUES[1] + offset
    with pytest.warns(UserWarning, match="standard deviation of .* scale"):
        sublace.train(nn.Linear(1, 1), data, "gaussian", epochs=1)


@pytest.mark.parametrize("options", [{}, {"size": 100}], ids=["full", "core"])
@pytest.mark.parametrize(
    ("into", "out", "offset"), [(1e3, 1, 0), (1e-3, 1, 0), (1, 1e3, 0), (1, 1e-3, 0), (30, 30, 1e3)]
)
def test_units_in_the_first_or_the_last_layer_change_little(into, out, offset, options, tmp_path):
    plain, (x, y) = copy.deepcopy(regressor()).double(), (each.double() for each in VALUES)
    folded, far = copy.deepcopy(plain), torch.tensor([[-6.0], [0.5], [7.0]], dtype=torch.float64)
    with torch.no_grad():
        folded[0].weight /= into
        folded[4].weight *= out
        folded[4].bias.mul_(out).add_(offset)
    expected = sublace.subnetwork(plain, (x, y), "gaussian", **options).predict(far).epistemic
    sublace.subnetwork(folded, (into * x, out * y + offset), "gaussian", **options).save(
        tmp_path / "file"
    )
    posterior = sublace.load(tmp_path / "file", folded)
    for each in posterior, posterior.with_prior("auto"):
        ratios = (each.predict(into * far).epistemic / expected).sqrt() / out
        assert ratios.min() > 0.5 and ratios.max() < 2


@pytest.mark.parametrize("rows", [slice(None), slice(200, 260)])
def test_validation_rows_that_were_trained_on_bring_a_warning(rows):
    validation = tuple(each[rows] for each in LABELS)
    with pytest.warns(UserWarning, match="overlap"):
        sublace.laplace(classifier(), LABELS, "categorical", validation=validation)
    with pytest.warns(UserWarning, match="overlap"):
        sublace.calibrate(classifier(), validation, "categorical", data=LABELS)


def in_batches(data, size):
    return list(zip(*(each.split(size) for each in data), strict=True))


def test_no_check_depends_on_the_size_of_the_batches():
    with pytest.warns(UserWarning, match="overlap"):
        sublace.laplace(classifier(), LABELS, "categorical", validation=in_batches(LABELS, 2))
    with pytest.warns(UserWarning, match="Standardise"):
        far = in_batches((VALUES[0], VALUES[1] + 1000), 2)
        sublace.train(nn.Linear(1, 1), far, "gaussian", epochs=1)
    folded, data = copy.deepcopy(regressor()), (1000 * VALUES[0], VALUES[1])
    folded[0].weight.data /= 1000
    whole, single = (sublace.laplace(folded, d, "gaussian") for d in (data, in_batches(data, 1)))
    assert single.prior_precision == pytest.approx(whole.prior_precision, rel=0.01)


@pytest.mark.parametrize("columns", [2, 8, 9])
def test_rows_that_repeat_by_their_nature_are_no_overlap(columns):
    model, x = nn.Linear(columns, 1), torch.randint(2, (1100, columns)).float()
    data, validation = ((each, model(each).detach()) for each in x.split(1000))
    with warnings.catch_warnings(action="error"):
        sublace.laplace(model, data, sublace.Gaussian(0.1), validation=validation)


def test_a_weak_signal_is_better_than_a_constant():
    x = torch.randn(4000, 1)
    y, model = 0.12 * x + torch.randn(4000, 1), nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.tensor([[0.12]]), "bias": torch.zeros(1)})
    with warnings.catch_warnings(action="error"):
        for seed in range(20):
            sublace.laplace(model, (x, y), "gaussian", seed=seed)


def test_a_prior_at_the_edge_of_its_search_is_reported():
    options = {"subset": "last_layer", "validation": (3 * LABELS[0], LABELS[1].roll(1))}
    assert (
        "edge of the search"
        in sublace.laplace(classifier(), LABELS, "categorical", **options).summary()
    )


@pytest.mark.parametrize("method", [sublace.laplace, sublace.subnetwork, sublace.snapshots])
def test_a_network_no_better_than_a_constant_brings_a_warning(method):
    options = {"cycles": 2, "epochs": 1} if method is sublace.snapshots else {}
    with pytest.warns(UserWarning, match="no better than a constant.*numbered differently"):
        method(classifier(), (LABELS[0], (LABELS[1] + 1) % 3), "categorical", **options)
    with pytest.warns(UserWarning, match="no better than a constant.*another scale"):
        method(regressor(), (VALUES[0], VALUES[1] + 10), "gaussian", **options)


@pytest.mark.parametrize(("memory", "passes"), [(None, 1), (2**14, 2)])
def test_that_warning_reads_the_data_again_only_if_the_outputs_were_not_kept(memory, passes):
    class Counted(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    data = Counted([(LABELS[0], (LABELS[1] + 1) % 3)])
    options = {"structure": "diag", "prior_precision": 1.0, "memory": memory}
    with pytest.warns(UserWarning, match="no better than a constant"):
        sublace.laplace(classifier(), data, "categorical", **options)
    assert data.passes == passes


def test_a_posterior_far_worse_than_its_network_brings_a_warning():
    options = {"structure": "diag", "prior_precision": 1e-6}
    sure = tuple(each[classifier()(LABELS[0]).softmax(1).amax(1) > 0.9999] for each in LABELS)
    with pytest.warns(UserWarning, match="far worse than the network"):
        sublace.laplace(classifier(), sure, "categorical", **options)
    few = tuple(each[:20] for each in VALUES)
    with pytest.warns(UserWarning, match="approximation is too coarse"):
        sublace.laplace(regressor(), few, sublace.Gaussian(0.1), **options)


def test_an_input_that_overflows_has_the_largest_novelty():
    for calibration in "auto", "scale":
        posterior = sublace.laplace(regressor(), VALUES, "gaussian", calibration=calibration)
        inputs = torch.tensor([[0.0], [100.0], [1e30]])
        try:
            assert posterior.predict(inputs).novelty.nan_to_num(-1e9).argmax() == 2
        except SublaceError as error:
            assert "infinite" in str(error)


@pytest.mark.parametrize("edit", [{"dtype": "I32"}, {"shape": [1, 75]}])
def test_an_edited_dtype_or_shape_is_damage(edit, tmp_path):
    path, options = tmp_path / "file", {"subset": "last_layer", "structure": "diag"}
    sublace.laplace(classifier(), LABELS, "categorical", **options).save(path)
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header["structure/curvature"] |= edit
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    with pytest.raises(SublaceError, match="damaged"):
        sublace.load(path, classifier())


def test_a_folder_is_no_file(tmp_path):
    with pytest.raises(SublaceError, match="is a folder"):
        sublace.load(tmp_path, classifier())


@pytest.mark.parametrize("method", [sublace.laplace, sublace.swag])
def test_the_summary_says_when_mixing_was_not_checked(method, tmp_path):
    def time_major(model, inputs):
        return model(inputs.T)

    data = LABELS[0].T, LABELS[1]
    method(classifier(), data, "categorical", forward=time_major).save(tmp_path / "file")
    summary = sublace.load(tmp_path / "file", classifier(), forward=time_major).summary()
    assert "not checked" in summary
    assert "not checked" not in method(classifier(), LABELS, "categorical").summary()


def test_a_core_that_leaves_out_much_says_so():
    x, model = torch.randn(400, 8).double(), nn.Sequential(nn.Linear(8, 20), nn.Tanh())
    model.append(nn.Linear(20, 1)).double()
    problem = model, (x, model(x).detach()), sublace.Gaussian(0.05)
    exact = sublace.laplace(*problem, prior_precision=1.0).predict(2 * x).output_var
    for size, rough in (10, True), (150, False):
        posterior = sublace.subnetwork(*problem, size=size, prior_precision=1.0)
        error = (posterior.predict(2 * x).output_var / exact).log().abs().median().expm1()
        assert ("Raise size" in posterior.summary()) == rough == (error > 0.25)


def test_a_capped_remainder_warns_a_regression():
    x, model = torch.randn(300, 200), nn.Sequential(nn.Linear(200, 100), nn.Tanh())
    problem = model.append(nn.Linear(100, 1)), (x, model(x).detach()), sublace.Gaussian(0.1)
    with pytest.warns(UserWarning, match="outside the core of 50.*Raise size"):
        sublace.subnetwork(*problem, size=50, prior_precision=1.0, memory=2**24)


def test_a_noise_tuned_under_shared_variances_is_tuned_again_under_their_own():
    model = nn.Linear(40, 40, bias=False)

    def draw(count):
        inputs = torch.randn(count, 40)
        return inputs, model(inputs).detach() + 0.1 * torch.randn(count, 40)

    # Only one output is uncertain, and by far more than the noise.
    options = {"subset": torch.arange(40), "prior_precision": 1.0, "validation": draw(200)}
    data, test = draw(20), draw(200)
    losses = [
        -sublace.laplace(model, data, "gaussian", calibration=each, **options)
        .predict(test[0])
        .log_prob(test[1])
        .mean()
        for each in ("auto", "scale")
    ]
    assert losses[0] < losses[1] - 1
