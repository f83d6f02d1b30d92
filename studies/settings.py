"""How the studies run. It comes from the environment, which worker processes inherit."""

import os
from pathlib import Path

QUICK = os.environ.get("QUICK", "0") not in ("", "0")
JOBS = int(os.environ.get("JOBS") or 2)
SIDE = os.environ.get("SIDE", "")
"""With "ours" or "rivals", the study of tables measures only that side, and writes no table."""
if SIDE not in ("", "ours", "rivals"):
    raise SystemExit(f"SIDE is {SIDE!r}. Set it to ours or rivals, or leave it out for both.")

_HERE = Path(__file__).parent
RESULTS = _HERE / "results" / "quick" if QUICK else _HERE / "results"
MANUAL = _HERE.parent / "docs"
PAGES = RESULTS / "docs" if QUICK else MANUAL
"""Where tables and figures go. A quick run's are too rough to replace the manual's."""
