"""One lane's process: runs the jobs in FOLDER/jobs, and appends each outcome to FOLDER/outcomes."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.bench import Bench, Failed, Skipped


def _attempt(bench: Bench, function: str, arguments: list[object]) -> dict[str, Any]:
    module, _, name = function.rpartition(".")
    try:
        job = getattr(importlib.import_module(module if "." in module else f"benchmarks.gpu_check.{module}"), name)
        result = job(bench, *arguments)
        json.dumps(result, allow_nan=False)
    except Skipped as reason:
        return {"status": "skipped", "reason": str(reason)}
    except Failed as failure:
        return {"status": "failed", "error": str(failure), "result": failure.result}
    except (Exception, SystemExit) as error:
        summary = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        return {"status": "failed", "error": summary, "log": traceback.format_exc()[-3000:]}
    return {"status": "ok", "result": result}


def main() -> None:
    folder = Path(sys.argv[-1])
    deadline = float((folder.parent / "deadline").read_text())
    bench = Bench("--cpu" in sys.argv, folder.parent / "turn", folder / "waiting", deadline)
    for job in json.loads((folder / "jobs").read_text()):
        started = time.monotonic()
        outcome = _attempt(bench, job["function"], job["arguments"])
        outcome["seconds"] = round(time.monotonic() - started, 1)
        with (folder / "outcomes").open("a") as outcomes:
            outcomes.write(json.dumps(outcome) + "\n")
        if outcome["status"] == "failed" or not bench.is_clean():
            break
    os._exit(0)  # after a CUDA error an orderly exit can hang


if __name__ == "__main__":
    main()
