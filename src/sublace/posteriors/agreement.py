"""Makes sure that all the ranks of a process group hold the same posterior."""

import json
import operator
from dataclasses import replace

from sublace.base.fingerprint import checksum
from sublace.base.ranks import Ranks
from sublace.calibration.step import decode_steps, encode_steps
from sublace.posteriors.base import PosteriorBackend


def require_same(backend: PosteriorBackend, ranks: Ranks) -> None:
    """Raise on every rank unless all would write the same file of their `backend`."""
    if ranks.size > 1:
        header, tensors = backend.encode()
        text = json.dumps(header, default=operator.index, sort_keys=True)
        ranks.agree(
            (text, {name: checksum(tensor) for name, tensor in tensors.items()}),
            "their posteriors",
            "Make the same call on each, on the same kind of device and number of threads.",
        )


def with_first_ranks_steps(backend: PosteriorBackend, ranks: Ranks) -> PosteriorBackend:
    """Give the backend the first rank's calibration, since a user's shifts may draw at random."""
    if ranks.size == 1:
        return backend
    header, tensors = encode_steps(backend.steps)
    own = header, {name: tensor.cpu() for name, tensor in tensors.items()}
    return replace(backend, steps=tuple(decode_steps(ranks.gather(own, "sharing the steps")[0])))
