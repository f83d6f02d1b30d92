"""Runs the studies, resuming what was interrupted, and writes their tables and figures."""

import argparse
import shutil
from importlib import import_module

from studies.settings import PAGES, QUICK, RESULTS, SIDE

# Each module has a function `report`. Only the first four have a quick version.
STUDIES = {
    "snelson": "gap_report",
    "uci": "uci_report",
    "images": "images_report",
    "tables": "tables",
    "methods": "methods",
    "fidelity": "fidelity",
    "shift": "shift_report",
    "serving": "shift_serving",
    "mixing": "mixing",
    "whitening": "whitening",
    "optimisation": "optimisation",
    "kernel": "kernel_size",
    "priors": "learned_priors",
    "function_priors": "function_priors",
    "graphical": "graphical",
    "network_priors": "network_priors",
    "commands": "table_commands",
}


def main() -> None:
    names = list(STUDIES)[: 4 if QUICK else None]
    parser = argparse.ArgumentParser("python -m studies", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    if QUICK:
        shutil.rmtree(PAGES, ignore_errors=True)  # copies, which may be of older pages
    for name in parser.parse_args().only:
        import_module(f"studies.{STUDIES[name]}").report()
        place = RESULTS if SIDE and name == "tables" else PAGES
        print(f"The results of {name} are in {place}", flush=True)


if __name__ == "__main__":
    main()
