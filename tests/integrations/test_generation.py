"""The scores of generated text, against each text's own Jacobian in float64."""

import copy

import pytest
import torch
from torch.func import functional_call

import sublace
from sublace import SublaceError

transformers = pytest.importorskip("transformers")

from sublace.integrations.transformers import score_generation  # noqa: E402

PAD, END = 0, 1
IDS = {"pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2}
EXACT = 10_000
LENGTHS = [4, 2, 3]


def gpt2(vocabulary=7, **settings):
    sizes = {"n_positions": 16, "n_embd": 4, "n_inner": 6, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        vocab_size=vocabulary, initializer_range=0.5, **sizes, **IDS, **settings
    )
    return transformers.GPT2LMHeadModel(config).double().eval()


def bart():
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 1, "attention_heads": 1, "ffn_dim": 4}.items()
    }
    config = transformers.BartConfig(
        vocab_size=7, d_model=4, init_std=0.5, decoder_start_token_id=END, **sizes, **IDS
    )
    return transformers.BartForConditionalGeneration(config).double().eval()


def adapted(kind, **settings):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **settings)
    return peft.get_peft_model(gpt2(), config).double().eval()


def texts(count=12):
    ids = torch.randint(2, 7, (count, 5))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def conversation(model):
    """Padded prompts, the sequences in the form of `generate`, and each pair without padding."""
    own = [[3, 4, 5], [6], [2, 5]]
    answers = [[4, 6, 2, 3], [5, END], [3, 3, END]]
    encoded = model.config.is_encoder_decoder
    pads = [[PAD] * (3 - len(each)) for each in own]
    ids = torch.tensor([o + p if encoded else p + o for o, p in zip(own, pads, strict=True)])
    tokens = torch.tensor([each + [PAD] * (4 - len(each)) for each in answers])
    sequences = torch.cat([torch.full((3, 1), END) if encoded else ids, tokens], 1)
    prompts = {"input_ids": ids, "attention_mask": (ids != PAD).long()}
    return prompts, sequences, list(zip(own, answers, strict=True))


def logits_of(model, weights, prompt, answer):
    inputs = {"input_ids": torch.tensor([prompt + answer[:-1]])}
    if model.config.is_encoder_decoder:
        decoder = torch.tensor([[END, *answer[:-1]]])
        inputs = {"input_ids": torch.tensor([prompt]), "decoder_input_ids": decoder}
    return functional_call(model, weights, (), inputs).logits[0, -len(answer) :]


def brute_force(model, posterior, prompt, answer):
    """The covariance of the tokens' log-probabilities, their information, and their link's."""
    parameters = [model.get_parameter(name) for name in posterior.subset.names]
    logits = logits_of(model, {}, prompt, answer)

    def jacobian(values):
        rows = (torch.autograd.grad(v, parameters, retain_graph=True) for v in values.flatten())
        return torch.stack([torch.cat([g.flatten() for g in row]) for row in rows])

    covariance, log_probs = posterior.precision().inverse(), logits.log_softmax(-1)
    rows = jacobian(log_probs).view(*logits.shape, -1)
    own = rows[range(len(answer)), answer]
    information = (log_probs.exp() * (rows @ covariance * rows).sum(-1)).sum(-1) / 2
    centred = rows - rows.mean(1, keepdim=True)
    shared = (centred @ covariance * centred).sum(-1).mean(-1, keepdim=True)
    linked = (logits / (1 + torch.pi / 8 * shared).sqrt()).log_softmax(-1)
    return own @ covariance @ own.T, information.detach(), linked.detach()


LORA = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
HEAD = {"subset": "last_layer"}
CASES = {
    "causal": (gpt2, {"subset": ["*.c_attn.*", "*.ln_f.*"]}, EXACT),
    "tied head": (gpt2, HEAD | {"structure": "diag"}, EXACT),
    # Only the seven rows that the texts look up are drawn, and they have four columns.
    "tied Kronecker head": (lambda: gpt2(9), HEAD | {"structure": "kfac"}, 28),
    "untied head": (lambda: gpt2(tie_word_embeddings=False), HEAD | {"structure": "kfac"}, 1),
    "wide head": (lambda: gpt2(40, tie_word_embeddings=False), HEAD | {"structure": "diag"}, 1),
    "lora": (lambda: adapted("LoraConfig", **LORA), {"structure": "kfac"}, EXACT),
    "learnt prompt": (lambda: adapted("PromptTuningConfig", num_virtual_tokens=3), {}, EXACT),
    "encoder-decoder": (bart, {"subset": ["*.fc1.*", "*.v_proj.weight"]}, EXACT),
}


@pytest.mark.parametrize("case", CASES)
def test_padded_texts_that_end_early_match_the_brute_force_jacobian(case, unchanged):
    build, options, samples = CASES[case]
    model = build()
    posterior = sublace.laplace(model, texts(), "categorical", prior_precision=30.0, **options)
    prompts, sequences, pairs = conversation(model)
    with unchanged(model):
        scores = score_generation(posterior, prompts, sequences, samples=samples)
    assert scores.mask.sum(1).tolist() == LENGTHS
    for row, (prompt, answer) in enumerate(pairs):
        covariance, information, linked = brute_force(model, posterior, prompt, answer)
        entropy = -(linked.exp() * linked).sum(-1)
        expected = {
            "log_prob": linked[range(len(answer)), answer],
            "total": entropy,
            "epistemic": information.minimum(entropy),
            "log_prob_var": covariance.diagonal(),
        }
        for name, values in expected.items():
            padded = torch.nn.functional.pad(values, (0, 4 - len(answer)))
            torch.testing.assert_close(getattr(scores, name)[row], padded, rtol=1e-6, atol=1e-9)
            whole = covariance.sum() if name == "log_prob_var" else values.sum()
            torch.testing.assert_close(getattr(scores, f"answer_{name}")[row], whole)


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    model = gpt2()
    options = {"subset": ["*.h.0.*"], "structure": "kfac", "prior_precision": 30.0}
    posterior = sublace.laplace(model, texts(), "categorical", **options)
    return model, posterior, *conversation(model)[:2]


def test_draws_estimate_the_exact_scores_and_ignore_the_chunks(fitted):
    _, posterior, *text = fitted
    exact, drawn = (score_generation(posterior, *text, samples=n) for n in (EXACT, 128))
    assert not torch.equal(drawn.log_prob_var, exact.log_prob_var)
    for name in "log_prob_var", "epistemic":  # within four standard errors
        torch.testing.assert_close(getattr(drawn, name), getattr(exact, name), rtol=0.5, atol=0)
    torch.testing.assert_close(drawn.answer_log_prob_var, exact.answer_log_prob_var)
    whole, cut = (score_generation(posterior, *text, memory=size) for size in (None, 2000))
    torch.testing.assert_close(vars(whole), vars(cut))


@pytest.mark.parametrize("build", [gpt2, bart])
def test_it_scores_what_generate_chose(build):
    model = build()
    model.generation_config.forced_eos_token_id = None
    prompts = conversation(model)[0]
    options = {"do_sample": True, "num_return_sequences": 4, "max_new_tokens": 6}
    result = model.generate(**prompts, **options, return_dict_in_generate=True, output_logits=True)
    sure = sublace.laplace(model, texts(), "categorical", subset=["*.bias"], prior_precision=1e12)
    scores = score_generation(sure, prompts, result, samples=1)
    chosen = torch.stack(result.logits, 1).log_softmax(-1).gather(2, scores.tokens[..., None])
    # A random model also generates the padding token, which its cache reads as any other.
    assert not scores.mask.all()
    torch.testing.assert_close(scores.log_prob.float(), chosen[..., 0] * scores.mask)


def test_other_ways_to_end_and_prompts_without_a_mask(fitted):
    _, posterior, prompts, sequences = fitted
    plain = score_generation(posterior, prompts, sequences)
    bare = score_generation(posterior, prompts["input_ids"], sequences)
    torch.testing.assert_close(vars(bare), vars(plain))
    ended = score_generation(posterior, prompts, sequences, eos_token_id=[6, 5])
    assert ended.mask.sum(1).tolist() == [2, 1, 3]
    cut = score_generation(posterior, prompts, sequences, lengths=[2, 1, 3])
    torch.testing.assert_close(vars(cut), vars(ended))
    torch.testing.assert_close(cut.epistemic, plain.epistemic * cut.mask)


def test_a_saved_calibration_gives_the_probabilities_of_predict(tmp_path):
    model = gpt2()
    sublace.laplace(
        model, texts(24), "categorical", subset=["*.ln_f.*"], validation=texts(16)
    ).save(tmp_path / "file")
    posterior = sublace.load(tmp_path / "file", model)
    assert "uniform share" in posterior.summary()
    prompts, sequences, pairs = conversation(model)
    scores = score_generation(posterior, prompts, sequences)
    for row, (prompt, answer) in enumerate(pairs):
        ids = torch.tensor([prompt + answer[:-1]])
        prediction = posterior.predict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
        expected = prediction.probs[0, -len(answer) :][range(len(answer)), answer].log()
        torch.testing.assert_close(scores.log_prob[row, : len(answer)], expected)


@pytest.mark.parametrize("kind", ["prior", "ensemble"])
def test_sampled_networks_give_the_moments_of_their_draws(kind):
    model, likelihood = gpt2(), sublace.Categorical(dim=-1)
    posterior = sublace.prior(model, likelihood, subset=["*.ln_f.*"], prior_precision=1.0)
    draws = list(posterior.sample(3))
    if kind == "ensemble":
        members = [copy.deepcopy(model) for _ in draws]
        for member, draw in zip(members, draws, strict=True):
            member.load_state_dict(draw, strict=False)
        posterior = sublace.ensemble(members, likelihood)
    prompts, sequences, pairs = conversation(model)
    scores = score_generation(posterior, prompts, sequences, samples=3)
    for row, (prompt, answer) in enumerate(pairs):
        probs = torch.stack([logits_of(model, d, prompt, answer) for d in draws]).softmax(-1)
        own = probs[:, range(len(answer)), answer]
        information = (probs * (probs / probs.mean(0)).log()).sum(-1).mean(0)
        found = (t[row, : len(answer)] for t in (scores.log_prob, scores.epistemic))
        torch.testing.assert_close(list(found), [own.mean(0).log(), information])
        variances = scores.log_prob_var[row, : len(answer)], scores.answer_log_prob_var[row]
        expected = [each.var(0, correction=0) for each in (own.log(), own.log().sum(1))]
        torch.testing.assert_close(list(variances), expected)


def test_mistakes_are_refused(fitted):
    model, posterior, prompts, sequences = fitted
    table = sublace.prior(torch.nn.Linear(2, 3), "categorical", prior_precision=1.0)
    last = sublace.prior(
        model, "categorical", prior_precision=1.0, forward=lambda m, x: m(**x).logits[:, -1]
    )
    mistakes = [
        ("Pass a Posterior", (model, prompts, sequences), {}),
        ("generates text", (table, prompts, sequences), {}),
        ("position, vocabulary", (last, prompts, sequences), {}),
        ("do not continue", (posterior, prompts, sequences[:, 3:]), {}),
        ("do not match", (posterior, prompts, sequences[:2]), {}),
        ("without decoding", (posterior, prompts, ["some text"]), {}),
        ("cannot be extended", (posterior, prompts | {"types": sequences}, sequences), {}),
        ("vocabulary of", (posterior, prompts, sequences.where(sequences != END, 99)), {}),
        ("lengths must be", (posterior, prompts, sequences), {"lengths": [7, 5, 6]}),
        ("samples must be", (posterior, prompts, sequences), {"samples": 0}),
    ]
    for message, arguments, options in mistakes:
        with pytest.raises(SublaceError, match=message):
            score_generation(*arguments, **options)
