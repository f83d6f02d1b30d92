"""Describes a posterior in words."""

import math
from collections.abc import Mapping

from sublace.model.network import Network
from sublace.structures.record import Fit
from sublace.subsets import Subset


def _describe_treatment(treatments: dict[str, str], names: list[str]) -> str:
    """Say how the parameters with these `names` were differentiated, or that they are unused."""
    found = dict.fromkeys(treatments[name] for name in names if name in treatments)
    return "; ".join(found) or "unused, so it keeps its prior"


def summarise(fit: Fit) -> str:
    """Describe a Laplace posterior: its choices with their reasons, and a table of parameters."""
    record, structure = fit.record, fit.structure
    subset, precisions = structure.subset, structure.prior.describe_parts()
    facts = {
        "subset": describe_subset(subset, fit.linearisation.runner.network),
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
            precision,
            blocks.get(part.name, structure.name),
            _describe_treatment(record.treatments, names),
        )
        for part, names, precision in zip(subset.parts, subset.members, precisions, strict=True)
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = [f"{'note':<12}{note}" for note in (*record.notes, *structure.notes())]
    return "\n".join([format_facts("Laplace posterior", facts), *notes, "", *table])


def format_facts(title: str, facts: Mapping[str, str]) -> str:
    """Lay out a title and, below it, one line for each fact after its label."""
    return "\n".join([title, *(f"{key:<12}{value}" for key, value in facts.items())])


def describe_subset(subset: Subset, network: Network) -> str:
    """Say how many of the network's weights the subset holds, and how they were chosen."""
    candidates = sum(parameter.numel() for parameter in network.candidates.values())
    if not set(subset.names) <= network.candidates.keys():  # a frozen last layer
        candidates = sum(parameter.numel() for parameter in network.differentiable.values())
    return f"{len(subset):,} of {candidates:,} {subset.unit}, {subset.origin}"
