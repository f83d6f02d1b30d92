"""What outlives a call: the user's model, the random state and saved files."""

import itertools
import json

import numpy as np
import oracle
import pytest
import safetensors
import safetensors.torch
import torch
import zoo
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sublace
from sublace import SublaceError


class Failure(Exception):
    pass


class Tripwire:
    """Passes a model's outputs on until it has been crossed `remaining` times, in either pass."""

    def __init__(self, error):
        self.error, self.remaining, self.crossings = error, float("inf"), 0

    def cross(self, *_):
        self.crossings += 1
        self.remaining -= 1
        if self.remaining < 0:
            raise self.error

    def __call__(self, model, inputs):
        output = model(inputs) + 0
        self.cross()
        if output.requires_grad:
            output.register_hook(self.cross)
        return output


@pytest.fixture
def path(tmp_path):
    return tmp_path / "posterior.safetensors"


def assert_same_predictions(posterior, other, inputs):
    for options in ({}, {"link": "mc", "samples": 8}):
        first, second = posterior.predict(inputs, **options), other.predict(inputs, **options)
        for field in ("output_mean", "output_var", "epistemic", "aleatoric", "total"):
            assert torch.equal(getattr(first, field), getattr(second, field)), field


def test_gradients_flags_and_hooks_survive_every_call(structure, unchanged, path):
    case = zoo.build("batch_norm")
    model = case.model
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    model[0].bias.grad = None
    model[0].register_forward_hook(lambda *_: None)
    model[0].weight.register_hook(lambda gradient: None)
    with unchanged(model):
        posterior = case.fit(structure=structure, subset=["0.*"])
        zoo.assert_matches(posterior, case, structure, case.train.indices("0.weight", "0.bias"))
        posterior.predict(case.test_inputs, link="mc").sample(3)
        posterior.predict(case.test_inputs, method="map")
        for draw in posterior.sample(2):
            draw["0.weight"].zero_()
        sublace.evaluate(posterior, case.data)
        sublace.subnetwork(model, case.data, "categorical", size=5, rule="variance")
        posterior.save(path)
        sublace.load(path, model)


@pytest.mark.parametrize("name", ["classifier", "bare_parameters"])
def test_hooks_that_clip_training_gradients_do_not_reach_the_curvature(name, structure):
    case = zoo.build(name)
    for parameter in case.model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    zoo.assert_matches(case.fit(structure=structure), case, structure)


@pytest.mark.parametrize("error", [Failure, KeyboardInterrupt])
@pytest.mark.parametrize("name", ["batch_norm", "masks_its_own_weight", "all_frozen"])
def test_an_interrupted_fit_leaves_the_model_alone(name, error, structure, unchanged):
    case, wire = zoo.build(name), Tripwire(error)
    case.fit(forward=wire, structure=structure)
    total = wire.crossings
    for moment in {0, 1, 2, total // 2, total - 1}:
        wire.remaining = moment
        with unchanged(case.model), pytest.raises((error, SublaceError)) as raised:
            case.fit(forward=wire, structure=structure)
        assert error is Failure or raised.type is KeyboardInterrupt
        assert torch.is_grad_enabled()
    zoo.assert_matches(case.fit(structure=structure), case, structure)


@pytest.mark.parametrize("error", [Failure, KeyboardInterrupt])
def test_a_failing_loader_leaves_the_model_alone(error, structure, unchanged):
    case = zoo.build("module_under_two_names")

    class Loader:
        def __iter__(self):
            yield from case.data[:2]
            raise error

    with unchanged(case.model), pytest.raises(error):
        case.fit(data=Loader(), structure=structure)


@pytest.mark.parametrize("moment", [0, 1])
def test_an_interrupted_prediction_harms_neither_model_nor_posterior(moment, structure, unchanged):
    case, wire = zoo.build("batch_norm"), Tripwire(KeyboardInterrupt)
    posterior = case.fit(forward=wire, structure=structure)
    wire.remaining = moment
    with unchanged(case.model), pytest.raises(KeyboardInterrupt):
        posterior.predict(case.test_inputs, link="mc", samples=16)
    wire.remaining = float("inf")
    zoo.assert_matches(posterior, case, structure)


def test_the_model_is_intact_between_draws(unchanged):
    case = zoo.build("module_under_two_names")
    draws = iter(case.fit().sample(3))
    with unchanged(case.model):
        assert "layer.weight" in next(draws)


def test_the_global_random_state_is_left_alone():
    case = zoo.build("dropout")
    # A loader draws its base seed from the global generator whenever it is iterated.
    data = TensorDataset(case.inputs, case.targets)
    before, numpy_before = torch.get_rng_state(), np.random.get_state()
    for source in (data, DataLoader(data, batch_size=4, shuffle=True)):
        posterior = case.fit(data=source, curvature="mc_fisher")
    sublace.select(case.model, data, "categorical", size=3, rule="random")
    posterior.predict(case.test_inputs, link="mc").sample(2)
    list(posterior.sample(2))
    assert torch.equal(torch.get_rng_state(), before)
    np.testing.assert_equal(np.random.get_state(), numpy_before)


@pytest.mark.parametrize("name", ["0.weight", "1.running_mean"])
@pytest.mark.parametrize("through_data", [False, True])
def test_predict_notices_a_changed_model(name, through_data):
    case = zoo.build("batch_norm")
    posterior = case.fit(subset="last_layer")
    tensor = case.model.state_dict(keep_vars=True)[name]
    with torch.no_grad():
        # A write through `.data` does not raise the tensor's version counter.
        (tensor.data if through_data else tensor).view(-1)[1] += 0.01
    with pytest.raises(SublaceError, match=name):
        posterior.predict(case.test_inputs)


def test_reloading_the_same_weights_is_not_a_change():
    case = zoo.build("batch_norm")
    posterior = case.fit()
    case.model.load_state_dict(zoo.build("batch_norm").model.state_dict())
    zoo.assert_matches(posterior, case)


def test_a_posterior_cannot_be_altered_through_what_it_returns(structure):
    case = zoo.build("classifier")
    indices = zoo.scattered(case.size)
    given = indices.clone()
    posterior = case.fit(structure=structure, subset=given)
    given.zero_()
    posterior.precision().zero_()
    with pytest.raises(AttributeError):
        posterior.prior_precision = 3.0
    zoo.assert_matches(posterior, case, structure, indices)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("classifier", {"prior_precision": "evidence_per_layer"}),
        ("classifier", {"subset": torch.tensor([3, 17, 40]), "prior_mean": 0.2}),
        ("regressor", {"likelihood": "gaussian", "prior_precision": "evidence"}),
        ("head_image_regression", {"likelihood": "gaussian"}),
        ("multilabel", {"curvature": "empirical_fisher"}),
        ("heteroscedastic", {"subset": "last_layer"}),
        ("head_convolutional", {}),
        ("tied_embedding_and_head", {}),
        ("weight_norm", {}),
    ],
)
def test_a_loaded_posterior_is_the_saved_one(name, options, structure, path):
    case = zoo.build(name)
    saved = case.fit(structure=structure, **options)
    saved.save(path)
    loaded = sublace.load(str(path), zoo.build(name).model)
    assert_same_predictions(saved, loaded, case.test_inputs)
    assert torch.equal(loaded.precision(), saved.precision())
    assert torch.equal(loaded.subset.indices, saved.subset.indices)
    assert loaded.prior_precision == saved.prior_precision
    assert loaded.log_evidence() == saved.log_evidence()
    assert loaded.summary() == saved.summary()
    draws = [list(posterior.sample(2, seed=3)) for posterior in (loaded, saved)]
    torch.testing.assert_close(*draws, rtol=0, atol=0)


def test_a_loaded_float32_posterior_predicts_bit_for_bit(structure, path):
    case = zoo.build("conv2d")
    case.model.float()
    saved = case.fit(data=(case.inputs.float(), case.targets), structure=structure)
    saved.save(path)
    assert_same_predictions(saved, sublace.load(path, case.model), case.test_inputs.float())


@pytest.mark.parametrize("name", ["batch_norm", "dropout"])
def test_loading_beside_a_model_in_train_mode(name, structure, path, unchanged):
    case, training = zoo.build(name), zoo.build(name).model.train()
    case.model.eval()
    saved = case.fit(structure=structure)
    saved.save(path)
    with unchanged(training):
        assert_same_predictions(saved, sublace.load(path, training), case.test_inputs)


@pytest.mark.parametrize("name", ["0.weight", "4.bias", "1.running_var"])
def test_loading_beside_other_weights(name, structure, path):
    case = zoo.build("batch_norm")
    case.fit(structure=structure, subset="last_layer").save(path)
    case.model.state_dict()[name].view(-1)[-1] += 1e-9
    with pytest.raises(SublaceError, match=name):
        sublace.load(path, case.model)


def test_loading_beside_permuted_weights(path):
    case = zoo.build("classifier")
    case.fit().save(path)
    case.model[0].weight.data = case.model[0].weight.data.flip(0)
    with pytest.raises(SublaceError, match=r"0\.weight"):
        sublace.load(path, case.model)


@pytest.mark.parametrize(
    ("alter", "name"),
    [
        (lambda model: model[:2].append(nn.Linear(5, 4)), r"2\.(weight|bias)"),
        (lambda model: model[:2], r"2\.(weight|bias)"),
        (lambda model: model.append(nn.Linear(3, 3)), r"3\.(weight|bias)"),
    ],
    ids=["wider", "shorter", "longer"],
)
def test_loading_beside_another_architecture(alter, name, structure, path):
    case = zoo.build("classifier")
    case.fit(structure=structure, subset=["0.*"]).save(path)
    with pytest.raises(SublaceError, match=name):
        sublace.load(path, alter(case.model).double())


def test_loading_does_not_depend_on_which_parameters_are_frozen(path):
    case = zoo.build("frozen_first_layer")
    saved = case.fit(subset=zoo.scattered(case.size))
    saved.save(path)
    thawed = zoo.build("frozen_first_layer").model.requires_grad_(True)
    assert_same_predictions(saved, sublace.load(path, thawed), case.test_inputs)


def test_a_forward_must_be_passed_to_load(path):
    case = zoo.build("picked_by_forward")
    case.fit().save(path)
    with pytest.raises(SublaceError, match="forward"):
        sublace.load(path, case.model)
    zoo.assert_matches(sublace.load(path, case.model, forward=case.forward), case)


def test_a_users_likelihood_must_be_passed_to_load(path):
    class Normal(sublace.Likelihood):
        def log_prob(self, output, target):
            return torch.distributions.Normal(output, zoo.NOISE).log_prob(target).sum(-1)

    case = zoo.build("regressor")
    case.fit(likelihood=Normal()).save(path)
    with pytest.raises(SublaceError, match="likelihood"):
        sublace.load(path, case.model)
    zoo.assert_matches(sublace.load(path, case.model, likelihood=Normal()), case)


def test_load_takes_the_noise_that_the_fit_was_given(path):
    model, x = nn.Conv1d(2, 2, 1), torch.randn(6, 2, 3)
    sublace.laplace(model, (x, x), sublace.Gaussian(0.3)).save(path)
    assert sublace.load(path, model, likelihood=sublace.Gaussian(0.3)).likelihood.dim == 1
    for other in (sublace.Gaussian(0.4), sublace.Gaussian(0.3, dim=2)):
        with pytest.raises(SublaceError, match="Leave likelihood= out"):
            sublace.load(path, model, likelihood=other)


def test_load_with_its_arguments_swapped(path):
    with pytest.raises(SublaceError, match="The path comes first"):
        sublace.load(nn.Linear(1, 1), path)


def test_saving_into_a_folder_that_is_a_file(path):
    path.touch()
    with pytest.raises(SublaceError, match="Cannot save"):
        sublace.prior(nn.Linear(1, 1), "gaussian").save(path / "inner")


@pytest.mark.parametrize("kept", [0, 4, 100, -1])
def test_a_truncated_file(kept, structure, path):
    case = zoo.build("classifier")
    case.fit(structure=structure).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SublaceError, match=path.name):
        sublace.load(path, case.model)


def test_a_file_of_something_else(path):
    model = zoo.build("classifier").model
    safetensors.torch.save_file(model.state_dict(), path)
    with pytest.raises(SublaceError, match=path.name):
        sublace.load(path, model)


def test_a_newer_format(structure, path):
    case = zoo.build("classifier")
    case.fit(structure=structure).save(path)
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["sublace"])
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(
        tensors, path, {"sublace": json.dumps(description | {"format": 999})}
    )
    with pytest.raises(SublaceError, match="999") as error:
        sublace.load(path, case.model)
    assert error.match(r"(?i)newer|upgrade")


def test_a_failed_save_leaves_the_old_file_whole(structure, path):
    resource = pytest.importorskip("resource")
    case = zoo.build("classifier")
    case.fit(structure=structure).save(path)
    old, replacement = path.read_bytes(), case.fit(structure=structure, prior_precision=5.0)

    # A limit on this process's file sizes stands in for a disk that fills up midway.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2, limits[1]))
    try:
        with pytest.raises((OSError, SublaceError, safetensors.SafetensorError)):
            replacement.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == old
    assert list(path.parent.iterdir()) == [path]

    replacement.save(path)
    assert sublace.load(path, case.model).prior_precision == 5.0


def test_a_loaded_posterior_outlives_its_file(structure, path):
    case = zoo.build("classifier")
    case.fit(structure=structure).save(path)
    loaded = sublace.load(path, case.model)
    path.write_bytes(bytes(path.stat().st_size))
    zoo.assert_matches(loaded, case, structure)


def test_a_file_holds_no_pickle_and_no_examples(structure, path):
    case = zoo.build("regressor")
    inputs, targets = torch.randn(500, 4).double(), torch.randn(500, 2).double()
    sizes = []
    for count in (5, 500):
        case.fit((inputs[:count], targets[:count]), "gaussian", structure=structure).save(path)
        sizes.append(path.stat().st_size)
    assert abs(sizes[1] - sizes[0]) < 200

    content = path.read_bytes()
    for row, dtype in itertools.product((inputs[0], targets[0]), (torch.float32, torch.float64)):
        assert row.to(dtype).numpy().tobytes() not in content
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["sublace"])["format"] >= 1
    # A pickle could only hide in a tensor of bytes, and it begins with its protocol.
    for tensor in safetensors.torch.load(content).values():
        assert tensor.dtype != torch.uint8 or tensor.reshape(-1)[:1].tolist() != [0x80]
    oracle.assert_exact(sublace.load(path, case.model).subset.indices, torch.arange(case.size))
