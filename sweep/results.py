"""Checks each type in a process of its own and keeps its result, so that a run resumes."""

import json
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

import torch
import transformers

from sweep.check import CRASHES, Result, check

RESULTS = Path(__file__).parent / "results"
TIME_LIMIT = 300

# The slow imports are made once, in the server that every process is forked from.
_PROCESSES = get_context("forkserver")
_PROCESSES.set_forkserver_preload(["sweep.results", "transformers.modeling_layers"])


def kept(kind: str, name: str) -> Result | None:
    path = _path(kind, name)
    return Result(**json.loads(path.read_text())) if path.exists() else None


def run(kind: str, name: str) -> Result:
    """Check a type afresh. One that hangs or kills its process counts as a crash."""
    _path(kind, name).unlink(missing_ok=True)
    process = _PROCESSES.Process(target=_work, args=(kind, name), daemon=True)
    process.start()
    process.join(TIME_LIMIT)
    code = process.exitcode
    if code is None:
        process.kill()
        process.join()
    if (result := kept(kind, name)) is None:
        reason = f"It took over {TIME_LIMIT} s." if code is None else f"It exited with {code}."
        _keep(kind, name, result := Result(CRASHES, reason))
    return result


def _work(kind: str, name: str) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    _keep(kind, name, check(kind, name))


def _keep(kind: str, name: str, result: Result) -> None:
    path = _path(kind, name)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(asdict(result), indent=1))
    draft.replace(path)


def _path(kind: str, name: str) -> Path:
    return RESULTS / kind / f"{name}.json"
