"""A user's mistake raises an error that names its cause."""

import pytest
import torch
import zoo
from torch import nn
from zoo import Net
from zoo.table import features, tokens

import sublace
from sublace import SublaceError

NAN, INFINITY = float("nan"), float("inf")


@pytest.fixture
def case():
    return zoo.build("classifier")


def test_the_error_is_a_value_error():
    assert issubclass(SublaceError, ValueError)


def test_a_model_in_place_of_a_posterior_to_evaluate(case):
    with pytest.raises(SublaceError, match='method="map"'):
        sublace.evaluate(case.model, case.data)


def test_a_state_dict_in_place_of_a_model_to_penalise(case):
    with pytest.raises(SublaceError, match="Pass a model"):
        case.fit().penalty(case.model.state_dict())


@pytest.mark.parametrize("value", [NAN, INFINITY])
@pytest.mark.parametrize("batch", [0, 2])
@pytest.mark.parametrize("part", [0, 1], ids=["inputs", "targets"])
def test_data_that_are_not_finite(part, batch, value, structure):
    case = zoo.build("regressor")
    data = case.data
    data[batch][part][0, 1] = value
    with pytest.raises(SublaceError, match=rf"(?i)batch {batch}\b") as error:
        case.fit(data=data, structure=structure)
    assert error.match(r"(?i)\bnan\b|finite")


def test_outputs_that_are_not_finite():
    model = Net(lambda m, x: m.layer(x.log()), layer=nn.Linear(2, 3))
    inputs = torch.rand(8, 2) + 1
    inputs[6, 0] = -1
    data = zoo.batches(inputs, torch.zeros(8, dtype=torch.long), 4)
    with pytest.raises(SublaceError, match=r"(?i)batch 1\b") as error:
        sublace.laplace(model, data, "categorical")
    assert error.match(r"(?i)\bnan\b|finite")


@pytest.mark.parametrize(
    ("name", "label"),
    [("classifier", 3), ("classifier", -7), ("multilabel", 2), ("multilabel", -1)],
)
def test_a_label_out_of_range(name, label, structure):
    case = zoo.build(name)
    case.targets[5] = label
    with pytest.raises(SublaceError, match=r"(?i)batch 1\b") as error:
        case.fit(structure=structure)
    assert error.match(r"(?i)label|target")


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("regressor", lambda y: y[:, 0]),
        ("regressor", lambda y: y[:, :1]),
        ("regressor", lambda y: y[:1]),
        ("scalar_regressor", lambda y: y.expand(-1, 2)),
        ("multilabel", lambda y: y[:, :1]),
        ("classifier", lambda y: y[:-1]),
        ("classifier", lambda y: y + 0.5),
        ("heteroscedastic", lambda y: y[:, :1]),
    ],
)
def test_targets_that_do_not_fit_the_outputs(name, spoil):
    case = zoo.build(name)
    with pytest.raises(SublaceError, match=r"(?i)label|target") as error:
        case.fit(data=(case.inputs, spoil(case.targets)))
    assert error.match(r"(?i)batch 0\b")


def test_no_data(case, structure):
    for data in ([], (case.inputs[:0], case.targets[:0])):
        with pytest.raises(SublaceError, match=r"(?i)empty|no (data|examples|batches)"):
            case.fit(data=data, structure=structure)


def test_no_targets(case):
    for data in ({"input": case.inputs}, case.inputs, [case.inputs]):
        with pytest.raises(SublaceError, match=r"(?i)label|target"):
            case.fit(data=data)


def test_a_one_shot_generator(case, structure):
    for data in ((batch for batch in case.data), iter(case.data)):
        with pytest.raises(SublaceError, match=r"(?i)generator|iterator|once"):
            case.fit(data=data, structure=structure)


@pytest.mark.parametrize("prior", [0, -1.0, NAN, INFINITY, {"0.*": 1.0, "2.*": 0.0}])
def test_a_prior_that_is_not_positive(case, prior, structure):
    with pytest.raises(SublaceError, match=r"(?is)prior.*positive"):
        case.fit(prior_precision=prior, structure=structure)


def test_a_prior_that_leaves_a_parameter_out(case):
    with pytest.raises(SublaceError, match=r"2\.bias"):
        case.fit(prior_precision={"0.*": 1.0, "2.weight": 1.0})


def test_a_prior_mean_of_the_wrong_shape(case):
    mean = {name: torch.zeros_like(value) for name, value in case.model.named_parameters()}
    with pytest.raises(SublaceError, match=r"2\.weight"):
        case.fit(prior_mean=mean | {"2.weight": torch.zeros(5, 3)})


@pytest.mark.parametrize("noise", [0.0, -0.3, NAN])
def test_noise_that_is_not_positive(noise):
    with pytest.raises(SublaceError, match=r"(?is)noise.*positive"):
        sublace.Gaussian(noise=noise)


@pytest.mark.parametrize(
    ("subset", "cause"),
    [
        (torch.tensor([1, 7, 7]), r"(?i)duplicate|repeat|twice|more than once"),
        (torch.tensor([0, 43]), r"\b43\b"),
        (torch.tensor([-1, 3]), r"-1\b|negative|range"),
        (torch.tensor([0.0, 1.5]), r"integer"),
        (torch.tensor([[0, 1]]), r"(?i)1-D|dimension"),
        (torch.tensor([], dtype=torch.long), r"(?i)empty|\bno\b|at least"),
        ([], r"(?i)empty|\bno\b|at least"),
        (["decoder.*"], r"decoder\.\*"),
        (["0.weight", "2.wieght"], r"2\.wieght"),
    ],
)
def test_a_bad_subset(case, subset, cause, structure):
    with pytest.raises(SublaceError, match=cause):
        case.fit(subset=subset, structure=structure)


def test_naming_a_frozen_parameter():
    with pytest.raises(SublaceError, match=r"0\.weight"):
        zoo.build("frozen_first_layer").fit(subset=["0.weight"])


def test_a_subset_selected_for_another_model(case):
    other = zoo.build("conv1d")
    subset = sublace.select(other.model, other.data, "categorical", size=5, rule="magnitude")
    with pytest.raises(SublaceError, match=r"(?i)subset"):
        case.fit(subset=subset)


@pytest.mark.parametrize(
    ("option", "a_valid_name"),
    [
        ("likelihood", "categorical"),
        ("structure", "diag"),
        ("curvature", "ggn"),
        ("prior_precision", "evidence"),
    ],
)
def test_an_unknown_name_in_a_fit_lists_the_known_ones(case, option, a_valid_name):
    with pytest.raises(SublaceError, match="misspelt") as error:
        case.fit(**{option: "misspelt"})
    assert error.match(a_valid_name)


@pytest.mark.parametrize(
    ("option", "a_valid_name"), [("method", "glm"), ("link", "probit"), ("covariance", "joint")]
)
def test_an_unknown_name_in_a_prediction_lists_the_known_ones(case, option, a_valid_name):
    with pytest.raises(SublaceError, match="misspelt") as error:
        case.fit().predict(case.test_inputs, **{option: "misspelt"})
    assert error.match(a_valid_name)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"size": 5, "rule": "misspelt"}, "magnitude"),
        ({"size": 0, "rule": "random"}, "size"),
        ({"size": -3, "rule": "magnitude"}, "size"),
        ({"size": 2.5, "rule": "magnitude"}, "size"),
    ],
)
def test_a_bad_selection(case, options, cause):
    with pytest.raises(SublaceError, match=cause):
        sublace.select(case.model, case.data, "categorical", **options)


@pytest.mark.parametrize("level", [0.0, 1.0, 95])
def test_a_level_that_is_not_a_probability(level):
    case = zoo.build("regressor")
    with pytest.raises(SublaceError, match="level"):
        case.fit().predict(case.test_inputs).interval(level)


def test_log_prob_refuses_to_broadcast():
    case = zoo.build("regressor")
    with pytest.raises(SublaceError, match=r"(?i)shape"):
        case.fit().predict(case.inputs).log_prob(case.targets[:, :1])


MIXERS = {
    "centres the batch": lambda: Net(lambda _, h: h - h.mean(0)),
    "centres without a gradient": lambda: Net(lambda _, h: h - h.mean(0).detach()),
    "softmax over the batch": lambda: nn.Softmax(0),
    "sees the previous example": lambda: Net(lambda _, h: h.cumsum(0)),
    "sees the next example": lambda: Net(lambda _, h: h.flip(0).cumsum(0).flip(0)),
    "returns them in another order": lambda: Net(lambda _, h: h.flip(0)),
    "batch statistics in eval mode": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "attends across the batch": lambda: nn.TransformerEncoderLayer(4, 2, 6),
}


@pytest.mark.parametrize("subset", ["all", "last_layer"])
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_model_that_mixes_examples(mixer, subset, unchanged):
    model = nn.Sequential(nn.Linear(4, 4), MIXERS[mixer](), nn.Linear(4, 3)).double()
    data = features(4), tokens(3, 1)[:, 0]
    with unchanged(model), pytest.raises(SublaceError, match=r"(?i)\bmix|independent"):
        sublace.laplace(model, data, "categorical", subset=subset)


def test_mixing_is_noticed_after_a_first_batch_of_one():
    model = nn.Sequential(nn.Linear(4, 4), MIXERS["sees the previous example"](), nn.Linear(4, 3))
    data = [(torch.randn(size, 4), torch.randint(3, (size,))) for size in (1, 5)]
    with pytest.raises(SublaceError, match=r"(?i)\bmix|independent"):
        sublace.laplace(model, data, "categorical")


def test_a_model_without_parameters(case):
    with pytest.raises(SublaceError, match="parameters"):
        sublace.laplace(nn.Identity(), case.data, "categorical")


def test_a_result_that_is_not_a_tensor_points_to_forward(case):
    model = Net(lambda m, x: {"first": m.net(x), "second": x}, net=case.model)
    with pytest.raises(SublaceError, match="forward"):
        sublace.laplace(model, case.data, "categorical")


def test_a_matrix_too_large_for_memory_is_refused_with_its_size():
    data = torch.randn(2, 2000), torch.tensor([0, 1])
    with pytest.raises(SublaceError, match=r"\d ?([GT]i?B|bytes)"):
        sublace.laplace(nn.Linear(2000, 1000), data, "categorical", structure="full")
