"""Hugging Face's `Trainer`, and the uncertainty of generated text.

It needs the `transformers` extra.
"""

from collections.abc import Mapping, Sequence, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from sublace.base.errors import (
    SublaceError,
    import_extra,
    non_negative_integer,
    positive_integer,
)
from sublace.integrations.answers import Answers
from sublace.integrations.tokens import GenerationScores, score_answers
from sublace.integrations.training import Chained, Method, Recipe, read_once
from sublace.likelihoods import LikelihoodLike
from sublace.methods.laplace import laplace
from sublace.posteriors.posterior import Posterior
from sublace.prediction.options import Options

_TRANSFORMERS = import_extra("transformers", "transformers")

__all__ = ["GenerationScores", "from_trainer", "score_generation"]


def from_trainer(
    trainer: Any, likelihood: LikelihoodLike, *, method: Method = laplace, **options: Any
) -> Posterior:
    """Fit a posterior to a `Trainer`'s model and training data, calibrated on its evaluation data.

    The batches come from the trainer's collator, without the columns that it would drop. Each
    example counts once, whatever its sampler does. On several processes, call it on all of them.

    Args:
        trainer: A `transformers.Trainer` or a subclass, whose batches hold `"labels"`.
        likelihood: As for `laplace`.
        method: The function that fits it, such as `laplace`, `subnetwork` or `swag`.
        **options: The method's other keywords. `validation` takes the place of the trainer's
            evaluation data, and may be None.

    Returns:
        The posterior, which refers to `trainer.model`.

    Raises:
        SublaceError: If the trainer has no training data, or the method does not take the options.

    Examples:
        >>> import torch
        >>> from transformers import BertConfig, BertForSequenceClassification
        >>> from transformers import Trainer, TrainingArguments
        >>> from sublace.integrations.transformers import from_trainer
        >>> config = BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1)
        >>> rows = [{"input_ids": [1, n], "label": n % 2, "source": "web"} for n in range(9)]
        >>> model, arguments = BertForSequenceClassification(config), TrainingArguments("out")
        >>> trainer = Trainer(model, arguments, train_dataset=rows)
        >>> len(from_trainer(trainer, "categorical", subset="last_layer").subset)
        26
    """
    recipe = Recipe(method, likelihood, options)
    if not isinstance(trainer, _TRANSFORMERS.Trainer):
        raise SublaceError(
            f"from_trainer was given a {type(trainer).__name__}. Pass a transformers.Trainer, or "
            "give a model and its data to sublace.laplace."
        )
    if trainer.train_dataset is None:
        raise SublaceError("The trainer has no train_dataset. Give it the model's training data.")
    data = _own_share(trainer, trainer.get_train_dataloader(), trainer.args.train_batch_size)
    held_out, validation = trainer.eval_dataset, None
    if held_out is not None and "validation" not in options:
        names = held_out if isinstance(held_out, dict) else [None]
        loaders = map(trainer.get_eval_dataloader, names)
        validation = Chained(
            [_own_share(trainer, e, trainer.args.eval_batch_size) for e in loaders]
        )
    return recipe.fit(trainer.model, data, validation, trainer.args.world_size)


def score_generation(
    posterior: Posterior,
    prompts: Mapping[str, Any] | Tensor,
    generated: Any,
    *,
    eos_token_id: int | Sequence[int] | None = None,
    lengths: Sequence[int] | Tensor | None = None,
    samples: int = 8,
    seed: int = 0,
    memory: float | None = None,
    progress: bool | None = None,
) -> GenerationScores:
    """Return the uncertainty of each token that a language model generated, and of each answer.

    The model reads each finished text once, as in training, for each draw of the weights. For a
    Laplace posterior that is the linearised network (Yang et al. 2024). An answer's uncertainty
    follows from its tokens' by the chain rule (Malinin and Gales 2021).

    Args:
        posterior: A posterior of a causal or an encoder-decoder model, with the categorical
            likelihood over its vocabulary at each position.
        prompts: What `generate` was given: token ids, or a mapping with any `attention_mask`. They
            may be padded on either side.
        generated: What `generate` returned, with one sequence or more for each prompt.
        eos_token_id: The tokens that end an answer, if not those of the model's
            `generation_config`. The first one belongs to the answer.
        lengths: How many tokens each answer has, where some other rule stopped it.
        samples: The number of draws. A variance has a relative error of about `sqrt(2 / samples)`.
            A Laplace posterior's results are exact if it has no more coordinates than this, or is
            diagonal or Kronecker over an untied output layer. Its `answer_log_prob_var` always is.
        seed: Seeds the draws. The global random state is left alone.
        memory: A budget in bytes for working memory.
        progress: Whether to show a progress bar. By default, in a terminal or notebook.

    Returns:
        The scores, with a row for each generated sequence.

    Raises:
        SublaceError: If the posterior is not a language model's, the model has changed since the
            fit, or the sequences do not start as `generate` would start them.

    Examples:
        >>> import torch, sublace
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from sublace.integrations.transformers import score_generation
        >>> config = GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, eos_token_id=None)
        >>> model, text = GPT2LMHeadModel(config).eval(), torch.randint(9, (20, 6))
        >>> data = {"input_ids": text, "labels": text}
        >>> posterior = sublace.laplace(model, data, "categorical", subset=["*.ln_f.*"])
        >>> generated = model.generate(text[:2], max_new_tokens=3)
        >>> scores = score_generation(posterior, text[:2], generated)
        >>> scores.epistemic.shape, scores.answer_log_prob_var.shape
        (torch.Size([2, 3]), torch.Size([2]))
    """
    if not isinstance(posterior, Posterior):
        raise SublaceError(
            f"score_generation was given a {type(posterior).__name__}. Pass a Posterior, such as "
            "the result of sublace.laplace."
        )
    options = Options(
        samples=positive_integer("samples", samples),
        seed=non_negative_integer("seed", seed),
        memory=memory,
        progress=progress,
    )
    network = posterior._backend.fitted.network
    answers = Answers.read(network, prompts, generated, eos_token_id, lengths)
    return score_answers(posterior._backend, answers, options)


def _own_share(trainer: Any, loader: Any, batch_size: int) -> Any:
    """Return a plain loader of this process's share of what one of the trainer's loaders holds."""
    processes, rank = trainer.args.world_size, trainer.args.process_index
    if isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, IterableDataset):
        return read_once(loader, batch_size, range(rank, len(loader.dataset), processes))
    if processes > 1:
        raise SublaceError(
            "The trainer's data are a stream, which Accelerate pads with repeated examples to "
            "share it out. Give each process's shard to sublace.laplace, with process_group=."
        )
    return read_once(loader, batch_size, None)
