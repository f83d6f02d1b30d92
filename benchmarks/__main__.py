"""Time sublace beside laplace-torch, and print a Markdown table."""

import argparse
import sys
from functools import partial

import torch

from benchmarks import machine, measurement, page, rows
from benchmarks.jobs import DEFAULT_JOBS, JOBS
from benchmarks.settings import PLANS
from benchmarks.workloads import WORKLOADS

LEGEND = """\
ms: milliseconds an example for the whole public call, on one thread.
MB: the process's peak, or on a GPU the peak of its tensors there.
Floor: a forward pass, an input-gradient pass for each output needed, and the matrix products.
default: `subnetwork` with no options. laplace-torch has no such call. Its figures are for a
diagonal fit, a subnetwork of the same size chosen by variance, and tuning the prior."""
PROFILE_LEGEND = "Shares include callees. a > b: nearly all of a's time is spent in b."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=DEFAULT_JOBS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--device", choices=PLANS, default="cpu")
    parser.add_argument("--resume", action="store_true", help="reuse the measurements on disk")
    parser.add_argument("--write", action="store_true", help="put the rows in docs/benchmarks.md")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--ours-only", action="store_true", help="leave out laplace-torch")
    mode("--scaling", action="store_true", help="sublace at one and ten times the examples")
    mode("--search", action="store_true", help="search afresh for laplace-torch's best settings")
    mode("--profile", action="store_true", help="show where sublace's time goes")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    scaling_on_gpu = arguments.scaling and arguments.device != "cpu"
    if arguments.write and (arguments.ours_only or arguments.profile or scaling_on_gpu):
        parser.error("the manual has no table for --ours-only, --profile, or --scaling on a GPU")
    return arguments


def chosen_rows(jobs: list[str], workloads: list[str] | None) -> list[tuple[str, str]]:
    chosen = [
        (job, workload)
        for job in jobs
        for workload in workloads or WORKLOADS
        if workload in JOBS[job].workloads and (workloads or workload not in JOBS[job].on_request)
    ]
    return chosen or sys.exit("None of these jobs has a row for any of these workloads.")


def markdown(table: list[rows.Row]) -> str:
    filled = dict.fromkeys(name for row in table for name, cell in row.items() if cell)
    names = sorted(filled, key=lambda name: name == "Note")
    lines = [names, *([row.get(name, "").replace("|", "/") for name in names] for row in table)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def print_table(
    chosen: list[tuple[str, str]], measure: rows.Measure, arguments: argparse.Namespace
) -> None:
    if arguments.scaling:
        make_row = rows.scaling
    elif arguments.ours_only:
        make_row = rows.alone
    else:
        make_row = partial(rows.beside_peer, device=arguments.device, search=arguments.search)

    table = []
    for job, workload in chosen:
        table.append(make_row(job, workload, measure))
        cells = (f"{name}: {cell}" for name, cell in table[-1].items() if cell)
        print(" | ".join(cells), file=sys.stderr, flush=True)
    print(f"\n{markdown(table)}\n")
    if not arguments.scaling:
        print(LEGEND)
    if arguments.write:
        page.write("scaling" if arguments.scaling else arguments.device, table)


def main() -> None:
    arguments = parse_arguments()
    chosen = chosen_rows(arguments.jobs, arguments.workloads)
    measure = partial(measurement.measure, device=arguments.device, resume=arguments.resume)
    if arguments.profile:
        for job, workload in chosen:
            print(f"{markdown(rows.profiled(job, workload, measure))}\n", flush=True)
        print(PROFILE_LEGEND)
    else:
        print_table(chosen, measure, arguments)
    print(machine.describe("torch", "sublace", "laplace-torch", device=arguments.device))


if __name__ == "__main__":
    main()
