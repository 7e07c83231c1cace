"""Expands a YAML grid into jobs, each checked by its own script."""

import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import yaml

from support.common import suggest
from support.shipped import ROOT, find, import_script

KEYS = "scripts", "configs", "presets", "seeds", "settings"


@dataclass
class Job:
    script: ModuleType
    config: Any  # the script's Config
    command: list[str]
    log: Path


def check_keys(block: Any, known: tuple[str, ...]) -> None:
    if not isinstance(block, dict):
        raise ValueError("a grid, and each of its blocks, must hold `key: value` lines")
    for key in block.keys() - known:
        raise ValueError(f"unknown key {key}{suggest(key, known)} (a script's settings go under `settings`)")
    if not isinstance(block.get("settings") or {}, dict):
        raise ValueError("settings must hold `setting: value` lines")


def read_blocks(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:  # as text, like a config, so that only the setting's type interprets `007` or `no`
        top = import_script(ROOT / "algorithms/td3_bc.py").yaml_text(yaml.compose(file))
    check_keys(top, (*KEYS, "blocks"))
    blocks = top.get("blocks") or [{}]
    if not isinstance(blocks, list):
        raise ValueError("blocks must be a list: begin each with a dash")
    for block in blocks:
        check_keys(block, KEYS)
        yield top | block | {"settings": (top.get("settings") or {}) | (block.get("settings") or {})}


def choices(key: str, value: Any, default: Any = None) -> list[str]:
    """The values that a key takes in turn, as a flag would give them."""
    one_list = isinstance(default, list) and isinstance(value, list) and all(isinstance(x, str) for x in value)
    values = value if isinstance(value, list) and not one_list else [value]
    values = [default if item is None else item for item in values]
    if not values or None in values:
        raise ValueError(f"{key} has no value")
    if any(isinstance(item, dict) or (isinstance(item, list) and not isinstance(default, list)) for item in values):
        raise ValueError(f"{key} must be a value or a list of values")
    return [",".join(map(str, item)) if isinstance(item, list) else str(item) for item in values]


def expand(block: dict[str, Any], beside: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each script with the flags of each of its runs."""

    def files(kind: str, key: str) -> list[Path]:
        return [find(kind, name, beside) for name in choices(key, block.get(key))]

    if "seed" in block["settings"]:
        raise ValueError("seeds go under `seeds`, not under `settings`")
    tasks = [[path] for path in files("config", "configs")] if "configs" in block else [[]]
    presets = files("config", "presets") if block.get("presets") else []
    for script, task in product(files("script", "scripts"), tasks):
        defaults = asdict(import_script(script.resolve()).Config())
        if unknown := [key for key in block["settings"] if key not in defaults]:
            raise ValueError(f"{script.stem} has no setting {unknown[0]}{suggest(unknown[0], defaults)}")
        axes = {key: choices(key, value, defaults[key]) for key, value in block["settings"].items()}
        axes = {"threads": ["1"]} | axes | ({"seed": choices("seeds", block["seeds"])} if "seeds" in block else {})
        configs = [f"--config={path}" for path in task + presets]
        for values in product(*axes.values()):
            yield script, configs + [f"--{key}={value}" for key, value in zip(axes, values, strict=True)]


def read_jobs(path: Path, overrides: list[str], python: list[str]) -> list[Job]:
    """The grid's runs, each once. Seeds come last, so that an unfinished sweep has a little of everything."""
    jobs: dict[Path, Job] = {}
    for block in read_blocks(path):
        for file, flags in expand(block, path.parent):
            script, arguments = import_script(file.resolve()), [str(file), *flags, *overrides]
            try:
                config = script.parse_config(arguments[1:])
            except SystemExit as refusal:
                sys.exit(f"{refusal}\nNothing was started. That run is: {shlex.join(arguments)}")
            if config.existing == "restart":
                raise ValueError("existing: restart would start a requeued run again; move the old runs away instead")
            folder = script.run_folder(config, str(file.resolve()), config.dataset, config.load_model)
            log = folder.parent / "logs" / f"{folder.name}.log"
            jobs.setdefault(log, Job(script, config, [*python, *arguments], log))
    return sorted(jobs.values(), key=lambda job: job.config.seed)


def unfinished(jobs: list[Job]) -> list[Job]:
    """Those without a result. In doubt a job is kept: its script then prints the result, or says what is wrong."""

    @cache
    def data_digest(env: str, env_package: str, dataset: str) -> str:
        script = jobs[0].script
        config = replace(jobs[0].config, env=env, env_package=env_package, dataset=dataset, n_episodes=1)
        return script.load_data(config, script.make_envs(config), "cpu").sha256

    def finished(script: ModuleType, config: Any) -> bool:
        folder = script.run_folder(config)  # all of the name but the digest, for which the data must be loaded
        if config.load_model or not any(folder.parent.glob(f"{folder.name.rpartition('-')[0]}-*/result.json")):
            return False
        try:
            folder = script.run_folder(config, data_digest(config.env, config.env_package, config.dataset))
            result = script.read_record(folder / "result.json")
        except SystemExit:
            return False
        return result.get("script_sha256") == script.SCRIPT_SHA256 or config.existing == "resume"

    return [job for job in jobs if not finished(job.script, job.config)]
