"""Finds the answers in what `generate` returned, and the inputs on which a model predicts them."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any, Self

import torch
from torch import Tensor

from sublace.base.errors import SublaceError
from sublace.base.isolation import cpu_by_default
from sublace.data.batch import Batch, as_tensor
from sublace.model.labels import is_encoder_decoder
from sublace.model.network import Network


@dataclass(frozen=True, eq=False)
class Chosen:
    """A chunk's (answer, token) `tokens`, their `mask`, and the `places` that predict them."""

    places: Tensor
    tokens: Tensor
    mask: Tensor

    def at(self, values: Tensor) -> Tensor:
        """Return the (answer, token, ...) rows of (answer, position, ...) values."""
        return values[torch.arange(len(values), device=values.device)[:, None], self.places]

    def pick(self, values: Tensor) -> Tensor:
        """Return each token's own entry of (answer, token, class) values, or zero after the end."""
        return values.gather(2, self.tokens[..., None])[..., 0].where(self.mask, 0)


@dataclass(frozen=True, eq=False)
class Answers:
    """Generated tokens, and the inputs whose last outputs predict them."""

    tokens: Tensor
    """The (answer, token) ids that follow the prompts."""
    mask: Tensor
    """The (answer, token) booleans that are false after an answer's end."""
    starts: Tensor
    """The (answer,) position of the output that predicts each answer's first token."""
    inputs: dict[str, Any]
    """The model's keywords for the finished texts, with their padding all on the right."""
    encoded: bool
    """Whether the prompts go to an encoder."""
    trims: bool
    """Whether the model can leave out the logits of its first positions."""

    @classmethod
    @cpu_by_default()
    def read(cls, network: Network, prompts: Any, generated: Any, ends: Any, lengths: Any) -> Self:
        """Check the arguments of `score_generation`, and split the answers from the prompts."""
        called: Any = network.model
        modules = (each for each in called.modules() if hasattr(type(each), "can_generate"))
        model = next((each for each in modules if each.can_generate()), None)
        if model is None:
            raise SublaceError(
                f"The posterior's {type(network.model).__name__} holds no Hugging Face model that "
                "generates text. Use predict."
            )
        sequences = _check_ids("generated", getattr(generated, "sequences", generated))
        given = _repeat_prompts(prompts, len(sequences))
        config = model.generation_config
        if encoded := is_encoder_decoder(model):
            start = _as_ids(config.decoder_start_token_id)
            start = start.expand(len(sequences))[:, None] if len(start) == 1 else sequences[:, :1]
            prefix = given.pop("decoder_input_ids", start)
            real = given.pop("decoder_attention_mask", torch.ones_like(prefix))
        else:
            prefix = _check_ids("prompts", given.pop("input_ids", None))
            real = given.pop("attention_mask", None)
            if given:
                raise SublaceError(
                    f"The prompts hold {', '.join(given)}, which cannot be extended over the "
                    "answers. For a causal model, pass only input_ids and attention_mask."
                )
            real = _infer_mask(prefix, config) if real is None else real
        width = prefix.shape[1]
        if sequences.shape[1] <= width or not torch.equal(sequences[:, :width], prefix.long()):
            raise SublaceError(
                f"The generated sequences, of shape {tuple(sequences.shape)}, do not continue the "
                f"{'start of the decoder' if encoded else 'prompts'}. Pass what generate was "
                "given, and what it returned, uncut."
            )
        if real.shape != prefix.shape or not real.any(1).all():
            raise SublaceError(
                "The prompts' attention_mask must have the shape of their ids, and keep at least "
                "one token of each."
            )
        tokens = sequences[:, width:]
        mask = _mask_answers(tokens, config, ends, lengths)
        # No token sees a later one, so padding on the right needs no position ids, and is harmless
        # to models that ignore their mask. An answer's last token predicts nothing.
        kept = torch.cat([real != 0, mask[:, 1:]], 1)
        order = (~kept).long().argsort(dim=1, stable=True)[:, : int(kept.sum(1).max())]
        ids, kept = sequences.gather(1, order), kept.gather(1, order)
        inputs = {"input_ids": ids, "attention_mask": kept.long()}
        inputs = given | {"decoder_input_ids": ids} if encoded else inputs
        called = called.get_base_model() if hasattr(called, "get_base_model") else called
        trims = network.forward is None and "logits_to_keep" in signature(called.forward).parameters
        return cls(tokens, mask, (real != 0).sum(1) - 1, inputs, encoded, trims)

    @property
    def positions(self) -> int:
        """The length of the texts that the decoder reads."""
        return len(self.inputs["decoder_input_ids" if self.encoded else "input_ids"][0])

    def batch(self) -> Batch:
        """Return the inputs as a batch, whose `origins` are the answers' rows."""
        wanted = {"logits_to_keep": self.positions - int(self.starts.min())} if self.trims else {}
        return Batch(self.inputs | wanted, None, torch.arange(len(self.tokens)), "the texts")

    def choose(self, chunk: Batch, output: Tensor) -> Chosen:
        """Find where the `output` for a chunk of `batch` predicts its answers' tokens."""
        rows = chunk.origins
        # They count from the end, since a learnt prompt adds outputs at the start.
        places = self.starts[rows, None] + torch.arange(self.tokens.shape[1]) - self.positions
        parts = (
            places.clamp(max=-1) + output.shape[1],
            (self.tokens * self.mask)[rows],
            self.mask[rows],
        )
        return Chosen(*(each.to(output.device) for each in parts))


def _check_ids(name: str, ids: Any) -> Tensor:
    """Return (sequence, position) token ids on the CPU, or raise an error that has their `name`."""
    if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point() or not ids.numel():
        raise SublaceError(
            f"{name} must hold a (sequence, position) tensor of token ids. Tokenize with "
            'return_tensors="pt", and pass the result of generate without decoding it.'
        )
    return ids.cpu().long()


def _repeat_prompts(prompts: Any, count: int) -> dict[str, Any]:
    """Return the prompts' tensors by name, each row repeated for the sequences that it gave."""
    given = dict(prompts) if isinstance(prompts, Mapping) else {"input_ids": prompts}
    given = {key: as_tensor(value) for key, value in given.items() if key != "labels"}
    sizes = {len(t) if isinstance(t, Tensor) and t.dim() > 1 else 0 for t in given.values()}
    if len(sizes) != 1 or not (size := sizes.pop()) or count % size:
        raise SublaceError(
            f"The prompts do not match the {count} generated sequences. Pass the tensors that "
            "generate was given, with a row for each prompt, and none of its options."
        )
    return {key: t.detach().cpu().repeat_interleave(count // size, 0) for key, t in given.items()}


def _infer_mask(ids: Tensor, config: Any) -> Tensor:
    """Return the mask that `generate` assumes: the padding token is padding unless it ends text."""
    padding = torch.isin(ids, _as_ids(config.pad_token_id))
    return ~padding | torch.isin(ids, _as_ids(config.eos_token_id))


def _mask_answers(tokens: Tensor, config: Any, ends: Any, lengths: Any) -> Tensor:
    """Return (answer, token) booleans that hold up to each answer's last token."""
    if lengths is not None:
        lengths = torch.as_tensor(lengths).cpu()
        fits = lengths.shape == tokens.shape[:1] and not lengths.is_floating_point()
        if not fits or lengths.min() < 1 or lengths.max() > tokens.shape[1]:
            raise SublaceError(
                f"lengths must be {len(tokens)} integers from 1 to {tokens.shape[1]}, which count "
                "each answer's tokens without its prompt's."
            )
        return torch.arange(tokens.shape[1]).lt(lengths[:, None])
    ending = torch.isin(tokens, _as_ids(config.eos_token_id if ends is None else ends))
    # Another rule, such as a stop string, leaves only padding behind.
    padding = torch.isin(tokens, _as_ids(config.pad_token_id)) & ~ending
    trailing = padding.flip(1).cumprod(1).flip(1).bool()
    trailing[:, 0] = False
    return (ending.cumsum(1) == ending.long()) & ~trailing


def _as_ids(ids: Any) -> Tensor:
    """Return None, one token id or several as a 1-D tensor."""
    return torch.as_tensor([] if ids is None else ids, dtype=torch.long).cpu().flatten()
