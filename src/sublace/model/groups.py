"""Takes the labels of the examples' groups out of a model's inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from torch import Tensor, nn

from sublace.base.errors import SublaceError
from sublace.data.batch import Batch
from sublace.model.calling import plan_call
from sublace.model.network import Forward

Label = int | str


@dataclass(frozen=True)
class WithoutGroups:
    """A `forward` that calls the model, or the user's own `forward`, without the groups."""

    forward: Forward | None

    def __call__(self, model: nn.Module, inputs: Any) -> Any:
        return (self.forward or plan_call(model))(model, split_groups(inputs)[0])


def check_groups(batch: Batch) -> Batch:
    """Check a batch's groups, and return it with them last, in a form that is cut with its rows."""
    inputs, (rest, labels) = batch.inputs, split_groups(batch.inputs)
    if len(labels) != len(batch):
        raise batch.error(
            f"there are {len(labels)} groups for {len(batch)} examples. Give each one."
        )
    given = inputs["groups" if isinstance(inputs, Mapping) else -1]
    groups = given if isinstance(given, Tensor) else labels
    if isinstance(inputs, Mapping):
        return replace(batch, inputs=rest | {"groups": groups})
    return replace(batch, inputs=(*inputs[:-1], groups))


def split_groups(inputs: Any) -> tuple[Any, list[Label]]:
    """Return the model's own inputs, and the label of each example's group.

    The labels are the last item of a tuple, or the entry `"groups"` of a mapping.
    """
    if isinstance(inputs, Mapping) and "groups" in inputs:
        rest: Any = dict(inputs)
        groups = rest.pop("groups")
    elif type(inputs) in (tuple, list) and len(inputs) > 1:
        rest, groups = inputs[0] if len(inputs) == 2 else inputs[:-1], inputs[-1]
    else:
        raise SublaceError(
            "The inputs have no groups. Pass them as (inputs, groups), and with targets as "
            '((inputs, groups), targets), or give a mapping the entry "groups".'
        )
    labels = groups.tolist() if hasattr(groups, "tolist") else groups
    kinds = set(map(type, labels)) if isinstance(labels, list | tuple) else {type(None)}
    if all(issubclass(kind, str) for kind in kinds):
        return rest, list(map(str, labels))
    if all(issubclass(kind, Integral) for kind in kinds):
        return rest, list(map(int, labels))
    raise SublaceError(
        f"The groups {repr(labels)[:60]} are not a flat sequence of integers, nor one of text. "
        "Give each example one label, with none missing, and convert whole floats to integers."
    )
