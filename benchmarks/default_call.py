"""The default `subnetwork` call beside an EKFAC fit of the same model, each in its own process."""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial

import sublace
from benchmarks import machine
from benchmarks.__main__ import markdown
from benchmarks.measurement import ONE_THREAD
from benchmarks.workloads import PRIOR_PRECISION, WORKLOADS

_ekfac = partial(sublace.laplace, structure="ekfac")
CALLS = {
    "default": sublace.subnetwork,
    "EKFAC": _ekfac,
    "EKFAC, fixed prior": partial(_ekfac, prior_precision=PRIOR_PRECISION),
}


def run(name: str, call: str) -> dict[str, float]:
    workload = WORKLOADS[name]
    problem = workload.build(kronecker=False)
    loader = problem.data.loader(workload.examples, workload.batch_size)
    start = time.perf_counter()
    CALLS[call](
        problem.model, loader, "gaussian" if workload.task == "regression" else "categorical"
    )
    return {"seconds": time.perf_counter() - start, "gigabytes": machine.peak_megabytes() / 1000}


def rows(name: str) -> list[dict[str, str]]:
    command = [sys.executable, "-m", "benchmarks.default_call", name, "--here"]
    found = {
        call: json.loads(subprocess.check_output([*command, call], env=os.environ | ONE_THREAD))
        for call in CALLS
    }
    return [
        {
            "Workload": name,
            "Call": call,
            "Fit s": f"{result['seconds']:.1f}",
            "Default over this": f"{found['default']['seconds'] / result['seconds']:.1f}",
            "Peak GB": f"{result['gigabytes']:.2f}",
        }
        for call, result in found.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.default_call", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["resnet"])
    parser.add_argument("--here", choices=CALLS, help="one call, in this process")
    arguments = parser.parse_args()
    if arguments.here:
        print(json.dumps(run(arguments.workloads[0], arguments.here)))
    else:
        print(markdown([row for name in arguments.workloads for row in rows(name)]))
        print(machine.describe("torch", "sublace"))


if __name__ == "__main__":
    main()
