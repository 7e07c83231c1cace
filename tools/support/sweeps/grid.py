"""Expands a YAML grid into jobs, each checked by its own script."""

import shlex
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice, product
from pathlib import Path
from typing import Any

import yaml

from support.common import suggest
from support.opened import import_script, read_record
from support.shipped import find

KEYS = "scripts", "configs", "presets", "seeds", "settings"
MOST_ALIASES, MOST_RUNS = 20, 10_000  # in a grid
DATA_SETTINGS = "env", "env_kwargs", "env_package", "dataset", "action_low", "action_high"


@dataclass
class Job:
    script: Any
    config: Any  # the script's Config
    command: list[str]
    log: Path


def check_keys(block: Any, known: tuple[str, ...]) -> None:
    if not isinstance(block, dict):
        raise ValueError("a grid, and each of its blocks, must hold `key: value` lines")
    for key in block.keys() - known:
        raise ValueError(
            f"unknown key {key}{suggest(key, known)} (a script's settings go under `settings`)"
        )
    if not isinstance(block.get("settings") or {}, dict):
        raise ValueError("settings must hold `setting: value` lines")


def as_text(node: yaml.Node | None) -> Any:
    """A YAML tree with its scalars as text, so that only a setting's type reads `007` or `no`."""
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [as_text(item) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    tree = {}
    for key, value in node.value:
        if key.value in tree:
            raise ValueError(f"{key.value} appears twice")
        tree[key.value] = as_text(value)
        if key.value == "env_kwargs" and tree[key.value] is not None:  # YAML types what it holds
            options = value.value if isinstance(value, yaml.SequenceNode) else [value]
            tree[key.value] = [yaml.serialize(option).strip() for option in options]
    return tree


def read_blocks(path: Path) -> Iterator[dict[str, Any]]:
    if sum(isinstance(x, yaml.AliasToken) for x in yaml.scan(path.read_bytes())) > MOST_ALIASES:
        raise ValueError(f"it has over {MOST_ALIASES} aliases")
    top = as_text(yaml.compose(path.read_bytes()))
    check_keys(top, (*KEYS, "blocks"))
    blocks = top.get("blocks") or [{}]
    if not isinstance(blocks, list):
        raise ValueError("blocks must be a list: begin each with a dash")
    for block in blocks:
        check_keys(block, KEYS)
        settings = (top.get("settings") or {}) | (block.get("settings") or {})
        yield from split_by_dataset(top | block | {"settings": settings})


def split_by_dataset(block: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Where `configs` holds `config: dataset` lines, each is a block of its own."""
    configs, settings = block.get("configs"), block["settings"]
    if not configs or not isinstance(configs, dict):
        yield block
    elif "dataset" in settings:
        raise ValueError("a dataset goes under `configs` or under `settings`, but not both")
    else:
        for config, dataset in configs.items():
            yield block | {"configs": config, "settings": settings | {"dataset": dataset}}


def choices(key: str, value: Any, default: Any = None) -> list[str]:
    """The values that a key takes in turn, as a flag would give them."""
    one_list = (
        isinstance(default, list)
        and isinstance(value, list)
        and all(isinstance(x, str) for x in value)
    )
    values = value if isinstance(value, list) and not one_list else [value]
    default = str(default) if isinstance(default, dict) else default
    values = [default if item is None else item for item in values]
    if not values or None in values:
        raise ValueError(f"{key} has no value")
    if any(
        isinstance(item, dict) or (isinstance(item, list) and not isinstance(default, list))
        for item in values
    ):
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
            raise ValueError(
                f"{script.stem} has no setting {unknown[0]}{suggest(unknown[0], defaults)}"
            )
        axes = {key: choices(key, value, defaults[key]) for key, value in block["settings"].items()}
        axes = (
            {"threads": ["1"]}
            | axes
            | ({"seed": choices("seeds", block["seeds"])} if "seeds" in block else {})
        )
        configs = [f"--config={path}" for path in task + presets]
        for values in product(*axes.values()):
            yield (
                script,
                configs + [f"--{key}={value}" for key, value in zip(axes, values, strict=True)],
            )


def read_jobs(path: Path, overrides: list[str], python: list[str]) -> list[Job]:
    """The grid's runs, each once.

    Seeds come last, so that an unfinished sweep has a little of everything.
    """
    jobs: dict[Path, Job] = {}
    runs = (run for block in read_blocks(path) for run in expand(block, path.parent))
    if len(listed := list(islice(runs, MOST_RUNS + 1))) > MOST_RUNS:
        raise ValueError(f"it has over {MOST_RUNS:,} runs")
    for file, flags in listed:
        script, arguments = import_script(file.resolve()), [str(file), *flags, *overrides]
        try:
            config = script.parse_config(arguments[1:])
        except SystemExit as refusal:
            sys.exit(f"{refusal}\nNothing was started. That run is: {shlex.join(arguments)}")
        if config.existing == "restart":
            raise ValueError(
                "existing: restart would start a requeued run again; move the old away"
            )
        paths = str(file.resolve()), config.dataset, config.load_model
        folder = script.run_folder(config, script.identify(config, *paths))
        log = folder.parent / "logs" / f"{folder.name}.log"
        jobs.setdefault(log, Job(script, config, [*python, *arguments], log))
    return sorted(jobs.values(), key=lambda job: job.config.seed)


def check_environments(jobs: list[Job]) -> None:
    distinct = {(x.config.env, x.config.env_package, str(x.config.env_kwargs)): x for x in jobs}
    for job in distinct.values():
        try:
            if job.config.env:
                job.script.make_env(job.config).close()
        except SystemExit as refusal:
            sys.exit(f"{refusal}\nNothing was started. That run is: {shlex.join(job.command)}")


def unfinished(jobs: list[Job]) -> list[Job]:
    """Those without a result.

    In doubt a job is kept: its script then prints the result, or says what is wrong.
    """

    hashes: dict[str, str] = {}

    def finished(script: Any, config: Any) -> bool:
        folder = script.run_folder(config, "0" * 64)  # right but for the digest, which needs data
        if config.load_model or not any(folder.parent.glob(f"{folder.name[:-10]}*/result.json")):
            return False
        data = repr([getattr(config, key) for key in DATA_SETTINGS])
        try:
            if data not in hashes:
                hashes[data] = script.load_data(replace(config, device="cpu")).sha256
            folder = script.run_folder(config, script.identify(config, hashes[data]))
            result = read_record(folder / "result.json")
        except (SystemExit, ValueError):
            return False
        is_upgraded = "code" in result
        return is_upgraded and (
            config.existing == "resume" or result["code"][-1]["version"] == script.CODE
        )

    return [job for job in jobs if not finished(job.script, job.config)]
