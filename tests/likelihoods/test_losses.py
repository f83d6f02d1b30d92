"""A loss module, a class weight and a temperature give the curvature of the loss itself."""

import pytest
import torch
from torch import nn

import sublace

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(30, 2, generator=GENERATOR).double()
STEPS = torch.randn(30, 4, 2, generator=GENERATOR).double()
LABELS = torch.randint(3, (30,), generator=GENERATOR)
TAGS = torch.randint(-1, 3, (30, 4), generator=GENERATOR)
ANSWERS = torch.randint(2, (30, 3), generator=GENERATOR).double()
SOFT = torch.randn(30, 3, generator=GENERATOR).double().softmax(1)
WEIGHT = torch.tensor([0.5, 4.0, 0.0]).double()
SUM = {"reduction": "sum"}


def linear(*after):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 3), *after).double()


def expand(loss, model, x, y):
    """The Hessian of a loss under a unit prior, and the evidence that follows from it."""

    def total(flat):
        weights = {"0.weight": flat[:6].view(3, 2), "0.bias": flat[6:]}
        output = torch.func.functional_call(model, weights, x)
        return loss(output.movedim(-1, 1), y) + flat.square().sum() / 2

    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    hessian = torch.autograd.functional.hessian(total, flat)
    return hessian, float(-total(flat) - hessian.logdet() / 2)


CASES = {
    "plain": (nn.CrossEntropyLoss(**SUM), (), X, LABELS),
    "weights": (nn.CrossEntropyLoss(WEIGHT, **SUM), (), X, LABELS),
    "smoothing": (nn.CrossEntropyLoss(label_smoothing=0.2, **SUM), (), X, LABELS),
    "soft": (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.2, **SUM), (), X, SOFT),
    "tags": (
        nn.CrossEntropyLoss(WEIGHT, ignore_index=-1, label_smoothing=0.2, **SUM),
        (),
        STEPS,
        TAGS,
    ),
    "log softmax": (nn.NLLLoss(WEIGHT, **SUM), [nn.LogSoftmax(1)], X, LABELS),
    "positives": (nn.BCEWithLogitsLoss(pos_weight=WEIGHT, **SUM), (), X, ANSWERS),
    "both": (nn.BCEWithLogitsLoss(WEIGHT.flip(0), pos_weight=WEIGHT, **SUM), (), X, SOFT),
    "sigmoid": (nn.BCELoss(WEIGHT, **SUM), [nn.Sigmoid()], X, ANSWERS),
}


@pytest.mark.parametrize("curvature", ["ggn", "hessian"])
@pytest.mark.parametrize("case", CASES)
def test_the_posterior_expands_the_loss(case, curvature, tmp_path):
    loss, after, x, y = CASES[case]
    model = linear(*after)
    posterior = sublace.laplace(model, (x, y), loss, curvature=curvature, prior_precision=1.0)
    hessian, evidence = expand(loss, model, x, y)
    torch.testing.assert_close(posterior.precision(), hessian)
    assert posterior.log_evidence() == pytest.approx(evidence)
    posterior.save(tmp_path / "file")
    twice = sublace.load(tmp_path / "file", model, likelihood=loss).update((x, y))
    torch.testing.assert_close(twice.precision(), 2 * hessian - torch.eye(9))


def test_a_temperature_divides_the_loss(tmp_path):
    model, likelihood = linear(), sublace.Categorical().tempered(4)
    posterior = sublace.laplace(model, (X, LABELS), likelihood, prior_precision=1.0)
    hessian, evidence = expand(lambda o, y: nn.CrossEntropyLoss(**SUM)(o, y) / 4, model, X, LABELS)
    torch.testing.assert_close(posterior.precision(), hessian)
    assert posterior.log_evidence() == pytest.approx(evidence)
    posterior.save(tmp_path / "file")
    assert ".tempered(4)" in sublace.load(tmp_path / "file", model).summary()


def test_a_temperature_leaves_the_estimate_of_the_noise():
    plain, warm = (
        sublace.laplace(linear(), (X, SOFT), likelihood, prior_precision=1.0)
        for likelihood in (nn.MSELoss(), sublace.Gaussian().tempered(4))
    )
    torch.testing.assert_close(warm.likelihood.noise, plain.likelihood.noise)
    curvatures = [each.precision() - torch.eye(9) for each in (plain, warm)]
    torch.testing.assert_close(curvatures[0], 4 * curvatures[1])


def test_the_gaussian_loss_is_the_heteroscedastic_likelihood():
    def forward(model, x):
        return model(x)[:, :1], model(x)[:, 1:2].exp()

    posterior = sublace.laplace(linear(), (X, SOFT[:, :1]), nn.GaussianNLLLoss(), forward=forward)
    mean, variance = forward(linear(), X)
    expected = nn.GaussianNLLLoss(full=True, reduction="none")(mean, SOFT[:, :1], variance)
    found = posterior.predict(X, method="map").log_prob(SOFT[:, :1])
    torch.testing.assert_close(found, -expected[:, 0].detach())


BY_HAND = {
    "softmax": (sublace.Categorical, LABELS, lambda z: z.exp() / z.exp().sum(1, keepdim=True)),
    "sigmoid": (sublace.Bernoulli, ANSWERS, lambda z: 1 / (1 + (-z).exp())),
}


@pytest.mark.parametrize("logs", [False, True])
@pytest.mark.parametrize("case", BY_HAND)
def test_a_model_can_be_said_to_return_probabilities(case, logs, tmp_path):
    kind, y, squash = BY_HAND[case]

    def forward(model, x):
        return squash(model(x)).log() if logs else squash(model(x))

    model, said = linear(), kind(outputs="log_probabilities" if logs else "probabilities")
    expected = sublace.laplace(model, (X, y), kind(), prior_precision=1.0).predict(X).probs
    sublace.laplace(model, (X, y), said, prior_precision=1.0, forward=forward).save(tmp_path / "f")
    loaded = sublace.load(tmp_path / "f", model, forward=forward)
    torch.testing.assert_close(loaded.predict(X).probs, expected)
    with pytest.raises(sublace.SublaceError, match="returns other numbers"):
        sublace.laplace(model, (X, y), said)


def test_a_last_sigmoid_can_be_said_to_give_logits():
    model = linear(nn.Sigmoid())
    posterior = sublace.laplace(model, (X, LABELS), sublace.Categorical(outputs="logits"))
    torch.testing.assert_close(posterior.predict(X).output_mean, model(X).detach())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sublace.Categorical(weight=[1, 2]), "2 class weights and 3 classes"),
        (lambda: sublace.Categorical(weight=[1, -2, 1]), "not negative"),
        (lambda: sublace.Categorical(label_smoothing=1.5), "label_smoothing must"),
        (lambda: sublace.Categorical(outputs="probs"), "outputs"),
        (lambda: sublace.Categorical().tempered(0), "temperature must"),
        (lambda: sublace.StudentT(df=1), "df must be above 1"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(sublace.SublaceError, match=message):
        sublace.laplace(linear(), (X, LABELS), make())
