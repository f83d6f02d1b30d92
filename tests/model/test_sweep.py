"""A few types from the sweep work, and the sweep notices when one does not."""

import pytest
import torch

import sublace

pytest.importorskip("peft")
pytest.importorskip("transformers", minversion="5")

from sweep import models, page
from sweep.check import CRASHES, REFUSED, WORKS, WRONG, Result, check
from sweep.oracle import Oracle

TYPES = [
    "sequence:bert",
    "sequence:mixtral",
    "token:modernbert",
    "causal:gpt2",
    "causal:gemma3",
    "causal:bart",
    "causal:xlnet",
    "causal:git",
    "causal:rwkv",
    "seq2seq:m2m_100",
    "seq2seq:fsmt",
    "image:vit",
    "image:resnet",
    "adapter:lora+head",
    "adapter:prompt_tuning",
    "reloaded:lora",
    "reloaded:cartridge",
    "reloaded:shadow",
]


@pytest.mark.parametrize("name", TYPES)
def test_the_type_works(name):
    if name == "causal:git":  # In 5.12 its own loss matches no alignment of the labels.
        pytest.importorskip("transformers", minversion="5.27")
    result = check(*name.split(":"))
    assert result.outcome == WORKS, f"{result.reason}\n{result.details}"


def test_a_model_without_a_backward_pass_in_eval_mode_is_refused():
    result = check("sequence", "reformer")
    assert result.outcome == REFUSED and "eval mode" in result.reason


def test_a_language_model_whose_loss_adds_other_streams_is_refused():
    result = check("causal", "prophetnet")
    assert result.outcome == REFUSED and "not the cross-entropy of its logits" in result.reason


def test_the_three_ways_to_a_jacobian_agree():
    case = models.build("sequence", "gpt2")
    oracle = Oracle(case)
    logits = oracle._logits(case.inputs)
    rows = oracle._by_rows(logits)
    torch.testing.assert_close(oracle._by_columns(logits), rows)
    torch.testing.assert_close(oracle._by_differences(case.inputs), rows, rtol=1e-3, atol=1e-4)


def test_a_posterior_that_lacks_one_example_is_silently_wrong(monkeypatch):
    laplace = sublace.laplace

    def careless(model, batch, *arguments, **options):
        return laplace(model, {k: v[1:] for k, v in batch.items()}, *arguments, **options)

    monkeypatch.setattr(sublace, "laplace", careless)
    result = check("sequence", "gpt2")
    assert result.outcome == WRONG and "variance" in result.reason


def test_the_table_groups_types_whose_reasons_differ_only_in_shapes():
    results = {
        ("causal", "a"): Result(REFUSED, "No axis of (2, 3) fits. Name one."),
        ("causal", "b"): Result(REFUSED, "No axis of (4, 5) fits. Name one."),
        ("token", "c"): Result(CRASHES, "KeyError: 'x'"),
        ("token", "d"): Result(WORKS),
    }
    assert [row["Types"] for row in page.reasons(results)] == ["`causal`: a, b", "`token`: c"]
