"""Symmetric products of which only the lower triangle is computed, at about half the cost."""

from collections.abc import Iterator

from torch import Tensor

_NARROW_PANEL, _PANEL = 48, 96
_GPU_PANEL = 1024  # a narrower one takes less time than its launch


def add_lower_gram(total: Tensor, rows: Tensor) -> None:
    """Add rows^T rows to the lower triangle of `total`, and leave anything in the upper one."""
    for below, span in _lower_panels(rows):
        panel, left, right = total[below, span], rows[:, below].T, rows[:, span]
        if total.dtype == rows.dtype:
            panel.addmm_(left, right)
        else:
            panel.add_(left @ right)


def add_gram_cross(total: Tensor, rows: Tensor, columns: Tensor) -> None:
    """Add to `total` only the entries of rows^T rows whose row or column is among `columns`."""
    products = rows.index_select(1, columns).T @ rows
    products[:, columns] /= 2  # where the two bands cross
    total.index_add_(0, columns, products).index_add_(1, columns, products.T)


def move_lower(total: Tensor, part: Tensor) -> None:
    """Add the lower triangle of `part` to `total` and zero it, with no wider copy of the whole."""
    for panel in _lower_panels(part):
        total[panel].add_(part[panel])
        part[panel].zero_()


def mirror_lower(lower: Tensor) -> Tensor:
    """Make matrices symmetric in place, by copying their lower triangles up, and return them."""
    for _, span in _lower_panels(lower):
        corner = lower[..., span, span]
        corner.tril_().add_(corner.tril(-1).mT)
        lower[..., span, span.stop :] = lower[..., span.stop :, span].mT
    return lower


def _lower_panels(matrix: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield the rows and columns of strips that cover a lower triangle as wide as `matrix`."""
    size = matrix.shape[-1]
    step = _NARROW_PANEL if _PANEL < size <= 2 * _PANEL else _PANEL
    step = max(_GPU_PANEL if matrix.is_cuda else step, size // 128 * 16)
    for start in range(0, size, step):
        yield slice(start, size), slice(start, min(start + step, size))
