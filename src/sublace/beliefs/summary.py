"""Describes a posterior in words."""

import math
from collections.abc import Mapping

from sublace.curvature.record import Fit
from sublace.network import Network
from sublace.subsets import Subset


def _treatment(treatments: dict[str, str], names: list[str]) -> str:
    found = dict.fromkeys(treatments[name] for name in names if name in treatments)
    return "; ".join(found) or "unused, so it keeps its prior"


def summarise(fit: Fit) -> str:
    record, structure = fit.record, fit.structure
    subset, precisions = structure.subset, structure.prior.precisions
    facts = {
        "subset": described(subset, fit.linearisation.runner.network),
        "structure": structure.describe(),
        "curvature": f"{record.curvature}, over {record.examples:,} examples",
        "likelihood": repr(fit.likelihood),
        "prior": structure.prior.describe(),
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
    notes = [f"{'note':<12}{note}" for note in (*record.notes, *structure.notes())]
    return "\n".join([table_of_facts("Laplace posterior", facts), *notes, "", *table])


def table_of_facts(title: str, facts: Mapping[str, str]) -> str:
    return "\n".join([title, *(f"{key:<12}{value}" for key, value in facts.items())])


def described(subset: Subset, network: Network) -> str:
    candidates = sum(parameter.numel() for parameter in network.candidates.values())
    return f"{len(subset):,} of {candidates:,} {subset.unit}, {subset.origin}"
