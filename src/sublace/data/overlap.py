"""Notices validation examples that are also among the training data."""

import warnings
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from sublace.data.batch import Batch, tensor_leaves

_MOST_ENTRIES = 1024
_FEWEST_ROWS, _MOST_ROWS = 4, 256
# Rows of a table may repeat by chance, but validation rows not this much more than training rows.
_SUSPECT_SHARE = 0.5


class Overlap:
    """Looks for the first validation examples among the training batches that it is shown."""

    def __init__(self, validation: Iterable[Batch]) -> None:
        self._validation = self._training = torch.zeros(0, dtype=torch.long)
        self._counts = Counter[int]()
        for batch in validation:
            self._validation = torch.cat([self._validation, _hash_rows(batch)])[:_MOST_ROWS]
            if len(self._validation) == _MOST_ROWS:
                break

    def see(self, training: Batch) -> None:
        """Count how often the first examples of either kind are in this batch."""
        keys = _hash_rows(training)
        self._training = torch.cat([self._training, keys[:_MOST_ROWS]])[:_MOST_ROWS]
        wanted = torch.cat([self._validation, self._training])
        self._counts.update(keys[torch.isin(keys, wanted)].tolist())

    def warn(self) -> None:
        """Warn if far more validation examples were seen than chance repeats would explain."""
        found = sum(self._counts[key] > 0 for key in self._validation.tolist())
        repeats = sum(self._counts[key] > 1 for key in self._training.tolist())
        chance, rows = repeats / max(1, len(self._training)), len(self._validation)
        if found >= max(_FEWEST_ROWS, (chance + _SUSPECT_SHARE) * rows):
            warnings.warn(
                f"The validation data overlap the training data: {found:,} of their first "
                f"{rows:,} examples are in both. What is tuned on them is overconfident. "
                "Pass examples that the model was not trained on, or leave validation out.",
                stacklevel=1,
            )


def _hash_rows(batch: Batch) -> Tensor:
    """Return an (example,) hash of the bits of each example, or of some of a large one's."""
    keys = torch.zeros(len(batch), dtype=torch.long)
    for tensor in tensor_leaves((batch.inputs, batch.targets)):
        if batch.has_rows(tensor) and tensor.numel() and not tensor.is_complex():
            rows = tensor.detach().reshape(len(batch), -1)
            rows = rows[:, :: 1 + rows.shape[1] // _MOST_ENTRIES]
            bits = rows.cpu().float().contiguous().view(torch.int32)
            random = torch.Generator().manual_seed(0)
            odd = torch.randint(2**62, bits.shape[1:], generator=random) | 1
            keys = 31 * keys + (bits * odd).sum(1)
    return keys
