"""The module of a posterior predicts as the posterior does, in one pass and wherever it runs."""

import copy
import subprocess
import sys

import pytest
import torch
from calibration.problems import blobs, classifier, regressor, wave
from torch import nn

import sublace
from sublace import SublaceError

pytestmark = pytest.mark.filterwarnings("ignore:This posterior's novelty")

LABELS, VALUES = blobs(200, 0), wave(200, 0)
PROBLEMS = {
    "categorical": (classifier, blobs),
    "gaussian": (regressor, wave),
    "bernoulli": (classifier, lambda *size: one_hot(*blobs(*size))),
}


def one_hot(inputs, labels):
    return inputs, nn.functional.one_hot(labels)


def fit(likelihood, method=sublace.laplace, calibrated=True, **options):
    model, draw = PROBLEMS[likelihood]
    validation = draw(120, 1) if calibrated else None
    return method(model(), draw(200, 0), likelihood, validation=validation, **options)


def new_inputs(likelihood):
    inputs = PROBLEMS[likelihood][1](7, 2)[0]
    return inputs * torch.linspace(0.5, 3, 7)[:, None]


def assert_close(found, expected, tolerance=1e-4):
    for name, value in expected.items():
        torch.testing.assert_close(found[name], value, rtol=tolerance, atol=tolerance, msg=None)


def read(prediction, names):
    regions = {"sets": prediction.sets, "accept": lambda: prediction.accept(0.2)}
    regions["lower"] = lambda: prediction.interval(conformal=True)[0]
    regions["upper"] = lambda: prediction.interval(conformal=True)[1]
    return {
        name: regions[name]() if name in regions else getattr(prediction, name) for name in names
    }


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("likelihood", PROBLEMS)
@pytest.mark.parametrize("structure", ["full", "diag", "kfac", "inf"])
def test_a_last_layer_is_served_exactly(structure, likelihood, calibrated):
    posterior = fit(likelihood, calibrated=calibrated, subset="last_layer", structure=structure)
    risk = 0.2 if calibrated and likelihood != "gaussian" else None
    inputs = new_inputs(likelihood)
    module = posterior.to_module(inputs[:2], risk=risk)
    served = module(inputs)
    assert len(served) == (7 if calibrated else 4) and max(module.fidelity.values()) < 1e-3
    assert_close(served, read(posterior.predict(inputs), served))


@pytest.mark.parametrize("structure", ["full", "kfac"])
@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_a_wide_last_layer_without_a_bias_is_served_exactly_at_each_position(likelihood, structure):
    model = nn.Sequential(nn.Embedding(9, 3), nn.Tanh(), nn.Linear(3, 40, bias=False))
    tokens = torch.randint(9, (20, 5))
    targets = tokens if likelihood == "categorical" else torch.randn(20, 5, 40)
    options = {"subset": "last_layer", "structure": structure}
    posterior = sublace.laplace(model, (tokens, targets), likelihood, **options)
    served = posterior.to_module(tokens)(tokens[:3, :4])
    assert_close(served, read(posterior.predict(tokens[:3, :4], method="glm"), served))


def test_a_calibrated_classifier_keeps_its_probabilities_and_guarantees_when_distilled():
    posterior, inputs = fit("categorical", sublace.subnetwork, size=50), new_inputs("categorical")
    served = posterior.to_module(LABELS[0], risk=0.2)(inputs)
    assert_close(served, read(posterior.predict(inputs), served.keys() - {"epistemic"}))


@pytest.mark.parametrize(
    "make",
    [
        lambda: fit("gaussian", sublace.subnetwork, calibrated=False, size=100),
        lambda: fit("categorical", structure="kfac", calibration="scale"),
        lambda: sublace.swag(regressor(), VALUES, "gaussian", epochs=5),
    ],
    ids=["subnetwork", "scale", "swag"],
)
def test_the_fidelity_of_a_distilled_variance_holds_on_new_inputs(make):
    posterior = make()
    draw = blobs if posterior.likelihood.tunable == "logits" else wave
    module, inputs = posterior.to_module(draw(400, 3)[0]), draw(400, 4)[0]
    served, own = module(inputs), read(posterior.predict(inputs), module.fidelity)
    for name, claimed in module.fidelity.items():
        gaps, sizes = (served[name] - own[name]).abs(), served[name].abs().maximum(own[name].abs())
        gaps, sizes = gaps.view(400, -1).sum(1), sizes.view(400, -1).sum(1)
        gap = float((gaps / sizes.maximum(sizes.mean())).mean())
        # One odd example among the 80 that were held out moves the claim by up to 1 / 80.
        assert gap <= 2 * claimed + 1 / 80 and gap < (0.6 if name == "epistemic" else 0.1)


def test_a_distilled_variance_grows_away_from_the_data():
    posterior = fit("gaussian", sublace.subnetwork, calibrated=False, size=100)
    inputs = torch.tensor([[-2.5], [0.5], [12.0], [100.0], [-1000.0]])
    served = posterior.to_module(VALUES[0])(inputs)["epistemic"]
    assert (served[1:] > 3 * served[0]).all()
    assert ((served / posterior.predict(inputs).epistemic).log10().abs() < 2).all()


def test_a_network_alone_is_served_with_its_calibration():
    posterior = sublace.calibrate(classifier(), blobs(120, 1), "categorical", data=LABELS)
    served = posterior.to_module(LABELS[0][:2])(inputs := new_inputs("categorical"))
    assert_close(served, read(posterior.predict(inputs), served))


def test_it_runs_a_copy_of_the_model_once_from_any_thread(unchanged, pool):
    model, calls = copy.deepcopy(classifier()).train(), []
    with unchanged(model):
        module = sublace.laplace(model, LABELS, "categorical", structure="kfac").to_module(
            LABELS[0]
        )
    module.model[0].register_forward_hook(lambda *_: calls.append(1))
    expected = module(LABELS[0])
    model[0].weight.data.zero_()

    def serve(row):
        with torch.inference_mode():
            return module(LABELS[0][row : row + 1])

    for row, served in enumerate(pool.map(serve, range(40))):
        assert_close(served, {name: each[row : row + 1] for name, each in expected.items()})
    assert len(calls) == 41


def text_classifier():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    def draw(count, length):
        mask = (torch.arange(length) < torch.randint(2, length + 1, (count, 1))).long()
        tokens = torch.randint(1, 20, (count, length)) * mask
        return {"input_ids": tokens, "attention_mask": mask}, tokens[:, 0] % 2

    config = DistilBertConfig(vocab_size=20, dim=8, hidden_dim=8, n_layers=1, n_heads=2)
    model = sublace.train(
        DistilBertForSequenceClassification(config), draw(60, 6), "categorical", epochs=5
    )
    options = {"subset": "last_layer", "validation": draw(80, 6)}
    return sublace.laplace(model, draw(60, 6), "categorical", **options), draw(7, 9)[0]


def test_the_mask_is_found_by_its_key():
    posterior, inputs = text_classifier()
    module = posterior.to_module(inputs)
    assert_close(module(dict(reversed(inputs.items()))), module(inputs))
    unmasked = {"input_ids": inputs["input_ids"]}
    assert_close(module(unmasked), read(posterior.predict(unmasked), ["probs", "novelty"]), 1e-3)


class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout())
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x /= 2
        return nn.functional.linear(self.body(x), weight=self.head.weight, bias=self.head.bias)


@pytest.mark.filterwarnings("ignore:The network predicts")
def test_neither_training_mode_nor_autocast_nor_nan_disturbs_it():
    options = {"subset": "last_layer", "validation": blobs(120, 1)}
    posterior = sublace.laplace(Normalising(), LABELS, "categorical", **options)
    module, inputs = posterior.to_module(LABELS[0]), new_inputs("categorical")
    expected = read(posterior.predict(inputs), module(inputs))
    nn.Sequential(module).train()
    with torch.autocast("cpu"):
        assert_close(module(inputs), expected)
    assert torch.equal(inputs, new_inputs("categorical"))
    inputs[0, 0] = torch.nan
    served = module(inputs)
    assert served["probs"][0].isnan().all() and served["familiarity"].argmin() == 0
    assert_close({k: v[1:] for k, v in served.items()}, {k: v[1:] for k, v in expected.items()})


def image_classifier():
    def draw(count):
        images = torch.randn(count, 2, 10, 10)
        return images, images[:, 0, 0, :3].argmax(1)

    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Flatten())
    model.extend([nn.Linear(144, 3), nn.Softmax(1)])
    options = {"structure": "kfac", "validation": draw(80)}
    return sublace.laplace(model, draw(60), "categorical", **options), draw(40)[0]


EXPORTED = {
    "text": text_classifier,
    "image": image_classifier,
    "regression": lambda: (fit("gaussian", subset="last_layer"), new_inputs("gaussian")),
}


def first_rows(inputs, count, length=None):
    if isinstance(inputs, dict):
        return {name: each[:count, :length] for name, each in inputs.items()}
    return inputs[:count]


def export(module, inputs):
    free = {0: torch.export.Dim("batch")}
    if isinstance(inputs, dict):
        free = dict.fromkeys(inputs, free | {1: torch.export.Dim.DYNAMIC})
    return torch.export.export(module, (first_rows(inputs, 3, 5),), dynamic_shapes=(free,))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", EXPORTED)
def test_onnx_runtime_agrees_at_other_batch_sizes(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    posterior, inputs = EXPORTED[name]()
    module = posterior.to_module(inputs)
    names, path = list(module(inputs)), tmp_path / "model.onnx"
    module.to_onnx(path, first_rows(inputs, 1, 5))
    session = onnxruntime.InferenceSession(path)
    for count in 1, 7:
        some = first_rows(inputs, count)
        tensors = some.values() if isinstance(some, dict) else [some]
        feed = {i.name: each.numpy() for i, each in zip(session.get_inputs(), tensors, strict=True)}
        found = map(torch.from_numpy, session.run(names, feed))
        assert_close(dict(zip(names, found, strict=True)), module(some))


def test_an_exported_file_runs_without_sublace(tmp_path):
    module = fit("categorical", structure="kfac").to_module(LABELS[0])
    inputs = new_inputs("categorical")
    torch.export.save(export(module, inputs), tmp_path / "model.pt2")
    torch.save(inputs, tmp_path / "inputs")
    script = (
        "import sys, torch; sys.modules['sublace'] = None; "
        "torch.save(torch.export.load('model.pt2').module()(torch.load('inputs')), 'outputs')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_close(torch.load(tmp_path / "outputs"), module(inputs))


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_it_compiles(likelihood):
    inputs = new_inputs(likelihood)
    module = fit(likelihood, subset="last_layer").to_module(inputs)
    assert_close(torch.compile(module, backend="aot_eager")(inputs), module(inputs))


def test_what_cannot_be_served_is_refused_with_the_reason():
    model, plain = classifier(), fit("categorical", calibrated=False, structure="diag")
    with pytest.raises(SublaceError, match="no single network"):
        sublace.ensemble([model, model], "categorical").to_module(LABELS[0])
    with pytest.raises(SublaceError, match="no guarantees"):
        plain.to_module(LABELS[0], level=0.8)
    with pytest.raises(SublaceError, match="held-out examples"):
        fit("categorical", subset="last_layer").to_module(LABELS[0], level=0.999)
    with pytest.raises(SublaceError, match="closure"):
        fit("categorical", structure="diag", forward=lambda _, x: model(x)).to_module(LABELS[0])
    sampled = sublace.calibrate(sublace.swag(model, LABELS, "categorical", epochs=2), blobs(60, 1))
    with pytest.warns(UserWarning, match="guarantees are approximate"):
        sampled.to_module(LABELS[0])
    with pytest.warns(UserWarning, match="novelty takes a backward pass"):
        fit("categorical", calibrated=False, prior_precision=1.0).to_module(LABELS[0])
    with pytest.warns(UserWarning, match="only 2 inputs"):
        plain.to_module(LABELS[0][:2])
