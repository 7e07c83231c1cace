"""Sorts runs into tasks and methods, so that the runs in one cell differ in their seeds alone."""

import hashlib
import json
import math
import re
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from support.runs import FOLDER, Run, read_run

# Settings that do not say what a run is. The data is told by its hash.
INCIDENTAL = {"seed", "env", "dataset", "checkpoints_path", "model_cache", "name", "existing"}
INCIDENTAL |= {"device", "threads", "compile", "track", "project", "group"}
INCIDENTAL |= {"log_freq", "checkpoint_seconds", "keep_policies", "min_explained"}
OWN_DATA = "the task's own"
ABSENT = "unset"

Task = tuple[str, str]  # the environment, and the data's hash
Traits = dict[str, str]


def number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", text) else None


def by_value(label: str) -> list[tuple[float, str]]:
    """An order in which alpha=3 comes before alpha=10."""
    words = [(number(word), word) for word in re.split("[ =]", label)]
    return [(math.inf if value is None else value, word) for value, word in words]


@dataclass
class Comparison:
    # By the task's label and the method's.
    cells: dict[tuple[str, str], list[Run]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # Folders whose seed another one has in the same cell.
    repeats: dict[Path, str] = field(default_factory=dict)
    # By the method's label: its runs' name, and its value of each setting that varies.
    variants: dict[str, tuple[str, Traits]] = field(default_factory=dict)

    @property
    def tasks(self) -> list[str]:
        return sorted({task for task, _ in self.cells})

    @property
    def methods(self) -> list[str]:
        return sorted({method for _, method in self.cells}, key=by_value)


def task_of(run: Run) -> Task:
    return run.result["env"], run.result["dataset_sha256"]


def has_own_data(run: Run) -> bool:
    return run.result["dataset_origin"] == OWN_DATA and not run.settings.get("dataset")


def task_labels(runs: list[Run]) -> dict[Task, str]:
    """The environment's name, and what sets the data apart if it is not the task's own."""
    examples = {task_of(run): run for run in sorted(runs, key=has_own_data)}
    labels = {}
    for task, run in examples.items():
        kind = "stand-in " if run.result["dataset_origin"].startswith("stand-in") else ""
        file = Path(run.settings.get("dataset") or "").name or "unverified data"
        labels[task] = task[0] if has_own_data(run) else f"{task[0]} ({kind}{file})"
    counts = Counter(labels.values())
    return {task: f"{x} #{task[1][:8]}" if counts[x] > 1 else x for task, x in labels.items()}


def parent_of(run: Run, any_version: bool) -> str:
    """The run that `load_model` named, in words that are the same for all its seeds."""
    path = Path(run.settings["load_model"]).expanduser()
    path = path.parent if path.suffix == ".pt" else path
    for folder in path, run.folder.parent / path.name:
        with suppress(ValueError, RecursionError):
            parent = read_run(folder)
            known = traits(parent, any_version) | {"data": parent.result["dataset_sha256"]}
            known = known if task_of(parent) != task_of(run) else known | {"data": ""}
            digest = hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()
            return f"{parent.name}#{digest[:6]}"
    return re.sub(FOLDER, "", run.settings["load_model"])


def traits(run: Run, any_version: bool) -> Traits:
    found = {key: value for key, value in run.settings.items() if key not in INCIDENTAL}
    found |= {"algorithm": run.result["algorithm"]}
    if found.get("load_model"):
        found["load_model"] = parent_of(run, any_version)
    if run.result["steps"] != run.settings.get("max_timesteps"):
        found["steps"] = run.result["steps"]
    if not any_version:
        found["script"] = "+".join(version[:8] for version in run.code)
    return {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in found.items()
    }


def differing(group: list[Traits]) -> set[str]:
    return {
        key for key in set().union(*group) if len({member.get(key, ABSENT) for member in group}) > 1
    }


def method_labels(
    name: str, runs: list[Run], described: list[Traits], notes: list[str]
) -> tuple[list[str], list[str]]:
    """The runs' name with each varying setting that is not at its usual value; and those keys."""
    by_task = defaultdict(list)
    for run, found in zip(runs, described, strict=True):
        by_task[task_of(run)].append(found)
    keys = sorted(set().union(*map(differing, by_task.values())))
    variants = [tuple(f"{key}={found.get(key, ABSENT)}" for key in keys) for found in described]
    counts = Counter(pair for variant in set(variants) for pair in variant)
    usual = sorted(pair for pair, count in counts.items() if 2 * count > len(set(variants)))
    if usual:
        notes.append(f"Unless its label says otherwise, {name} has {', '.join(usual)}.")
    if between := sorted(differing(described).difference(keys)):
        notes.append(f"Between tasks, {name} differs in {', '.join(between)}.")
    if "script" in keys:
        notes.append(
            f"{name} ran with different versions of its script; --any_script_version pools them."
        )
    return [" ".join([name, *(x for x in variant if x not in usual)]) for variant in variants], keys


def cautions(run: Run) -> list[str]:
    notes = []
    if len(run.code) > 1:
        steps = ", ".join(f"{entry['after_step']:,}" for entry in run.result["code"][1:])
        notes.append(f"The code of {run.folder.name} changed during it, after update {steps}.")
    if step := run.result.get("runaway_q_step"):
        notes.append(f"Q ran away in {run.folder.name}, by update {step:,}.")
    if run.status == "diverged":
        notes.append(f"{run.folder.name} turned non-finite by update {run.result['step']:,}.")
    return notes


def unlike(task: str, runs: list[Run]) -> list[str]:
    """What differs among a task's runs beyond their settings."""
    facts = {
        "precision": [run.result.get("precision") for run in runs],
        "the environment's code": [run.result.get("env_code") for run in runs],
        "MuJoCo's version": [run.result.get("versions", {}).get("mujoco") for run in runs],
    }
    notes = []
    for what, values in facts.items():
        if len(counts := Counter(filter(None, values))) > 1:
            listed = ", ".join(f"{value} ({count})" for value, count in sorted(counts.items()))
            notes.append(f"The runs on {task} differ in {what}: {listed}.")
    return notes


def compare(runs: list[Run], any_version: bool = False) -> Comparison:
    comparison, tasks, by_name = Comparison(), task_labels(runs), defaultdict(list)
    for run in sorted(runs, key=lambda run: run.status != "finished"):  # so a copy is the repeat
        by_name[run.name].append(run)
    taken: set[str] = set()
    for name, group in sorted(by_name.items()):
        described = [traits(run, any_version) for run in group]
        labels, keys = method_labels(name, group, described, comparison.notes)
        labels = [f"{label} (as named)" if label in taken else label for label in labels]
        taken.update(labels)
        for run, label, found in zip(group, labels, described, strict=True):
            comparison.variants[label] = name, {key: found.get(key, ABSENT) for key in keys}
            cell = comparison.cells.setdefault((tasks[task_of(run)], label), [])
            if twins := [other for other in cell if other.result["seed"] == run.result["seed"]]:
                comparison.repeats[run.folder] = f"it repeats {twins[0].folder}"
            else:
                cell.append(run)
                comparison.notes += cautions(run)
    for task in comparison.tasks:
        comparison.notes += unlike(task, [run for run in runs if tasks[task_of(run)] == task])
    return comparison
