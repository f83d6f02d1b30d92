"""Tells padding from real positions, for KFAC's mean over a layer's inputs.

A zero gradient alone does not prove that a position is padding: it may be behind a dead unit or a
pooling. Nor does a mask alone, since nothing says which of a layer's axes it refers to. A position
is padding where both agree.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from sublace.base.transfers import send
from sublace.data.batch import Batch, tensor_leaves


class Padding:
    """What one batch's inputs and ignored targets suggest about which positions are padding.

    The evidence is any vector of lengths, mask or sequence of tokens among the inputs, and the
    (example, position) mask `ignored`.
    """

    def __init__(self, model: nn.Module, batch: Batch, ignored: Tensor | None) -> None:
        self._ignored = ignored
        inputs = [leaf for leaf in tensor_leaves(batch.inputs) if batch.has_rows(leaf)]
        self._steps = {leaf.shape[1] for leaf in inputs if leaf.dim() in (2, 3)} - {0, 1}
        if isinstance(batch.inputs, Mapping) and "attention_mask" in batch.inputs:
            inputs = [leaf for leaf in inputs if leaf is batch.inputs["attention_mask"]] or inputs
        elif inputs and inputs[0].is_floating_point():
            inputs = inputs[1:]  # features, where a zero is a value like any other
        vectors = (leaf for leaf in inputs if leaf.dim() == 1)
        self._lengths = [leaf for leaf in vectors if not leaf.is_floating_point()]
        self._sequences = [leaf for leaf in inputs if leaf.dim() == 2 and leaf.shape[1]]
        self._model = model

    @property
    def possible(self) -> bool:
        """Whether anything in the batch could mark padding."""
        return bool(self._lengths or self._sequences) or self._ignored is not None

    def real(self, active: Tensor) -> Tensor:
        """Return an (example, position) mask of a layer's positions that are not padding.

        `active` marks the positions at which the layer had a gradient.
        """
        positions = active.shape[1]
        padded = torch.zeros_like(active)
        if self._ignored is not None and len(self._ignored) == len(active):
            padded |= self._ignored.all(1, keepdim=True)
            if positions % self._ignored.shape[1] == 0:
                padded |= self._ignored.repeat(1, positions // self._ignored.shape[1]) & ~active
        for marked in self._candidate_masks(positions):
            # A mask of the other polarity, or of something else, marks a position that is active.
            marked = send(marked, active.device).repeat(1, positions // marked.shape[1])
            if len(marked) == len(active):
                padded |= marked & ~(marked & active).any(1, keepdim=True)
        return ~padded

    def _candidate_masks(self, positions: int) -> Iterator[Tensor]:
        """Yield (example, step) masks that might mark the padding of a layer with these positions.

        The steps divide the positions, since a layer may be used more than once.
        """
        for steps in (steps for steps in self._steps if positions % steps == 0):
            for lengths in (lengths[:, None] for lengths in self._lengths):
                yield (torch.arange(steps, device=lengths.device) >= lengths) & (lengths > 0)
        for sequence in (each for each in self._sequences if positions % each.shape[1] == 0):
            for value in (False, True) if sequence.dtype == torch.bool else self._padding_tokens:
                marked = sequence == value
                at_ends = marked.cummin(1).values | marked.flip(1).cummin(1).values.flip(1)
                yield at_ends & ~marked.all(1, keepdim=True)

    @cached_property
    def _padding_tokens(self) -> set[int]:
        """The tokens that may mean padding: zero, and each embedding's `padding_idx`."""
        embeddings = (each for each in self._model.modules() if isinstance(each, nn.Embedding))
        return {0} | {each.padding_idx for each in embeddings if each.padding_idx is not None}
