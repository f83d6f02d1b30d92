"""Nothing is shared with the user: not the global generator, and not their model's state."""

import threading

import pytest
import torch
from calibration.problems import blobs, classifier
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import sublace

DATA, INPUTS = blobs(60, 0), blobs(5, 1)[0]
PROBLEM = {"data": DATA, "likelihood": "categorical"}
FEW = {"subset": ["5.bias"], **PROBLEM}

FITS = {
    "laplace": lambda m: sublace.laplace(m, **PROBLEM, structure="kfac", validation=blobs(40, 2)),
    "subnetwork": lambda m: sublace.subnetwork(m, **PROBLEM, size=10),
    "swag": lambda m: sublace.swag(m, **PROBLEM, epochs=3),
    "snapshots": lambda m: sublace.snapshots(m, **PROBLEM, cycles=2, epochs=1),
    "variational": lambda m: sublace.variational(m, **FEW, steps=10),
    "nuts": lambda m: sublace.mcmc(m, **FEW, draws=8, warmup=4, chains=2),
    "sgld": lambda m: sublace.mcmc(m, **FEW, sampler="sgld", draws=8, warmup=4, thinning=1),
    "smc": lambda m: sublace.smc(m, **FEW, particles=16),
    "dropout": lambda m: sublace.dropout(m, "categorical"),
    "ensemble": lambda m: sublace.ensemble([m, classifier()], "categorical"),
    "prior": lambda m: sublace.prior(m, "categorical"),
    "process": lambda m: sublace.gaussian_process(**PROBLEM, features=m, inducing=5, steps=3),
}
pytestmark = pytest.mark.filterwarnings("ignore:The chains have not mixed")


def network():
    """In train mode, with dropout."""
    copy = sublace.train(classifier(), DATA, "categorical", epochs=1, learning_rate=1e-9)
    return nn.Sequential(*copy[:4], nn.Dropout(0.1), copy[4]).train()


def answer(posterior, seed=0):
    prediction = posterior.predict(INPUTS, samples=12, seed=seed)
    return torch.cat([prediction.probs, prediction.novelty[:, None], prediction.sample(3).T], 1)


@pytest.mark.parametrize("kind", FITS)
def test_no_method_touches_the_global_generator_or_the_model(kind):
    model, seen = network(), set()

    def describe():
        tensors = ((p.data_ptr(), p.requires_grad) for p in model.parameters())
        return *tensors, model[4].training, hash(torch.get_rng_state().numpy().tobytes())

    # The hook runs in the middle of each pass, where another thread might look.
    model[2].register_forward_hook(lambda *_: seen.add(describe()))
    before = describe()
    first = answer(FITS[kind](model))
    assert seen | {describe()} == {before}
    torch.manual_seed(1)
    assert torch.equal(answer(FITS[kind](model)), first)


@pytest.mark.parametrize("kind", FITS)
def test_threads_give_the_result_of_one(kind, pool):
    model = network().eval()
    posterior, bare = FITS[kind](model), model(INPUTS)
    expected, stop, drawn = [answer(posterior, seed) for seed in range(8)], threading.Event(), []

    def use_the_model():
        while not stop.is_set():
            drawn.append(float(torch.rand((), dtype=torch.float64)))
            assert torch.equal(model(INPUTS), bare) and model(INPUTS).requires_grad
            stop.wait(0.001)

    other = pool.submit(use_the_model)
    try:
        found = list(pool.map(lambda seed: answer(posterior, seed), range(8)))
    finally:
        stop.set()
    other.result()
    assert all(map(torch.equal, found, expected)) and len(set(drawn)) == len(drawn)


def test_sampled_networks_do_not_disturb_another_threads_jacobians(pool):
    model = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 3))
    posterior = sublace.laplace(model, **PROBLEM, prior_precision=1.0)

    def variance(number):
        return posterior.predict(INPUTS, method=("glm", "mc")[number % 2], samples=8).output_var

    assert all(map(torch.equal, pool.map(variance, range(60)), 30 * [variance(0), variance(1)]))


def test_an_interrupt_leaves_the_model_and_the_posterior_whole(unchanged):
    model, armed = network().eval(), []
    posterior = FITS["swag"](model)
    expected = answer(posterior)

    def interrupt(*_):
        if armed and not armed.pop():
            raise KeyboardInterrupt

    model[2].register_forward_hook(interrupt)
    armed += [False, True]  # in the pass that runs the draws side by side
    with unchanged(model), pytest.raises(KeyboardInterrupt):
        answer(posterior)
    assert torch.equal(answer(posterior), expected)


def test_a_loader_shuffles_and_augments_from_our_own_generator():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            inputs, label = super().__getitem__(row)
            return inputs + torch.randn_like(inputs), label

    def precision(seed):
        loader = DataLoader(Noisy(*DATA), 8, shuffle=True)
        options = {"subset": "last_layer", "prior_precision": 1.0, "seed": seed}
        return sublace.laplace(classifier(), loader, "categorical", **options).precision()

    classifier()
    state = torch.get_rng_state()
    assert torch.equal(precision(0), precision(0)) and not torch.equal(precision(0), precision(1))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_that_is_reached_through_a_closure_is_still_exact(unchanged):
    model, options = network(), {"structure": "diag", "prior_precision": 1.0, **PROBLEM}
    with unchanged(model):
        closed = sublace.laplace(model, forward=lambda _, inputs: model(inputs), **options)
        found = closed.predict(INPUTS).output_var
    assert torch.equal(found, sublace.laplace(model, **options).predict(INPUTS).output_var)


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))
        self.skipped = {self.layers[1]}

    def forward(self, inputs):
        for layer in self.layers:
            inputs = layer(inputs) + (inputs if layer in self.skipped else 0)
        return inputs


class Clamping(Skipping):
    def __init__(self):
        super().__init__()
        self.clamp = lambda outputs: outputs if self.training else outputs.clamp(-9, 9)

    def forward(self, inputs):
        return self.clamp(super().forward(inputs))


class Tapping(Skipping):
    def __init__(self):
        super().__init__()
        self.taps = []
        self.layers[1].register_forward_hook(lambda _, __, output: self.taps.append(output))

    def forward(self, inputs):
        self.taps = []
        return super().forward(inputs) + sum(tap[:, :3] for tap in self.taps)


class Tidying(Skipping):
    def __init__(self):
        super().__init__()
        self.handle = self.layers.register_forward_hook(lambda _, __, output: 2 * output)

    def forward(self, inputs):
        return self.layers(inputs)

    def __del__(self):
        self.handle.remove()


def masked():
    model = Skipping()
    masks = {model.layers[1]: torch.arange(6.0)}
    for layer in model.layers:
        layer.register_forward_hook(lambda layer, _, output: output * masks.get(layer, 1))
    return model


def scripted():
    return torch.jit.script(Skipping().layers)


def traced():
    return torch.jit.trace(Skipping(), INPUTS)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("build", [Skipping, Clamping, Tapping, Tidying, masked, scripted, traced])
def test_a_model_that_refers_to_itself_computes_what_it_would(build):
    model, far = build(), 100 * INPUTS
    expected = model.eval()(far)
    posterior = sublace.laplace(model.train(), **PROBLEM, prior_precision=1.0)
    assert torch.allclose(posterior.predict(far).output_mean, expected)
    assert torch.equal(model.eval()(far), expected)


@pytest.mark.parametrize("seeds", [range(5), [7] * 5])
def test_a_dataset_that_seeds_itself_keeps_its_draws(seeds):
    class Seeded(TensorDataset):
        def __getitem__(self, row):
            torch.manual_seed(seeds[row])
            return INPUTS[row] + torch.randn(6)

    loader, posterior = DataLoader(Seeded(INPUTS), 2), FITS["prior"](classifier())
    expected = classifier()(torch.cat(list(loader)))
    assert torch.allclose(posterior.predict(loader, method="map").output_mean, expected)


def test_a_stream_shuffles_each_shard_from_our_own_generator():
    class Shards(IterableDataset):
        def __iter__(self):
            for shard in DATA[0].chunk(2):
                yield from shard[torch.randperm(30)]

    posterior, state = FITS["prior"](classifier()), torch.get_rng_state()
    first, second = (posterior.predict(DataLoader(Shards(), 5), method="map") for _ in range(2))
    assert torch.equal(first.probs, second.probs) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("kind", ["laplace", "subnetwork", "swag", "variational", "dropout"])
def test_the_default_device_does_not_matter(kind, tmp_path):
    model = network().eval()
    expected = answer(FITS[kind](model))
    validation = blobs(40, 2)
    fits = FITS | {
        "laplace": lambda m: sublace.laplace(m, **PROBLEM, structure="kfac", validation=validation)
    }
    with torch.device("meta"):
        fits[kind](model).save(tmp_path / "file")
        posterior = sublace.load(tmp_path / "file", model)
        found, scores = answer(posterior), sublace.evaluate(posterior, DATA)
        assert posterior.summary() and posterior.predict(DATA[0]).log_prob(DATA[1]).is_cpu
        assert kind == "dropout" or len(list(posterior.sample(2))) == 2
    assert torch.equal(found, expected) and scores["accuracy"] > 0.8
