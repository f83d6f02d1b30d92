"""Properties that hold for architectures composed at random."""

import oracle
import torch
import zoo
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from zoo import Net
from zoo.table import features, parameter, tokens

QUICK = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
WIDTH = 4


def linear():
    return nn.Linear(WIDTH, WIDTH)


def over_channels(layer):
    return Net(lambda m, x: m.layer(x.mT).mT, layer=layer)


def recurrent(layer):
    return Net(lambda m, x: m.layer(x.transpose(0, 1))[0].transpose(0, 1), layer=layer)


# Each block maps (example, position, WIDTH) to the same shape.
BLOCKS = {
    "linear": linear,
    "linear, in-place relu": lambda: nn.Sequential(linear(), nn.ReLU(inplace=True)),
    "dropout": nn.Dropout,
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "rms norm": lambda: nn.RMSNorm(WIDTH),
    "batch norm": lambda: over_channels(nn.BatchNorm1d(WIDTH)),
    "group norm": lambda: over_channels(nn.GroupNorm(1, WIDTH)),
    "convolution": lambda: over_channels(nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2)),
    "transposed": lambda: over_channels(nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1)),
    "gru": lambda: recurrent(nn.GRU(WIDTH, WIDTH // 2, bidirectional=True)),
    "attention": lambda: Net(
        lambda m, x: m.layer(x, x, x)[0], layer=nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    ),
    "matmul": lambda: Net(lambda m, x: x @ m.weight, weight=parameter(WIDTH, WIDTH)),
    "scale and shift": lambda: Net(
        lambda m, x: x * m.scale + m.shift, scale=parameter(WIDTH), shift=parameter(1, 1, WIDTH)
    ),
    "tied transpose": lambda: Net(
        lambda m, x: functional.linear(m.layer(x).tanh(), m.layer.weight.T), layer=linear()
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(linear()),
}

# Each way of using a block keeps that shape too.
USES = {
    "once": lambda m, x: m.block(x).tanh(),
    "residual": lambda m, x: x + m.block(x),
    "twice": lambda m, x: m.block(m.block(x).tanh()),
    "gated": lambda m, x: m.block(x) * m.block(x.flip(1)).sigmoid(),
    "batch reversed": lambda m, x: m.block(x.flip(0)).flip(0),
    "batch doubled": lambda m, x: m.block(torch.cat([x, x.cos()])).unflatten(0, (2, -1)).mean(0),
}


@st.composite
def sequence_cases(draw):
    steps = st.tuples(st.sampled_from(list(BLOCKS)), st.sampled_from(list(USES)), st.booleans())
    plan = draw(st.lists(steps, min_size=1, max_size=3))
    length, embedded = draw(st.integers(1, 4)), draw(st.booleans())
    likelihood = draw(st.sampled_from(["categorical", "gaussian", "bernoulli"]))

    def builder():
        layers = [nn.Embedding(5, WIDTH) if embedded else nn.Linear(2, WIDTH)]
        for block, use, trainable in plan:
            layers.append(Net(USES[use], block=BLOCKS[block]().requires_grad_(trainable)))
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(length * WIDTH, 2))
        return model, tokens(5, length) if embedded else features(length, 2)

    return zoo.make_case(builder, likelihood, seed=draw(st.integers(0, 999)))


@st.composite
def convolution_cases(draw):
    dimensions, transposed = draw(st.integers(1, 3)), draw(st.booleans())

    def per_axis(low, high):
        return draw(st.tuples(*dimensions * [st.integers(low, high)]))

    groups = draw(st.integers(1, 2))
    channels = groups * draw(st.integers(1, 2)), groups * draw(st.integers(1, 2))
    kernel, stride, dilation = (
        per_axis(1, 3 if dimensions < 3 else 2),
        per_axis(1, 3),
        per_axis(1, 2),
    )
    options = {"padding": per_axis(0, 1), "groups": groups, "bias": draw(st.booleans())}
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in stride)
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate"]))
    shape = per_axis(5, 6) if dimensions < 3 else per_axis(3, 4)
    kind = getattr(nn, f"Conv{'Transpose' if transposed else ''}{dimensions}d")

    def builder():
        layer = kind(*channels, kernel, stride, dilation=dilation, **options)
        inputs = features(channels[0], *shape)
        width = layer(inputs.float())[0].numel()
        readout = torch.randn(width, 2) / width**0.5
        model = Net(
            lambda m, x: m.layer(x).tanh().flatten(1) @ m.readout, layer=layer, readout=readout
        )
        return model, inputs

    return zoo.make_case(builder, "gaussian")


def check_exact(case, structure, seed, batch_size):
    indices = None if seed is None else zoo.scattered(case.size, seed)
    posterior = case.fit(
        data=zoo.batches(case.inputs, case.targets, batch_size),
        structure=structure,
        subset="all" if indices is None else indices,
    )
    zoo.assert_matches(posterior, case, structure, indices)


@QUICK
@given(case=sequence_cases(), seed=st.none() | st.integers(0, 99), batch_size=st.integers(1, 9))
def test_random_stacks_are_exact(structure, case, seed, batch_size):
    check_exact(case, structure, seed, batch_size)


@QUICK
@given(case=convolution_cases(), seed=st.none() | st.integers(0, 99), batch_size=st.integers(1, 9))
def test_random_convolutions_are_exact(structure, case, seed, batch_size):
    check_exact(case, structure, seed, batch_size)


@settings(QUICK, max_examples=6)
@given(case=sequence_cases(), seed=st.integers(0, 99))
def test_variance_grows_with_the_subset_up_to_that_of_all_weights(structure, case, seed):
    order = torch.randperm(case.size, generator=torch.Generator().manual_seed(seed))
    subsets = [order[:size] for size in (1, case.size // 4, case.size // 2)] + ["all"]
    posteriors = [case.fit(structure=structure, subset=subset) for subset in subsets]
    variances = torch.stack([p.predict(case.test_inputs).output_var for p in posteriors])
    assert (variances[0] >= 0).all()
    assert (variances.diff(dim=0) >= -1e-10).all()
    oracle.assert_exact(variances[-1], oracle.output_variance(case.test, case.precision(structure)))
