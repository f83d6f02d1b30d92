"""Builds a tiny model of any type that transformers registers, and batches for it."""

import inspect

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto as auto

from sweep.case import Case, randomise, trainable
from sweep.configs import END, IMAGE, PAD, WORDS, shrink
from sweep.overrides import INPUTS

CLASS_NAMES = {
    "sequence": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "token": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "causal": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
}
EXAMPLES, LENGTH, CLASSES, IGNORED = 4, 6, 3, -100
MOST_WEIGHTS = 2_500_000


def build(kind: str, name: str) -> Case:
    """Try two layers, and then more, since some types need a whole period of their pattern."""
    errors = []
    for depth in 2, 4, None:
        try:
            model = tiny(kind, name, depth)
            return Case(model, *batches(kind, model), trainable(model))
        except Exception as error:
            errors.append(error)
    raise errors[0]


def tiny(kind: str, name: str, depth: int | None = 2) -> transformers.PreTrainedModel:
    """Return a model with random weights, unless it would be large."""
    classes = CLASS_NAMES[kind][name]
    model_class = getattr(transformers, classes if isinstance(classes, str) else classes[0])
    default = transformers.AutoConfig.for_model(name)
    if type(getattr(default, "text_config", None)) is model_class.config_class:
        default = default.text_config
    given = {} if kind in ("causal", "seq2seq") else {"num_labels": CLASSES}
    if kind == "causal" and hasattr(default, "is_decoder"):
        given["is_decoder"] = True
    with torch.device("meta"):
        outline = model_class(shrink(default, depth, **given))
    if (size := sum(each.numel() for each in outline.state_dict().values())) > MOST_WEIGHTS:
        raise ValueError(f"It still has {size:,} weights.")
    torch.manual_seed(0)
    model = model_class(shrink(default, depth, **given))
    randomise(model)
    if kind == "image":  # Without its batch statistics, a deep network's signal dies out.
        _measure_statistics(model)
    return model.eval()


def batches(kind: str, model: transformers.PreTrainedModel) -> tuple[dict, dict]:
    """Return a labelled batch as a `Trainer` would pass it, and two more examples to predict."""
    torch.manual_seed(1)
    batch, inputs = _inputs(model, EXAMPLES), _inputs(model, 2)
    if kind in ("sequence", "image"):
        labels = torch.arange(EXAMPLES) % CLASSES
    elif kind == "seq2seq" and model.config.is_encoder_decoder:
        labels = _tokens(EXAMPLES, LENGTH).flip(0)
        labels[labels == PAD] = IGNORED
        inputs["decoder_input_ids"] = _tokens(2, LENGTH)[:, :-2]
    else:
        tokens = batch["input_ids"]
        labels = torch.randint_like(tokens, CLASSES) if kind == "token" else tokens
        labels = labels.masked_fill(tokens == PAD, IGNORED)
    return batch | {"labels": labels}, inputs


@torch.no_grad()
def _measure_statistics(model: transformers.PreTrainedModel) -> None:
    norms = [each for each in model.eval().modules() if hasattr(each, "running_mean")]
    for norm in norms:
        norm.train().momentum = 1.0
    if norms:
        model(**_inputs(model, 32))


def _inputs(model: transformers.PreTrainedModel, examples: int) -> dict[str, Tensor]:
    taken = inspect.signature(model.forward).parameters
    more = INPUTS.get(model.config.model_type, lambda *_: {})(examples, LENGTH)
    if "ImageClassification" in type(model).__name__ and "input_ids" not in taken:
        return {"pixel_values": torch.randn(examples, 3, IMAGE, IMAGE)} | more
    tokens = _tokens(examples, LENGTH)
    mask = {"attention_mask": (tokens != PAD).long()} if "attention_mask" in taken else {}
    return {"input_ids": tokens} | mask | more


def _tokens(examples: int, length: int) -> Tensor:
    """Return (example, position) tokens that finish with `END`. The last example is padded."""
    tokens = torch.randint(WORDS.start, WORDS.stop, (examples, length))
    tokens[:, -1] = END
    tokens[-1, -2:] = torch.tensor([END, PAD])
    return tokens
