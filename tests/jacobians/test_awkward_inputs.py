"""Inputs and batch sequences on which a shortcut in the engine would be silently wrong."""

import numpy as np
import oracle
import pytest
import torch
import zoo
from torch import nn
from zoo import Net

import sublace


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_ggn_is_exact(model, batches, **options):
    """Against Jacobians of each whole batch, so the oracle never has to cut an input."""
    model, parameters = model.double().eval(), list(model.parameters())
    outputs = [oracle.call(model, inputs) for inputs in batches]
    rows = [
        torch.cat([g.flatten() for g in torch.autograd.grad(entry, parameters, retain_graph=True)])
        for output in outputs
        for entry in output.flatten()
    ]
    jacobian = torch.stack(rows)
    data = [(inputs, output.detach()) for inputs, output in zip(batches, outputs, strict=True)]
    posterior = sublace.laplace(
        model, data, sublace.Gaussian(1.0), structure="full", prior_precision=1.0, **options
    )
    oracle.assert_exact(posterior.precision(), oracle.precision(jacobian.T @ jacobian, 1.0))


@pytest.mark.parametrize("length", [4, 15, 16])
def test_a_siamese_encoder_that_pools_its_first_token(length):
    def forward(m, first, second):
        return m.head(torch.mul(*m.encoder(torch.cat([first, second]))[:, 0].chunk(2)))

    encoder = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    model = Net(forward, encoder=encoder, head=nn.Linear(4, 1))
    assert_ggn_is_exact(model, [(normal(8, length, 4), normal(8, length, 4))])


def test_a_first_batch_of_sequences_of_length_one():
    def forward(m, first, second):
        return m.head(torch.mul(*m.encoder(torch.cat([first, second])).tanh().mean(1).chunk(2)))

    model = Net(forward, encoder=nn.Linear(4, 4), head=nn.Linear(4, 1))
    assert_ggn_is_exact(model, [(normal(8, t, 4), normal(8, t, 4)) for t in (1, 5, 3)])


def test_a_list_of_lengths_is_cut_with_its_examples():
    def forward(m, x, lengths):
        pooled = [m.layer(row[:length]).tanh().mean(0) for row, length in zip(x, lengths)]  # noqa: B905
        return torch.stack(pooled) * m.gain.exp()

    model = Net(forward, layer=nn.Linear(4, 1), gain=nn.Parameter(torch.ones(1)))
    assert_ggn_is_exact(model, [(normal(8, 6, 4), [1, 2, 3, 4, 5, 6, 2, 3])], memory=3000)


@pytest.mark.parametrize("nodes", [3, 5])
def test_a_shared_input_with_as_many_rows_as_there_are_examples(nodes):
    def forward(m, x, adjacency):
        return m.head((adjacency @ m.layer(x)).tanh().mean(1))

    model, adjacency = (
        Net(forward, layer=nn.Linear(4, 4), head=nn.Linear(4, 1)),
        normal(nodes, nodes),
    )
    assert_ggn_is_exact(model, [(normal(n, nodes, 4), adjacency) for n in (5, 7, 3, 2, 1)])


def test_a_model_that_differentiates_itself():
    def forward(m, x):
        return torch.func.vmap(torch.func.grad(lambda row: m.energy(row).sum()))(x)

    energy = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1, bias=False))
    assert_ggn_is_exact(Net(forward, energy=energy), [normal(6, 4)])


def test_a_loader_that_reuses_its_memory():
    case = zoo.build("classifier")

    class Reusing:
        def __iter__(self):
            inputs, targets = case.inputs[:1].clone(), case.targets[:1].clone()
            for row, label in zip(case.inputs, case.targets, strict=True):
                yield inputs.copy_(row), targets.copy_(label)

    zoo.assert_matches(case.fit(data=Reusing()), case)


def test_inputs_are_cast_only_when_the_model_needs_it():
    clock = Net(lambda m, time: m.layer((time - 1.7e9).float()), layer=nn.Linear(1, 1))
    times = 1.7e9 + normal(8, 1)
    posterior = sublace.laplace(clock, (times, normal(8, 1)), "gaussian")
    assert torch.equal(posterior.predict(times).output_mean, clock(times))

    plain, table = nn.Linear(3, 1), np.random.default_rng(0).normal(size=(8, 3))
    posterior = sublace.laplace(plain, (table, table[:, 0]), "gaussian")
    assert torch.equal(posterior.predict(table).output_mean, plain(torch.tensor(table).float()))


@pytest.mark.parametrize("offset", [0.0, 1e4])
def test_mixing_is_refused_behind_a_large_output(offset):
    def forward(m, x):
        return (m.layer(x - x.mean(0)) + offset).masked_fill(torch.arange(3) == 2, -1e9)

    with pytest.raises(sublace.SublaceError, match="mixes examples"):
        data = torch.randn(8, 4), torch.randint(2, (8,))
        sublace.laplace(Net(forward, layer=nn.Linear(4, 3)), data, "categorical")


def test_an_output_without_a_gradient_is_refused():
    with pytest.raises(sublace.SublaceError, match="no gradient"):
        zoo.build("classifier").fit(forward=lambda model, x: model(x).detach())


def test_the_last_layer_is_every_head_and_no_trailing_scale():
    def forward(m, x):
        hidden = m.body(x).tanh()
        return torch.cat([m.mean(hidden), m.spread(hidden)], -1) * m.scale

    layers = {"body": nn.Linear(4, 4), "mean": nn.Linear(4, 1), "spread": nn.Linear(4, 1)}
    model = Net(forward, scale=nn.Parameter(torch.ones(1, 2)), **layers)
    data = torch.randn(8, 4), torch.randn(8)
    posterior = sublace.laplace(model, data, "heteroscedastic", subset="last_layer")
    assert posterior.subset.names == ["mean.weight", "mean.bias", "spread.weight", "spread.bias"]


def test_a_compiled_model_takes_the_fast_path():
    case = zoo.build("classifier")
    compiled = torch.compile(case.model, backend="aot_eager")
    posterior = sublace.laplace(compiled, case.data, "categorical", subset="last_layer")
    assert posterior.subset.names == ["_orig_mod.2.weight", "_orig_mod.2.bias"]
    assert "generic" not in posterior.summary()


@pytest.mark.parametrize("masks", [True, False])
def test_padding_is_skipped_only_where_the_model_ignores_it(masks):
    widths = []

    def forward(m, input_ids, attention_mask):
        widths.append(input_ids.shape[1])
        weights = attention_mask[..., None] if masks else torch.ones_like(input_ids)[..., None]
        return m.head((m.embed(input_ids).tanh() * weights).sum(1))

    model = Net(forward, embed=nn.Embedding(5, 3), head=nn.Linear(3, 2))
    mask = (torch.arange(16) < torch.tensor([16, 3, 7, 2, 9, 4])[:, None]).long()
    assert_ggn_is_exact(model, [{"input_ids": torch.randint(5, (6, 16)), "attention_mask": mask}])
    assert (12 in widths) == masks


def test_a_causal_language_model_is_scored_as_it_scores_itself():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=11, n_positions=8, n_embd=4, n_layer=1, n_head=1)
    model, tokens = zoo.randomise(GPT2LMHeadModel(config)).eval(), torch.randint(11, (5, 6))
    batch = {"input_ids": tokens, "labels": tokens}
    posterior = sublace.laplace(model, batch, "categorical", subset=["*ln_f*"])
    score = sublace.evaluate(posterior, batch, method="map")["log_likelihood"]
    assert score == pytest.approx(-model(**batch).loss.item(), rel=1e-5)


def test_a_convolution_has_one_noise_level_a_channel():
    model, inputs = nn.Conv1d(1, 2, 1), torch.randn(40, 1, 50)
    targets = model(inputs).detach() + torch.randn(40, 2, 50) * torch.tensor([[0.1], [1.0]])
    posterior = sublace.laplace(model, (inputs, targets), "gaussian")
    assert posterior.likelihood.noise.tolist() == pytest.approx([0.1, 1.0], rel=0.1)
    assert posterior.predict(torch.randn(2, 1, 7)).total.shape == (2, 2, 7)


def test_float16_with_a_noise_whose_inverse_overflows_it():
    model, inputs = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)).half(), torch.randn(9, 3).half()
    data = inputs, torch.zeros(9, 1)
    posterior = sublace.laplace(model, data, sublace.Gaussian(1e-5), prior_precision=1.0)
    expected = oracle.ggn(oracle.linearise(model, inputs), data[1].double(), oracle.gaussian(1e-5))
    oracle.assert_exact(posterior.precision(), expected, 1e-2)
