"""`sublace demo`: a network and its subnetwork posterior, on digits that turn away from upright."""

import math
from pathlib import Path

import sublace
from sublace.base import files
from sublace.cli.demo import digits, figure
from sublace.cli.demo.comparison import METHODS, SHOWN_ANGLES, Comparison, compare


def run_demo(out: Path) -> None:
    """Train a CNN, fit its posterior, print the scores of both, and save the figure to `out`."""
    held_out, validation, train = digits.split_digits()
    print(f"Training a small CNN on {len(train[0]):,} upright digits ...", flush=True)
    model = digits.train_network(*train)

    print("Fitting its posterior ...", flush=True)
    posterior = sublace.subnetwork(model, train, "categorical", validation=validation)
    print(f"\n{posterior.summary()}\n")

    print(f"Scoring {len(held_out[0])} held-out digits, upright and rotated ...", flush=True)
    scores = compare(posterior, *held_out)
    print(f"\n{_format_table(scores)}\n")
    print(
        "NLL is the negative log-likelihood in nats. Lower is better, and a uniform guess\n"
        f"scores {math.log(digits.CLASSES):.2f}. A calibrated predictor is as "
        "confident as it is accurate."
    )

    drawn = figure.draw(posterior, *held_out, scores)
    with files.atomic_write(out) as draft:
        drawn.savefig(draft, format=out.suffix[1:].lower(), dpi=150)
    print(f"\nWrote {out}")


def _format_table(scores: Comparison) -> str:
    """Lay out the scores as a text table, with a row for each shown angle and predictor."""
    lines = [f"{'digits':<16}{'predictor':<15}{'NLL':>6}{'accuracy':>10}{'confidence':>12}"]
    for angle in SHOWN_ANGLES:
        label = f"rotated {angle} deg" if angle else "clean"
        for method, name in METHODS.items():
            row = scores[method][angle]
            numbers = f"{row.nll:>6.3f}{row.accuracy:>10.1%}{row.confidence:>12.1%}"
            lines.append(f"{label:<16}{name:<15}{numbers}")
    return "\n".join(lines)
