"""Keeps each finished piece of a study, so that an interrupted run resumes."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent / "results"


def remembered(name: str, compute: Callable[..., Any], *arguments: Any) -> Any:
    path = FOLDER / f"{name}.json"
    if not path.exists():
        result = compute(*arguments)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        draft.write_text(json.dumps(result))
        draft.replace(path)
    return json.loads(path.read_text())


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
