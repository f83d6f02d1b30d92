"""Put measurements together into the rows of a table."""

import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

from benchmarks.agreement import Agreement
from benchmarks.jobs import JOBS
from benchmarks.measurement import Request, Result
from benchmarks.settings import BACKENDS, PLANS, Plan, Setting
from benchmarks.workloads import WORKLOADS

Row = dict[str, str]
Measure = Callable[[Request], Result]


class Rival(NamedTuple):
    """laplace-torch under one setting."""

    seconds: float
    """An example, over the whole workload."""
    setting: Setting
    result: Result


def alone(job: str, workload: str, measure: Measure) -> Row:
    return _ours(job, workload, measure, checked=None)[0]


def beside_peer(job: str, workload: str, measure: Measure, device: str, search: bool) -> Row:
    if job not in PLANS[device]:
        return alone(job, workload, measure)
    plan, total = PLANS[device][job][workload], WORKLOADS[workload].examples
    compare = JOBS[job].compare
    checked = plan.examples if compare else None
    row, ours = _ours(job, workload, measure, checked)
    if ours.error:
        return row
    settings, failures = _search(job, workload, plan, measure) if search else (plan.candidates, [])
    rivals = []
    for setting in settings:
        counts = _peer_counts(job, workload, plan, setting)
        result = measure(Request(job, workload, "peer", counts, checked, *setting))
        if result.error:
            failures.append(f"{setting}: {result.error}")
        else:
            rivals.append(Rival(_seconds_for(total, result.seconds) / total, setting, result))
    if not rivals:
        return row | {"Note": _join(row["Note"], "laplace-torch cannot run this", *failures)}

    def agreement(rival: Rival) -> Agreement:
        if compare is None:
            return Agreement(True, "not checked: the methods differ")
        return compare(ours.values, rival.result.values)

    best = min(rivals, key=lambda rival: (not agreement(rival)[0], rival.seconds))
    agrees, how_closely = agreement(best)
    ratio = best.seconds * total / ours.seconds[total]
    return row | {
        "laplace-torch ms": figure(1000 * best.seconds),
        "laplace-torch MB": figure(best.result.peak_megabytes),
        "Its setting": f"{best.setting}, {_describe(best.result.seconds, total)}",
        "Ratio": figure(ratio) if agrees else "results differ",
        "Agreement": how_closely,
        "Note": _join(row["Note"], *failures),
    }


def profiled(job: str, workload: str, measure: Measure) -> list[Row]:
    result = measure(Request(job, workload, "profile", (WORKLOADS[workload].examples,)))
    title = f"{job}, {workload}"
    if result.error:
        return [{title: f"sublace failed: {result.error}"}]
    return [
        {title: ". " * depth + function, "Share": f"{share:.0%}"}
        for depth, function, share in result.profile
    ]


def scaling(job: str, workload: str, measure: Measure) -> Row:
    count = WORKLOADS[workload].examples
    # Separate processes, so that each has its own peak.
    few, many = (measure(Request(job, workload, "ours", (n,))) for n in (count, 10 * count))
    row = _start(job, workload, few)
    if error := few.error or many.error:
        return row | {"Note": f"sublace failed: {error}"}
    return row | {
        "s at 1x": figure(few.seconds[count]),
        "s at 10x": figure(many.seconds[10 * count]),
        "Time growth": figure(many.seconds[10 * count] / few.seconds[count]),
        "MB at 1x": figure(few.peak_megabytes),
        "MB at 10x": figure(many.peak_megabytes),
        "Memory growth": figure(many.peak_megabytes / few.peak_megabytes),
    }


def _start(job: str, workload: str, result: Result) -> Row:
    return {
        "Job": job,
        "Workload": workload,
        "Examples": f"{WORKLOADS[workload].examples:,}",
        "Note": "random inputs" if result.random_inputs else "",
    }


def _ours(job: str, workload: str, measure: Measure, checked: int | None) -> tuple[Row, Result]:
    count = WORKLOADS[workload].examples
    result = measure(Request(job, workload, "ours", (count,), checked))
    row = _start(job, workload, result)
    if result.error:
        return row | {"Note": f"sublace failed: {result.error}"}, result
    seconds = result.seconds[count] / count
    row |= {"sublace ms": figure(1000 * seconds), "sublace MB": figure(result.peak_megabytes)}
    floor = measure(Request(job, workload, "floor"))
    if floor.error:
        return row | {"Note": _join(row["Note"], f"no floor: {floor.error}")}, result
    least = floor.seconds[1]
    return row | {"Floor ms": figure(1000 * least), "Over floor": figure(seconds / least)}, result


def _search(
    job: str, workload: str, plan: Plan, measure: Measure
) -> tuple[list[Setting], list[str]]:
    """The best setting of every backend that works, fastest first, and why the others do not."""
    counts = (plan.examples,)
    found, failures = {}, []
    for backend in BACKENDS:
        result = measure(Request(job, workload, "search", counts, backend=backend))
        if result.seconds:
            batch_size = min(result.seconds, key=result.seconds.__getitem__)
            found[Setting(backend, batch_size)] = result.seconds[batch_size]
        else:
            failures.append(f"{backend}: {result.error}")
        times = [f"{size}: {figure(1000 * seconds)}" for size, seconds in result.seconds.items()]
        print(f"    ms by batch size: {_join(*times, result.error or '')}", file=sys.stderr)
    return sorted(found, key=found.__getitem__), failures


def _peer_counts(job: str, workload: str, plan: Plan, setting: Setting) -> tuple[int, ...]:
    """On fewer examples than ours, a second count tells the one-off costs from the rest."""
    total = WORKLOADS[workload].examples
    count = min(total, max(plan.examples, setting.batch_size))
    if count == total or not JOBS[job].one_off_costs:
        return (count,)
    return setting.batch_size, max(count, 2 * setting.batch_size)


def _seconds_for(total: int, seconds: dict[int, float]) -> float:
    """Follow the line through two timings, or through a single one and the origin."""
    (few, short), (many, long) = [(0, 0.0), *seconds.items()][-2:]
    # A one-off cost is never negative, so noise must not steepen the line past proportion.
    slope = min((long - short) / (many - few), long / many)
    return long + slope * (total - many)


def _describe(counts: Collection[int], total: int) -> str:
    if total in counts:
        return "all examples"
    return f"extrapolated from {' and '.join(map(str, counts))}"


def figure(value: float) -> str:
    """Write a measurement with three digits, or as a whole number if it has more."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _join(*notes: str) -> str:
    return "; ".join(filter(None, notes))
