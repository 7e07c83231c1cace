"""Reads a Minari dataset, and works out the flags that evaluate where it was recorded."""

import importlib
import json
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from offline_tasks import formats
from offline_tasks.recorded import entry_names, flatten
from support.common import blame, make_env
from support.sources.steps import Steps

HARMLESS_WRAPPERS = "RecordEpisodeStatistics", "DataCollector"


def load(source: str) -> Any:
    """From its folder, or by the id of one that is already downloaded."""
    minari = importlib.import_module("minari")
    folder = Path(source).expanduser()
    folder = folder / "data" if (folder / "data").is_dir() else folder
    if (folder / "metadata.json").exists():
        return minari.MinariDataset(folder)
    if source not in minari.list_local_datasets():
        what = "it is no file, Minari folder or local Minari id"
        raise ValueError(f"{what}; `minari download {source}` gets one")
    return minari.load_dataset(source)


def arrays(dataset: Any) -> formats.Arrays:
    """Its episodes hold one more observation than actions."""
    if not isinstance(dataset.action_space, gym.spaces.Box):
        raise ValueError(f"it has {type(dataset.action_space).__name__} actions; only Box works")
    episodes = {}
    for episode in dataset.iterate_episodes():
        terminals = np.asarray(episode.terminations, bool)
        try:
            states = flatten(dataset.observation_space, episode.observations, (len(terminals) + 1,))
        except ValueError as error:
            raise ValueError(f"episode {episode.id}: {error}") from error
        steps = {"observations": states[:-1], "next_observations": states[1:]}
        steps |= {"actions": episode.actions, "rewards": episode.rewards, "terminals": terminals}
        episodes[episode.id] = steps
    return formats.from_episodes(episodes)


def env_flags(dataset: Any, converted: formats.Arrays) -> list[str]:
    """An error says why the environment cannot be rebuilt."""
    metadata = dataset.storage.metadata
    if not (recorded := metadata.get("eval_env_spec") or metadata.get("env_spec")):
        raise ValueError("the dataset names none")
    spec = json.loads(recorded)
    name, module = spec["id"], spec["entry_point"].partition(":")[0]
    for wrapper in spec.get("additional_wrappers") or []:
        if wrapper["name"] not in HARMLESS_WRAPPERS:
            raise ValueError(f"{name} was recorded inside the wrapper {wrapper['name']}")
    if not spec.get("max_episode_steps"):
        raise ValueError(f"{name} was recorded with no step limit")
    # Only what an installed package registers is made: the file chooses no function to call.
    importlib.import_module(module)
    if name not in gym.registry:
        raise ValueError(f"importing {module} does not register {name}")
    stock = gym.registry[name]
    if isinstance(stock.entry_point, str) and stock.entry_point != spec["entry_point"]:
        raise ValueError(f"{name} is now {stock.entry_point}, not {spec['entry_point']}")

    kwargs = {
        key: value
        for key, value in spec["kwargs"].items()
        if key != "render_mode" and (key not in stock.kwargs or stock.kwargs[key] != value)
    }
    name = name if module.startswith("gymnasium.") else f"{module}:{name}"
    references = [metadata.get(key) for key in ("ref_min_score", "ref_max_score")]
    scored = None not in references
    if scored or not isinstance(dataset.observation_space, gym.spaces.Box):
        kwargs = {
            "env": name,
            "kwargs": kwargs,
            "reference_returns": references if scored else None,
        }
        name = "recorded-v0"
    if name == "recorded-v0" or spec["max_episode_steps"] != stock.max_episode_steps:
        kwargs["max_episode_steps"] = spec["max_episode_steps"]
    with make_env(name, "offline_tasks", **kwargs) as env:
        for key, space in ("observations", env.observation_space), ("actions", env.action_space):
            if gym.spaces.flatdim(space) != converted[key].shape[1]:
                raise ValueError(f"{spec['id']} has {key} of another size than the data's")
    return ["--env", name, *(["--env_kwargs", json.dumps(kwargs)] if kwargs else [])]


def read(source: str) -> Steps:
    with blame(f"{source} is no file, and cannot be read as a Minari dataset", extra="minari"):
        dataset = load(source)
    steps = Steps(arrays(dataset), f"Minari dataset {dataset.id}")
    if isinstance(dataset.observation_space, gym.spaces.Dict):
        steps.columns = {"observations": entry_names(dataset.observation_space)}
    try:
        steps.env_flags = env_flags(dataset, steps.arrays)
    except Exception as error:  # another package's, so of any kind
        print(f"note: its environment cannot be rebuilt, so runs will have no score: {error}")
    return steps
