"""Runs the sweep, and fails if any type is silently wrong or crashes."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from sweep import page
from sweep.check import CRASHES, OUTCOMES, TYPES, UNBUILT, WORKS, WRONG
from sweep.results import RESULTS, kept, run

EVERY = [(kind, name) for kind, names in TYPES.items() for name in names]


def parse() -> Namespace:
    parser = ArgumentParser("python -m sweep", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        default=list(TYPES),
        metavar="KIND[:TYPE]",
        help=f"The kinds are {', '.join(TYPES)}. A type that is named is checked afresh.",
    )
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="Processes at a time.")
    parser.add_argument(
        "--redo", choices=["failed", "all"], help="Check afresh what did not work, or everything."
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - {*TYPES, *map(":".join, EVERY)}:
        parser.error(f"There is no {min(unknown)}. The kinds are {', '.join(TYPES)}.")
    return arguments


def main() -> int:
    arguments = parse()
    redone = {None: set(), "failed": set(OUTCOMES) - {WORKS, UNBUILT}, "all": set(OUTCOMES)}

    def outcome(key: tuple[str, str]) -> str:
        result, title = kept(*key), ":".join(key)
        fresh = not result or title in arguments.only or result.outcome in redone[arguments.redo]
        if fresh:
            result = run(*key)
        if fresh or result.outcome in (WRONG, CRASHES):
            print(f"{title} {result.outcome} ({result.seconds} s) {result.reason}", flush=True)
        return result.outcome

    wanted = [key for key in EVERY if {key[0], ":".join(key)} & set(arguments.only)]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        found = Counter(pool.map(outcome, wanted))
    print(", ".join(f"{each}: {found[each]}" for each in OUTCOMES))
    print(f"The details are in {RESULTS}.")
    results = {key: kept(*key) for key in EVERY}
    if all(results.values()):
        page.write(results)
    else:
        print("The manual is written once every type has a result.")
    return int(found[WRONG] + found[CRASHES] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
