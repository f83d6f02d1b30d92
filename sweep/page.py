"""Writes the results into the manual."""

import re
from collections import Counter, defaultdict

import peft
import transformers

from studies import pages
from sweep.check import OUTCOMES, TYPES, UNBUILT, WORKS, Result

Results = dict[tuple[str, str], Result]

TITLES = {
    "sequence": "Sequence classification",
    "token": "Token classification",
    "causal": "Causal language models",
    "seq2seq": "Sequence to sequence",
    "image": "Image classification",
    "adapter": "Adapters, in training",
    "reloaded": "Adapters, reloaded",
}


def write(results: Results) -> None:
    versions = {"transformers": transformers.__version__, "peft": peft.__version__}
    pages.table("versions", [versions], "models.md")
    pages.table("counts", counts(results), "models.md")
    pages.table("reasons", reasons(results), "models.md")


def counts(results: Results) -> list[dict[str, object]]:
    """Return a row for each kind, with the number of its types that had each outcome."""
    found = Counter((kind, result.outcome) for (kind, _), result in results.items())
    return [
        {"Kind": f"{TITLES[kind]} (`{kind}`)", "Types": len(names)}
        | {outcome.capitalize(): found[kind, outcome] for outcome in OUTCOMES}
        for kind, names in TYPES.items()
    ]


def reasons(results: Results) -> list[dict[str, object]]:
    """Return a row for each reason that types do not work, with those types."""
    groups: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (kind, name), result in results.items():
        if result.outcome != WORKS:
            groups[result.outcome, _general(result)][kind].append(name)
    return [
        {
            "Outcome": outcome.capitalize(),
            "Reason": reason,
            "Types": "; ".join(
                f"`{kind}`: {', '.join(names)}" for kind, names in groups[outcome, reason].items()
            ),
        }
        for outcome, reason in sorted(groups, key=lambda key: (OUTCOMES.index(key[0]), key[1]))
    ]


def _general(result: Result) -> str:
    """Return the reason's first sentence, without the names and shapes that set one type apart."""
    if result.outcome == UNBUILT:
        needs_more = result.reason.startswith("ImportError")
        return "It needs another package." if needs_more else "It gives no loss once it is tiny."
    sentence = re.split(r"(?<=\.) ", result.reason)[0]
    return re.sub(r"(?<!\w)'[^']*'|\([^()]*\)|\[[^]]*\]|<[^>]*>", "…", sentence).replace("|", "/")
