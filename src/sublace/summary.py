"""Describes a fit in words."""

import math

from sublace.curvature.record import Fit


def _treatment(treatments: dict[str, str], names: list[str]) -> str:
    found = dict.fromkeys(treatments[name] for name in names if name in treatments)
    return "; ".join(found) or "unused, so it keeps its prior"


def summarise(fit: Fit) -> str:
    record, structure = fit.record, fit.structure
    subset, precisions = structure.subset, structure.prior.precisions
    candidates = sum(p.numel() for p in fit.linearisation.runner.network.candidates.values())
    low, high = min(precisions), max(precisions)
    facts = {
        "subset": f"{len(subset):,} of {candidates:,} {subset.unit}, {subset.origin}",
        "structure": structure.describe(),
        "curvature": f"{record.curvature}, over {record.examples:,} examples",
        "likelihood": repr(fit.likelihood),
        "prior": f"precision {low:.4g}" + (f" to {high:.4g}" if high > low else ""),
    }
    for key, reason in record.reasons.items():
        facts[key] += f" ({reason})"
    blocks = structure.blocks()
    rows = [("parameter", "random", "prior", "block", "Jacobian")] + [
        (
            part.name,
            f"{part.size:,} of {math.prod(part.shape):,}",
            f"{precision:.4g}",
            blocks.get(part.name, structure.name),
            _treatment(record.treatments, names),
        )
        for part, names, precision in zip(subset.parts, subset.members, precisions, strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines = [f"{key:<12}{value}" for key, value in facts.items()]
    notes = [f"{'note':<12}{note}" for note in (*record.notes, *structure.notes())]
    return "\n".join(["Laplace posterior", *lines, *notes, "", *table])
