"""Our loss is a Hugging Face model's own, whatever the model does with its labels."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from torch import nn

import sublace

SEQ2SEQ = {
    f"{side}_{size}": value
    for side in ("encoder", "decoder")
    for size, value in {"layers": 1, "attention_heads": 1, "ffn_dim": 8}.items()
} | {"vocab_size": 11, "d_model": 8, "init_std": 1.0}
TOKENS = torch.randint(3, 11, (3, 5), generator=torch.Generator().manual_seed(0))
TEXT = {"input_ids": TOKENS, "labels": TOKENS}


def gpt2():
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=11, initializer_range=1.0, **sizes))


def m2m100():
    return hf.M2M100ForConditionalGeneration(hf.M2M100Config(**SEQ2SEQ))


def whisper():
    ids = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1
    )
    config = hf.WhisperConfig(num_mel_bins=4, max_source_positions=3, **ids, **SEQ2SEQ)
    return hf.WhisperForConditionalGeneration(config)


def prompted():
    import peft

    return peft.get_peft_model(
        gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )


CASES = {
    "embeddings": (gpt2, {"inputs_embeds": torch.eye(11, 8)[TOKENS], "labels": TOKENS}),
    "one other label": (gpt2, TEXT | {"labels": TOKENS.index_fill(1, torch.tensor(2), 1)}),
    "bart": (lambda: hf.BartForCausalLM(hf.BartConfig(**SEQ2SEQ)), TEXT),
    "xlnet": (
        lambda: hf.XLNetLMHeadModel(
            hf.XLNetConfig(
                vocab_size=11, d_model=8, n_layer=1, n_head=1, d_inner=8, initializer_range=1.0
            )
        ),
        TEXT,
    ),
    "xlm": (
        lambda: hf.XLMWithLMHeadModel(
            hf.XLMConfig(vocab_size=11, emb_dim=8, n_layers=1, n_heads=1)
        ),
        TEXT,
    ),
    "m2m100": (m2m100, TEXT | {"labels": TOKENS.flip(1)[:, :4].contiguous()}),
    "parallel": (
        lambda: nn.DataParallel(hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ))),
        TEXT | {"labels": TOKENS.flip(1)},
    ),
    "blenderbot": (
        lambda: hf.BlenderbotForConditionalGeneration(hf.BlenderbotConfig(**SEQ2SEQ)),
        TEXT,
    ),
    "whisper": (
        whisper,
        {"input_features": torch.linspace(-2, 2, 72).view(3, 4, 6), "labels": TOKENS},
    ),
    "prompt": (prompted, TEXT | {"attention_mask": torch.ones_like(TOKENS)}),
}


def fit(model, batch):
    return sublace.laplace(model, batch, "categorical", structure="diag", prior_precision=1.0)


def nll(model, batch):
    return -sublace.evaluate(fit(model, batch), batch, method="map")["log_likelihood"]


@pytest.mark.parametrize("name", CASES)
def test_our_loss_is_the_models_own(name):
    build, batch = CASES[name]
    model = build().eval()
    assert nll(model, batch) == pytest.approx(model(**batch).loss.item(), rel=1e-4)


def test_labels_that_the_user_has_shifted_are_not_shifted_again():
    model, shifted = gpt2().eval(), nn.functional.pad(TOKENS[:, 1:], (0, 1), value=-100)
    assert nll(model, TEXT | {"labels": shifted}) == pytest.approx(
        model(**TEXT).loss.item(), rel=1e-4
    )


def test_a_module_around_a_language_model_predicts_the_next_token():
    class Around(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = gpt2()

        def forward(self, input_ids):
            return self.inner(input_ids).logits

    model = Around().eval()
    assert nll(model, TEXT) == pytest.approx(model.inner(**TEXT).loss.item(), rel=1e-4)


def test_a_prediction_feeds_the_decoder_as_the_model_would():
    model, batch = m2m100().eval(), CASES["m2m100"][1]
    assert torch.allclose(
        fit(model, batch).predict(batch).output_mean, model(**batch).logits, atol=1e-4
    )


def test_a_loss_that_pairs_outputs_with_other_labels_is_refused():
    model = gpt2().eval()
    model.loss_function = lambda logits, labels, **_: nn.functional.cross_entropy(
        logits[:, :-2].mT, labels[:, 2:]
    )
    with pytest.raises(sublace.SublaceError, match="not the cross-entropy"):
        fit(model, TEXT)


def test_a_tagger_with_a_loss_of_its_own_is_scored_at_its_positions():
    class Tagger(nn.Embedding):
        def forward(self, input_ids, labels=None):
            logits = super().forward(input_ids)
            loss = None if labels is None else (logits - labels[..., None]).square().mean()
            return SimpleNamespace(logits=logits, loss=loss)

    model, tokens = Tagger(9, 3), torch.randint(9, (4, 5))
    batch = {"input_ids": tokens, "labels": model(tokens).logits.argmax(2)}
    assert sublace.evaluate(fit(model, batch), batch, method="map")["accuracy"] == 1
