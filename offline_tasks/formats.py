"""Other projects' dataset formats, as the arrays of D4RL's layout.

What is wrong with one raises a ValueError.
"""

import zipfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

Arrays = dict[str, np.ndarray]

ALIASES = {  # the names under which a file may hold each array; the first that it has is taken
    "observations": ("observations", "obs", "states"),
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward"),
    "terminals": ("terminals", "terminations", "terminated", "dones", "done"),
    "next_observations": ("next_observations", "next_observation", "next_obs", "next_states"),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated"),
}
OPTIONAL = "next_observations", "timeouts"
EPISODE_IDS = "episode_id", "episode_ids", "episode"
KNOWN = {"index", *EPISODE_IDS}.union(*ALIASES.values())


def read_npz(path: Path) -> Arrays:
    """The arrays that mean something here.

    No other is read, so one of Python objects does no harm.
    """
    with path.open("rb") as raw:
        if not zipfile.is_zipfile(raw):  # NumPy would take any other file for a pickle
            raise ValueError("it is not a whole .npz file")
    arrays = {}
    with np.load(path, allow_pickle=False) as file:
        for name in KNOWN.intersection(file):
            try:
                arrays[name] = file[name]
            except ValueError as error:
                raise ValueError(f"{name} must be a plain array of numbers: {error}") from error
    return arrays


def read_hdf5(path: Path) -> Arrays:
    """The top-level arrays that mean something here."""
    with h5py.File(path) as file:
        return {name: file[name][()] for name in KNOWN.intersection(file)}


def all_names(path: Path) -> list[str]:
    with h5py.File(path) if h5py.is_hdf5(path) else np.load(path, allow_pickle=False) as file:
        return list(file)


def source_names(source: Arrays) -> dict[str, str]:
    """For each of D4RL's keys, the name that `source` has for it."""
    found = {
        key: name for key, names in ALIASES.items() for name in reversed(names) if name in source
    }
    if missing := [key for key in ALIASES if key not in found and key not in OPTIONAL]:
        raise ValueError(f"it has no array named {' or '.join(ALIASES[missing[0]])}")
    return found


def from_transitions(source: Arrays) -> Arrays:
    """Arrays with one row a step, checked.

    Observations and actions become [rows, size], the others [rows].
    """
    names, arrays = source_names(source), {}
    rows = len(np.atleast_1d(source[names["observations"]]))
    if not rows:
        raise ValueError("it has no rows")
    for key, name in names.items():
        array = source[name]
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold numbers, not {array.dtype}")
        if array.shape[:1] != (rows,):
            raise ValueError(
                f"{name} has shape {array.shape}, but {names['observations']} has {rows} rows"
            )
        with np.errstate(over="ignore"):
            array = array.astype(np.float32).reshape(rows, -1)
        if not (finite := np.isfinite(array).all(1)).all():
            raise ValueError(f"{name} has NaN or infinity in row {finite.argmin()}")
        arrays[key] = array
        width = arrays["observations"].shape[1] if key == "next_observations" else 1
        if key not in ("observations", "actions") and array.shape[1] != width:
            raise ValueError(f"{name} has {array.shape[1]} columns, not {width}")
    flags = {key: arrays[key][:, 0] != 0 for key in ("terminals", "timeouts") if key in arrays}
    if "timeouts" in flags and names["terminals"].startswith("done"):  # which covers both endings
        flags["terminals"] &= ~flags["timeouts"]
    if "timeouts" not in flags and (found := [name for name in EPISODE_IDS if name in source]):
        ids = source[found[0]].ravel()
        if len(ids) != rows:
            raise ValueError(f"{found[0]} must have one entry for each of the {rows} rows")
        flags["timeouts"] = np.r_[ids[1:] != ids[:-1], True] & ~flags["terminals"]
    return arrays | flags | {"rewards": arrays["rewards"][:, 0]}


def from_neorl(source: Arrays, healthy_bounds: tuple[np.ndarray, np.ndarray]) -> Arrays:
    """NeoRL's `done` does not tell a fall from a time limit, so the state that an episode ends in
    decides."""
    if missing := [name for name in ("next_obs", "index") if name not in source]:
        raise ValueError(f"it has no array named {missing[0]}")
    arrays, (low, high) = from_transitions(source), healthy_bounds
    following = arrays["next_observations"]
    ends = arrays["terminals"]
    index = source["index"].ravel()
    if following.shape[1] != len(low):
        raise ValueError(
            f"its observations have size {following.shape[1]}, but the task's have {len(low)}"
        )
    if not ((index >= 0) & (index <= len(ends)) & (index % 1 == 0)).all():
        raise ValueError(
            f"index must hold the rows at which episodes start, between 0 and {len(ends)}"
        )
    ends[index.astype(int) - 1] = ends[-1] = True
    fell = ends & ~((low < following) & (following < high)).all(1)
    return arrays | {"terminals": fell, "timeouts": ends & ~fell}


def from_minari(dataset: Any) -> Arrays:
    """A `minari.MinariDataset`. Its episodes hold one more observation than actions."""
    for what, space in (
        ("observations", dataset.observation_space),
        ("actions", dataset.action_space),
    ):
        if not isinstance(space, gym.spaces.Box):
            raise ValueError(f"it has {type(space).__name__} {what}; only Box works")
    columns: dict[str, list[np.ndarray]] = {key: [] for key in ALIASES}
    for episode in dataset.iterate_episodes():
        terminals = np.asarray(episode.terminations, bool)
        last = np.arange(len(terminals)) == len(terminals) - 1
        columns["observations"].append(episode.observations[:-1])
        columns["next_observations"].append(episode.observations[1:])
        columns["actions"].append(episode.actions)
        columns["rewards"].append(episode.rewards)
        columns["terminals"].append(terminals)
        columns["timeouts"].append(last & ~terminals)
    if not columns["rewards"]:
        raise ValueError("it has no episodes")
    return from_transitions({key: np.concatenate(parts) for key, parts in columns.items()})
