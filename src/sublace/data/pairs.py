"""Pairs of inputs, which a model scores one input at a time."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from sublace.data.batch import PAIRS, Batch, map_leaves, tensor_leaves


def mark_pairs(batch: Batch) -> Batch:
    """Check that a batch's inputs are (example, 2, ...) pairs, and mark them as such."""
    shapes = [tuple(each.shape) for each in tensor_leaves(batch.inputs) if each.dim()]
    if not shapes or any(shape[:2] != (len(batch), 2) for shape in shapes):
        raise batch.error(
            f"the inputs have the shapes {shapes}, but preferences need (example, 2, ...). Stack "
            "the two sides of each comparison with torch.stack([first, second], 1)."
        )
    return replace(batch, inputs={PAIRS: batch.inputs})


def are_pairs(inputs: Any) -> bool:
    """Say whether `mark_pairs` has marked these inputs."""
    return isinstance(inputs, dict) and PAIRS in inputs


def flatten_pairs(inputs: Any) -> Any:
    """Return marked pairs as (example * 2, ...) single inputs."""

    def flatten(leaf: Any) -> Any:
        return leaf.flatten(0, 1) if isinstance(leaf, Tensor) and leaf.dim() else leaf

    return map_leaves(flatten, inputs[PAIRS])


def unpair(batch: Batch) -> Batch:
    """Return both sides of each of a batch's pairs as examples of their own, without targets."""
    return Batch(
        flatten_pairs(batch.inputs), None, batch.origins.repeat_interleave(2), batch.source
    )
