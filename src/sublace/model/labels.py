"""Asks a Hugging Face model what it does with `labels`, and then does the same without it.

Such a model may shift its labels, make its decoder's inputs from them, or put a prompt before them.
One trial run shows which: the gradient of its own loss is negative only at the labels it scores.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from sublace.base.errors import SublaceError
from sublace.data.batch import Batch, clone_leaves
from sublace.model.network import Network
from sublace.model.probing import nearly_equal

_IGNORED = -100
# The trial's labels run through this many classes, so that no shift maps them to themselves.
_PERIOD = 3
# Of two alignments that are this close, the one that scores fewer labels is the model's.
_TIE = 1e-5

MakeDecoderInputs = Callable[[Any, Tensor], dict[str, Tensor]]
"""A function from a model and its labels to the inputs that its decoder needs."""


@dataclass(frozen=True)
class Alignment:
    """How a model pairs its outputs with a sequence of labels."""

    shift: int = 0
    """One if output t predicts label t + 1."""
    prompt: int = 0
    """How many outputs come before those of the labelled positions."""
    decoder: MakeDecoderInputs | None = None
    first: bool = False
    """Whether the prompt's last output predicts the first of the shifted labels."""

    @classmethod
    def ask(cls, network: Network, batch: Batch) -> Self:
        """Run the model on one example of a batch, or else on all, and read off its alignment."""
        for few in batch[:1], batch:
            with suppress(_UnansweredError):
                return cls._ask(network, few)
        return cls._guess(network, batch)

    def add_decoder_inputs(self, network: Network, inputs: Any, labels: Tensor) -> Any:
        """Return the inputs with those of the decoder, if the model makes them from the labels."""
        return inputs if self.decoder is None else inputs | self.decoder(network.running, labels)

    def align(self, inputs: dict[str, Any], labels: Tensor) -> Tensor:
        """Return the labels moved so that output t is scored against target t."""
        shift = 0 if _are_next_tokens(labels, inputs.get("input_ids")) else self.shift
        if not (shift or self.prompt):
            return labels
        dropped = 0 if self.first else shift
        labels = pad(labels[:, dropped:], (self.prompt - shift + dropped, shift), value=_IGNORED)
        mask = inputs.get("attention_mask")
        if shift and isinstance(mask, Tensor) and mask.dim() == 2:  # padding predicts nothing
            real = pad(mask != 0, (labels.shape[1] - mask.shape[1], 0), value=True)
            labels = labels.masked_fill(~real, _IGNORED)
        return labels

    @classmethod
    def _ask(cls, network: Network, batch: Batch) -> Self:
        """Read the alignment off the model's loss for labels of our own."""
        assert batch.targets is not None
        inputs = batch.inputs_for(network.device, network.input_dtype)
        given = batch.targets.to(network.device).long()
        decoder = _find_decoder(network, inputs, given)
        found = cls(decoder=decoder)
        inputs = found.add_decoder_inputs(network, inputs, given)
        logits = _run(network, inputs).logits
        if logits.dim() != 3 or logits.shape[2] < 2 or logits.shape[1] < given.shape[1]:
            return found
        places = torch.arange(given.shape[1], device=given.device)
        labels = (places % min(_PERIOD, logits.shape[2])).repeat(len(given), 1)
        result = _run(network, inputs | {"labels": labels})
        if not isinstance(getattr(result, "loss", None), Tensor):
            raise _UnansweredError
        prompt = logits.shape[1] - given.shape[1]
        options = [cls(0, prompt, decoder), cls(1, prompt, decoder)]
        options += [cls(1, prompt, decoder, first=True)] if prompt else []
        misses = [_measure_miss(network, result, each.align({}, labels)) for each in options]
        if min(misses) > 0.05 and all(miss < float("inf") for miss in misses):
            if _generates(network) and decoder is None:
                raise SublaceError(
                    "The model's loss is not the cross-entropy of its logits, either at the "
                    "labels' positions or at the next ones. Pass (inputs, targets) with a target "
                    "for each output."
                )
            return options[0]  # a loss of its own, in a tagger or after a decoder's shift
        return next(
            o for o, miss in zip(options, misses, strict=True) if miss <= min(misses) + _TIE
        )

    @classmethod
    def _guess(cls, network: Network, batch: Batch) -> Self:
        """Align a model that gives no loss: one around a language model predicts the next token.

        The guess stands only if most labels repeat the tokens, and no output sees a later token.
        """
        labels, tokens = batch.targets, batch.inputs.get("input_ids")
        if hasattr(network.running, "prepare_decoder_input_ids_from_labels"):
            return cls(decoder=None if _has_decoder_inputs(batch.inputs) else _prepare_by_model)
        if labels is None or not (_generates(network) and _share_repeated(labels, tokens) > 0.5):
            return cls()
        inputs = batch.inputs_for(network.device, network.input_dtype)
        changed = inputs["input_ids"].clone()
        changed[:, -1] = (changed[:, -1] == 0).long()
        first, second = (
            network(each)[:, :-1] for each in (inputs, inputs | {"input_ids": changed})
        )
        return cls(shift=int(nearly_equal(first, second, torch.finfo(first.dtype).eps)))


def has_sequence_labels(labels: Tensor) -> bool:
    """Say whether labels are (example, position) integers, which a model might move."""
    return labels.dim() == 2 and not labels.is_floating_point() and labels.numel() > 0


class _UnansweredError(Exception):
    """The model does not take labels, or gives no loss for them."""


def _run(network: Network, inputs: dict[str, Any]) -> Any:
    """Return the model's whole result with its graph, or raise `_UnansweredError`."""
    try:
        network.rehearse(inputs)
        with network.borrowed(network.candidates), torch.enable_grad():
            result = network.call(clone_leaves(inputs))
    except Exception as error:
        raise _UnansweredError from error
    if not isinstance(getattr(result, "logits", None), Tensor):
        raise _UnansweredError
    return result


def _measure_miss(network: Network, result: Any, targets: Tensor) -> float:
    """Return how far the model's loss is from scoring these targets, from zero for not at all.

    It is the share of the loss's pull on the logits that goes to other classes. Where the loss does
    not pass through the logits that the model returns, it is the relative gap between the losses,
    and one if that is more than rounding, since the wrong targets can come close by chance.
    """
    logits, slope, observed = result.logits, None, targets != _IGNORED
    if result.loss.requires_grad and logits.requires_grad:
        with network.borrowed(network.candidates), torch.enable_grad():
            (slope,) = torch.autograd.grad(
                result.loss.sum(), logits, retain_graph=True, allow_unused=True
            )
    if slope is None:
        own = cross_entropy(logits.detach().float().flatten(0, 1), targets.flatten())
        miss = (own / result.loss.detach().mean() - 1).abs()
        miss = miss.masked_fill(miss > torch.finfo(logits.dtype).eps ** 0.5, 1)
    else:
        pull = -slope.float().clamp(max=0)
        miss = 1 - pull[observed].gather(1, targets[observed][:, None]).sum() / pull.amax(-1).sum()
    return float(miss.nan_to_num(float("inf"), float("inf")))


def _find_decoder(network: Network, inputs: Any, labels: Tensor) -> MakeDecoderInputs | None:
    """Return the way to make decoder inputs under which the logits are those of the model's own."""
    model: Any = network.running
    if _has_decoder_inputs(inputs) or not is_encoder_decoder(model):
        return None
    expected = _run(network, inputs | {"labels": labels}).logits
    for make in _prepare_by_model, _shift_right, None:
        with suppress(_UnansweredError, AttributeError, TypeError, ValueError):
            found = _run(network, inputs | (make(model, labels) if make else {})).logits
            if nearly_equal(expected, found, torch.finfo(found.dtype).eps ** 1.5):
                return make
    raise SublaceError(
        "The model makes its decoder's inputs from the labels in a way of its own. Put "
        '"decoder_input_ids" in each batch, as DataCollatorForSeq2Seq does.'
    )


def is_encoder_decoder(model: Any) -> bool:
    """Say whether a Hugging Face model has a decoder with inputs of its own."""
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def _has_decoder_inputs(inputs: dict[str, Any]) -> bool:
    """Say whether a batch brings the decoder's inputs itself."""
    return any(key.startswith("decoder_input") for key in inputs)


def _prepare_by_model(model: Any, labels: Tensor) -> dict[str, Tensor]:
    """Return the decoder's inputs as the model's own method makes them."""
    return {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels)}


def _shift_right(model: Any, labels: Tensor) -> dict[str, Tensor]:
    """Return the start token and then all labels but the last, with padding where ignored."""
    tokens = pad(labels[:, :-1], (1, 0), value=int(model.config.decoder_start_token_id))
    return {"decoder_input_ids": tokens.masked_fill(tokens == _IGNORED, model.config.pad_token_id)}


def _generates(network: Network) -> bool:
    """Say whether the model is a language model, or has one inside."""
    return any(hasattr(module, "generate") for module in network.running.modules())


def _share_repeated(labels: Tensor, tokens: Any) -> float:
    """Return the share of the labels, if not ignored, that equal the token at their position."""
    if not isinstance(tokens, Tensor) or labels.shape != tokens.shape:
        return 0.0
    return float((labels == tokens)[labels != _IGNORED].double().mean().nan_to_num(0))


def _are_next_tokens(labels: Tensor, tokens: Any) -> bool:
    """Say whether the user has shifted the labels already, so that each is the next token."""
    if not isinstance(tokens, Tensor) or _share_repeated(labels, tokens) == 1:
        return False
    return _share_repeated(labels[:, :-1], tokens[:, 1:]) == 1
