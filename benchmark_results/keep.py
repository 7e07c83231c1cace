"""Copies finished runs into records/, with only what the tables and figures need.

    python benchmark_results/keep.py runs/td3_bc

A record is a run's result, its settings, and the lines of its metrics that hold an evaluation, to
four digits. What needs the checkpoint and the dataset is measured now, since neither is kept.
"""

import json
import shutil
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tools"))

import disagreement
import falls
import penalties
from support.probes import rebuild
from support.runs import Run, read_runs


def compact(row: dict) -> str:
    rounded = json.loads(json.dumps(row), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(rounded, separators=(",", ":")) + "\n"


def keep(run: Run, record: Path) -> None:
    record.mkdir(parents=True, exist_ok=True)
    for name in "result.json", "config.yaml":
        shutil.copyfile(run.folder / name, record / name)
    (record / "metrics.jsonl").write_text(
        "".join(compact(row) for row in run.metrics() if "eval_return" in row)
    )
    rebuilt = rebuild(run, "", None)
    if run.settings.get("use_cure") and not run.settings["cure_constant_alpha"]:
        (record / "disagreement.json").write_text(compact(disagreement.measure(rebuilt.agent)))
    if run.result["algorithm"].endswith("td3_bc") and run.result["env"].startswith(
        ("hopper", "walker2d")
    ):
        (record / "falls.json").write_text(
            compact(falls.measure(rebuilt.agent, rebuilt.agent.data.task))
        )
    if run.result["algorithm"] == "moba" and run.result["env"].startswith(
        ("halfcheetah", "hopper", "walker2d")
    ):
        (record / "penalties.json").write_text(compact(penalties.measure(rebuilt)))


if __name__ == "__main__":
    for runs in map(Path, sys.argv[1:]):
        finished, left_out = read_runs([runs])
        sys.stderr.writelines(
            f"Left out: {folder}: {reason}\n" for folder, reason in left_out.items()
        )
        for run in finished:
            keep(run, Path(__file__).parent / "records" / runs.name / run.folder.name)
