"""Reads run folders, with no script and no PyTorch."""

import json
import math
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import yaml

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
    """A finished run."""

    folder: Path
    settings: dict[str, Any]  # config.yaml
    result: dict[str, Any]  # result.json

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
        return [
            json.loads(line)
            for line in (self.folder / "metrics.jsonl").read_bytes().splitlines()
            if line.strip()
        ]


def status_of(folder: Path) -> str:
    """running, stopped, diverged or finished. A killed run could not say that it has stopped."""
    if (folder / "result.json").exists():
        return "finished"
    try:
        status = json.loads((folder / "status.json").read_bytes())["status"]
        if status == "running":
            filelock.FileLock(folder / ".lock", timeout=0).acquire().lock.release()
    except filelock.Timeout:
        return "running"
    except (OSError, ValueError, KeyError):
        return "stopped"
    return "diverged" if status == "diverged" else "stopped"


def read_settings(folder: Path) -> dict[str, Any]:
    return yaml.load((folder / "config.yaml").read_bytes(), yaml.CSafeLoader)


def read_run(folder: Path) -> Run:
    """A ValueError says why the folder holds no finished run."""
    if not (folder / "result.json").exists():
        is_run = (folder / "config.yaml").exists() or (folder / "checkpoint.pt").exists()
        raise ValueError(f"unfinished: {status_of(folder)}" if is_run else "it is not a run folder")
    file = "result.json"
    try:
        result = json.loads((folder / file).read_bytes())
        if result["format"] > FORMAT:
            raise NotImplementedError(
                f"it has format {result['format']}, newer than this tool's {FORMAT}"
            )
        wrong = [key for key, kind in FIELDS.items() if not isinstance(result[key], kind)]
        wrong += [
            key for key in ("final_score", "final_return") if not math.isfinite(result[key] or 0)
        ]
        wrong += [
            key
            for key in ("final_score", "final_return")
            if not isinstance(result[key], int | float | None)
        ]
        if wrong:
            raise ValueError(f"{wrong[0]} is {result[wrong[0]]!r}")
        file = "config.yaml"
        settings = read_settings(folder)
        if settings["seed"] != result["seed"]:
            raise ValueError("its seed is not the result's")
    except NotImplementedError as error:
        raise ValueError(error) from error
    except (OSError, ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ValueError(f"damaged: {file}: {cause}") from error
    return Run(folder, settings, result)


def run_folders(path: Path) -> Iterator[Path]:
    seen = set()
    for parent, children, files in os.walk(path, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            children.clear()
        elif FILES.intersection(files) or re.search(f"{FOLDER}$", parent):
            children.clear()
            yield Path(parent)
        seen.add(real)


def read_runs(paths: list[Path]) -> tuple[list[Run], dict[Path, str]]:
    """The scored runs in or under `paths`, and why each other run folder is left out."""
    for path in paths:
        if not path.exists():
            sys.exit(f"error: {path} does not exist")
    runs, left_out = [], {}
    for folder in sorted(
        {folder.resolve(): folder for path in paths for folder in run_folders(path)}.values()
    ):
        try:
            if re.search(r"\.old\d+$", folder.name):
                raise ValueError("set aside by a restart")
            if (run := read_run(folder)).result["final_return"] is None:
                raise ValueError("it has no evaluations")
            runs.append(run)
        except ValueError as reason:
            left_out[folder] = str(reason)
    if not runs:
        reasons = "".join(f"\n  {folder}: {reason}" for folder, reason in left_out.items())
        sys.exit(
            f"error: there is no finished, evaluated run in {', '.join(map(str, paths))}{reasons}"
        )
    return runs, left_out
