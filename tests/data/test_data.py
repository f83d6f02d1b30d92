"""However the same examples are presented, the posterior is the same."""

import oracle
import pytest
import torch
import zoo
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from zoo.table import features, tokens

import sublace


class Stream(IterableDataset):
    """A data set without a length."""

    def __init__(self, inputs, targets):
        self.inputs, self.targets = inputs, targets

    def __iter__(self):
        return zip(self.inputs, self.targets, strict=True)


class Reiterable:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from self.batches


class Records(Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]


CONTAINERS = {
    "one batch": lambda x, y: (x, y),
    "a list of one batch": lambda x, y: [(x, y)],
    "a list of two batches": lambda x, y: zoo.batches(x, y, 5),
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "int32 labels": lambda x, y: (x, y.int()),
    "uint8 labels": lambda x, y: (x, y.byte()),
    "a column of labels": lambda x, y: (x, y[:, None]),
    "inputs that require gradients": lambda x, y: (x.requires_grad_(), y),
    "a mapping": lambda x, y: {"input": x, "labels": y},
    "a data set": TensorDataset,
    "a data set of plain labels": lambda x, y: Records(list(zip(x, y.tolist(), strict=True))),
    "a data set of mappings": lambda x, y: Records(
        [{"input": row, "labels": label} for row, label in zip(x, y, strict=True)]
    ),
    "a data set without a length": Stream,
    "a loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=4),
    "a shuffling loader": lambda x, y: DataLoader(TensorDataset(x, y), batch_size=2, shuffle=True),
    "a loader without a length": lambda x, y: DataLoader(Stream(x, y), batch_size=4),
    "a re-iterable": lambda x, y: Reiterable(zoo.batches(x, y, 4)),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_any_container_gives_the_same_posterior(container, structure):
    case = zoo.build("classifier")
    data = CONTAINERS[container](case.inputs, case.targets)
    zoo.assert_matches(case.fit(data=data, structure=structure), case, structure)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 9])
@pytest.mark.parametrize("name", ["batch_norm", "head_convolutional", "squeezed_scalar"])
def test_the_batch_size_changes_nothing(name, size, structure):
    case = zoo.build(name)
    posterior = case.fit(data=zoo.batches(case.inputs, case.targets, size), structure=structure)
    zoo.assert_matches(posterior, case, structure)


@pytest.mark.parametrize("sequence", [tuple, list])
def test_inputs_of_different_shapes_are_positional_arguments(sequence, structure):
    case = zoo.build("layer_shared_by_two_lengths")
    data = zoo.batches(sequence(case.inputs), case.targets, 4)
    zoo.assert_matches(case.fit(data=data, structure=structure), case, structure)


def test_a_mapping_with_labels_is_a_batch_of_keyword_arguments(structure):
    case = zoo.build("distilbert")
    data = [{**inputs, "labels": labels} for inputs, labels in case.data]
    zoo.assert_matches(case.fit(data=data, structure=structure), case, structure)


@pytest.mark.parametrize("name", ["distilbert", "gpt2"])
def test_more_padding_changes_nothing(name, structure):
    case = zoo.build(name)

    def pad(inputs, labels, extra):
        inputs = oracle.map_tensors(lambda x: functional.pad(x, (0, extra)), inputs)
        return inputs, labels if labels.ndim == 1 else functional.pad(
            labels, (0, extra), value=-100
        )

    data = [pad(*batch, extra) for batch, extra in zip(case.data, (1, 4, 2), strict=True)]
    zoo.assert_matches(case.fit(data=data, structure=structure), case, structure)


@pytest.mark.parametrize("likelihood", ["gaussian", "bernoulli"])
@pytest.mark.parametrize("target_shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("output_shape", [(-1,), (-1, 1)])
def test_vectors_and_columns_are_never_broadcast(output_shape, target_shape, likelihood, structure):
    def builder():
        model = zoo.Net(lambda m, x: m.layer(x).view(output_shape), layer=nn.Linear(4, 1))
        return model, features(4)

    case = zoo.make_case(builder, likelihood)
    targets = case.targets.view(target_shape)
    posterior = case.fit(data=zoo.batches(case.inputs, targets, 4), structure=structure)
    zoo.assert_matches(posterior, case, structure)

    # The GGN ignores the targets, so only these show a broadcast.
    fit = oracle.log_likelihood(case.train, case.targets, case.density)
    evidence = oracle.log_evidence(fit, case.train.weights, case.precision(structure), zoo.PRIOR)
    oracle.assert_exact(posterior.log_evidence(), evidence)
    log_prob = posterior.predict(case.inputs, method="map").log_prob(targets)
    assert log_prob.shape == (len(targets),)
    oracle.assert_exact(log_prob.sum(), fit)


def image_logits(classes, height, width, class_dim):
    def builder():
        model = zoo.Net(lambda m, x: m.conv(x).movedim(1, class_dim), conv=nn.Conv2d(2, classes, 1))
        return model, features(2, height, width)

    return zoo.make_case(builder, class_dim=class_dim)


@pytest.mark.parametrize(
    ("shape", "class_dim"),
    [((3, 2, 4), 1), ((3, 2, 4), -1), ((3, 2, 2), 1), ((2, 3, 2), 1), ((2, 2, 3), -1)],
)
def test_the_class_axis_follows_from_the_targets(shape, class_dim, structure):
    case = image_logits(*shape, class_dim)
    posterior = case.fit(structure=structure)
    zoo.assert_matches(posterior, case, structure)
    probs = posterior.predict(case.test_inputs, method="map").probs
    oracle.assert_exact(probs, case.test.outputs.softmax(class_dim))


@pytest.mark.parametrize("class_dim", [1, 2, -1])
def test_an_ambiguous_class_axis_needs_dim(class_dim, structure):
    case = image_logits(3, 3, 3, class_dim)
    with pytest.raises(sublace.SublaceError, match=r"\bdim\b"):
        case.fit(structure=structure)
    posterior = case.fit(likelihood=sublace.Categorical(dim=class_dim), structure=structure)
    zoo.assert_matches(posterior, case, structure)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64, torch.bool])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_one_logit_is_a_binary_classifier(likelihood, dtype, structure):
    case = zoo.make_case(lambda: (nn.Linear(4, 1), features(4)), "bernoulli")
    data = case.inputs, case.targets[:, 0].to(dtype)
    posterior = case.fit(data=data, likelihood=likelihood, structure=structure)
    assert isinstance(posterior.likelihood, sublace.Bernoulli)
    zoo.assert_matches(posterior, case, structure)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_one_hot_targets_are_labels(dtype, structure):
    case = zoo.build("classifier")
    data = zoo.batches(case.inputs, functional.one_hot(case.targets, 3).to(dtype), 4)
    posterior = case.fit(data=data, structure=structure)
    zoo.assert_matches(posterior, case, structure)
    oracle.assert_exact(posterior.log_evidence(), case.fit(structure=structure).log_evidence())


def test_any_label_can_be_the_ignored_one(structure):
    case = zoo.build("head_per_token")
    data = case.inputs, case.targets.masked_fill(case.targets < 0, 255)
    likelihood = sublace.Categorical(ignore_index=255)
    zoo.assert_matches(case.fit(data, likelihood, structure=structure), case, structure)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["classifier", "embedding", "transformer_with_padding"])
def test_it_works_where_gradients_are_off(name, context, structure, unchanged):
    case = zoo.build(name)
    with unchanged(case.model), context():
        # Under inference mode these copies are tensors that autograd refuses to save.
        data = oracle.map_tensors(torch.clone, case.inputs), case.targets.clone()
        posterior = case.fit(data=data, structure=structure)
        zoo.assert_matches(posterior, case, structure)
        variance = posterior.predict(oracle.map_tensors(torch.clone, case.test_inputs)).output_var
        assert not torch.is_grad_enabled()
    oracle.assert_exact(variance, oracle.output_variance(case.test, case.precision(structure)))
    zoo.assert_matches(posterior, case, structure)


@pytest.mark.parametrize("name", ["conv2d", "conv_grouped", "inplace_residual"])
def test_channels_last_does_not_reorder_the_weights(name, structure, unchanged):
    case = zoo.build(name)
    case.model.to(memory_format=torch.channels_last)
    data = case.inputs.contiguous(memory_format=torch.channels_last), case.targets
    indices = zoo.scattered(case.size)
    with unchanged(case.model):
        zoo.assert_matches(case.fit(data, structure=structure), case, structure)
        posterior = case.fit(data, structure=structure, subset=indices)
        zoo.assert_matches(posterior, case, structure, indices)


def test_sequences_may_differ_in_length_between_batches(structure):
    model = zoo.randomise(nn.Sequential(nn.Embedding(5, 2), nn.Tanh(), nn.Linear(2, 7)))
    data = [(tokens(5, length)[:3], tokens(7, length)[:3]) for length in (2, 5, 1, 3)]
    posterior = sublace.laplace(
        model, data, "categorical", structure=structure, prior_precision=1.0
    )
    ggn = sum(oracle.ggn(oracle.linearise(model, x), y, oracle.categorical()) for x, y in data)
    oracle.assert_exact(posterior.precision(), oracle.precision(ggn, 1.0, structure))


def test_predict_takes_arrays_loaders_and_single_examples():
    case = zoo.build("classifier")
    posterior, inputs = case.fit(), case.test_inputs
    expected = oracle.output_variance(case.test, case.precision())
    loader = DataLoader(TensorDataset(inputs, torch.zeros(len(inputs))), batch_size=3)
    for presented in (inputs.numpy(), loader, (inputs,), {"input": inputs}):
        oracle.assert_exact(posterior.predict(presented).output_var, expected)
    oracle.assert_exact(posterior.predict(inputs[:1]).output_var, expected[:1])


@pytest.mark.parametrize("hidden", [False, True])
def test_nearly_collinear_inputs_in_float32(hidden, structure):
    layers = [nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)] if hidden else [nn.Linear(4, 1)]
    model, noise = nn.Sequential(*layers), 1e-3
    inputs = torch.randn(300, 1) + 1e-4 * torch.randn(300, 4)
    targets = model(inputs).detach() + noise * torch.randn(300, 1)
    posterior = sublace.laplace(
        model,
        zoo.batches(inputs, targets, 64),
        sublace.Gaussian(noise=noise),
        structure=structure,
        prior_precision=1.0,
    )
    ggn = oracle.ggn(oracle.linearise(model, inputs), targets.double(), oracle.gaussian(noise))
    along_and_across = torch.cat([inputs[:10], torch.randn(10, 4)])
    expected = oracle.output_variance(
        oracle.linearise(model, along_and_across), oracle.precision(ggn, 1.0, structure)
    )
    variance = posterior.predict(along_and_across).output_var
    torch.testing.assert_close(variance.double(), expected, rtol=0.02, atol=0)
