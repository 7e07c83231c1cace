"""Reads run folders, with no script and no PyTorch."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from offline_tasks.locks import is_held

FORMAT = 2  # the newest that this module reads
FILES = {"status.json", "result.json", "metrics.jsonl", "checkpoint.pt"}
FOLDER = r"-seed\d+-[0-9a-f]{10}"  # how the name of a run folder ends
FIELDS = {
    "algorithm": str,
    "env": str,
    "seed": int,
    "steps": int,
    "dataset_sha256": str,
    "dataset_origin": str,
}


@dataclass
class Run:
    folder: Path
    settings: dict[str, Any]  # config.yaml
    result: dict[str, Any]  # result.json; or the same of an unfinished run, at its last evaluation
    status: str = "finished"

    @property
    def name(self) -> str:
        """The setting `name`, or else the script's file name, which only the folder records."""
        env = re.sub(r"[^\w.+-]", "_", self.result["env"] or "noenv")
        match = re.match(f"(.+)-{re.escape(env)}{FOLDER}", self.folder.name)
        return str(self.settings.get("name") or (match[1] if match else self.result["algorithm"]))

    @property
    def code(self) -> list[str]:
        """The versions of the script that made its updates."""
        versions = [entry["version"] for entry in self.result.get("code", [])]
        return versions or [str(self.result.get("script_sha256"))[:12]]

    @property
    def normalized(self) -> bool:
        return self.result["final_score"] is not None

    @property
    def score(self) -> float:
        return self.result["final_score" if self.normalized else "final_return"]

    def metrics(self) -> list[dict[str, Any]]:
        return read_log(self.folder, whole=self.status == "finished")


def read_log(folder: Path, whole: bool) -> list[dict[str, Any]]:
    """The last line of a log that is not `whole` may be half written, and does not count."""
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    try:
        return [json.loads(line) for line in (lines if whole else lines[:-1]) if line.strip()]
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def status_of(folder: Path) -> str:
    """running, stopped, diverged or finished. A killed run could not say that it has stopped."""
    if (folder / "result.json").exists():
        return "finished"
    try:
        status = json.loads((folder / "status.json").read_bytes())["status"]
    except (OSError, ValueError, KeyError):
        return "stopped"
    if status == "running" and is_held(folder / ".lock"):
        return "running"
    return "diverged" if status == "diverged" else "stopped"


def read_settings(folder: Path) -> dict[str, Any]:
    return yaml.load((folder / "config.yaml").read_bytes(), yaml.CSafeLoader)


def kept_policies(folder: Path) -> dict[int, Path]:
    """By step, with the final one."""
    kept = {int(x.stem): x for x in folder.glob("policies/*.pt2") if x.stem.isdecimal()}
    if (folder / "policy.pt2").exists() and (folder / "result.json").exists():
        kept[json.loads((folder / "result.json").read_bytes())["steps"]] = folder / "policy.pt2"
    return dict(sorted(kept.items()))


def result_so_far(folder: Path, status: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    evaluations = [line for line in read_log(folder, whole=False) if "eval_return" in line]
    last = evaluations[-1] if evaluations else {}
    result = {"env": settings["env"], "seed": settings["seed"], "dataset_origin": "not recorded"}
    result["steps"] = status["code"][0]["after_step"] + settings["max_timesteps"]  # as planned
    result["final_return"] = last.get("eval_return")
    result["final_score"] = last.get("d4rl_normalized_score")
    return result | status


def read_run(folder: Path) -> Run:
    """Finished or not. A ValueError says why the folder cannot be read."""
    status = status_of(folder)
    record = folder / ("result.json" if status == "finished" else "status.json")
    if not record.exists():
        is_run = (folder / "config.yaml").exists() or (folder / "checkpoint.pt").exists()
        older = "unfinished, and of an older format: see tools/upgrade.py"
        raise ValueError(older if is_run else "it is not a run folder")
    file = "config.yaml"
    try:
        settings = read_settings(folder)
        seed, file = settings["seed"], record.name
        result = json.loads(record.read_bytes())
        if result["format"] > FORMAT:
            newer = f"it has format {result['format']}, newer than this tool's {FORMAT}"
            raise NotImplementedError(newer)
        if status != "finished":
            result = result_so_far(folder, result, settings)
        wrong = [key for key, kind in FIELDS.items() if not isinstance(result[key], kind)]
        for key in "final_score", "final_return":
            if not isinstance(result[key], int | float | None):
                wrong.append(key)
            elif not math.isfinite(result[key] or 0):  # the simulator gave no number
                result["final_score"] = result["final_return"] = None
        if wrong:
            raise ValueError(f"{wrong[0]} is {result[wrong[0]]!r}")
        if seed != result["seed"]:
            raise ValueError("its seed is not that of config.yaml")
    except NotImplementedError as error:
        raise ValueError(error) from error
    except (OSError, ValueError, TypeError, LookupError, yaml.YAMLError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ValueError(f"damaged: {file}: {cause}") from error
    return Run(folder, settings, result, status)


def run_folders(path: Path) -> Iterator[Path]:
    seen = set()
    for parent, children, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
        elif FILES.intersection(files) or re.search(f"{FOLDER}$", parent):
            children.clear()
            yield Path(parent)
        seen.add(real)


def read_runs(
    paths: list[Path], objection: Callable[[Run], str] = lambda run: ""
) -> tuple[list[Run], dict[Path, str]]:
    """The runs in or under `paths` that meet no objection, and why each other one is left out."""
    for path in paths:
        if not path.exists():
            sys.exit(f"error: {path} does not exist")
    runs, left_out = [], {}
    folders = {folder.resolve(): folder for path in paths for folder in run_folders(path)}
    for folder in sorted(folders.values()):
        try:
            if re.search(r"\.old\d+$", folder.name):
                raise ValueError("set aside by a restart")
            if why_not := objection(run := read_run(folder)):
                raise ValueError(why_not)
            runs.append(run)
        except ValueError as reason:
            left_out[folder] = str(reason)
    if not runs:
        reasons = "".join(f"\n  {folder}: {reason}" for folder, reason in left_out.items())
        sys.exit(f"error: there is no run to use in {', '.join(map(str, paths))}{reasons}")
    return runs, left_out
