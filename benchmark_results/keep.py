"""Copies finished runs into records/, with only what tools/report.py and tools/plot.py read.

    python benchmark_results/keep.py runs/precision

A record is a run's result, its settings, and the lines of its metrics that hold an evaluation, to four digits.
"""

import json
import shutil
import sys
from pathlib import Path


def keep(run: Path, record: Path) -> None:
    record.mkdir(parents=True, exist_ok=True)
    for name in "result.json", "config.yaml":
        shutil.copyfile(run / name, record / name)
    lines = (run / "metrics.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_float=lambda text: float(f"{float(text):.4g}")) for line in lines]
    evaluations = [json.dumps(row, separators=(",", ":")) + "\n" for row in rows if "eval_return" in row]
    (record / "metrics.jsonl").write_text("".join(evaluations))


if __name__ == "__main__":
    for runs in map(Path, sys.argv[1:]):
        for result in runs.glob("*/result.json"):
            keep(result.parent, Path(__file__).parent / "records" / runs.name / result.parent.name)
