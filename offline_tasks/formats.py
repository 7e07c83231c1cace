"""Other projects' files of arrays, as the arrays of D4RL's layout.

What is wrong with one raises a ValueError.
"""

import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

Arrays = dict[str, np.ndarray]

ALIASES = {  # the names under which a file may hold each array; the first that it has is taken
    "observations": ("observations", "observation", "obs", "states", "state"),
    "actions": ("actions", "action"),
    "rewards": ("rewards", "reward"),
    "terminals": ("terminals", "terminal", "terminations", "terminated", "dones", "done"),
    "next_observations": (
        *("next_observations", "next_observation", "next_obs"),
        *("next_states", "next_state"),
    ),
    "timeouts": ("timeouts", "timeout", "truncations", "truncated"),
}
EPISODE_IDS = "episode_id", "episode_ids", "episode"


def open_arrays(path: Path) -> Any:
    """An HDF5 or .npz file, whose arrays are read when they are asked for."""
    with path.open("rb") as raw:
        if h5py.is_hdf5(path):
            return h5py.File(path, locking=False)
        if not zipfile.is_zipfile(raw):  # NumPy would take any other file for a pickle
            raise ValueError("it is not a whole .npz file, nor an HDF5 file")
    return np.load(path, allow_pickle=False)


def array_names(file: Any) -> list[str]:
    if not isinstance(file, h5py.File):
        return list(file)
    names: list[str] = []
    file.visit(names.append)
    return [name for name in names if isinstance(file[name], h5py.Dataset)]


def read_array(file: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(file[name])
    except ValueError as error:
        raise ValueError(f"{name} must be a plain array of numbers: {error}") from error


def usual_names(names: list[str]) -> dict[str, list[str]]:
    """For each role that one of `names` is known to fill, that name."""
    spelled = {name.lower(): name for name in names}
    roles = ALIASES | {"episode": EPISODE_IDS}
    found = {role: [spelled[x] for x in known if x in spelled] for role, known in roles.items()}
    return {role: candidates[:1] for role, candidates in found.items() if candidates}


def gather(file: Any, chosen: dict[str, list[str]]) -> Arrays:
    """Each role's arrays, side by side. No other is read, so one of Python objects does no harm."""
    for role, flag in (
        ("observations", "observations"),
        ("actions", "actions"),
        ("rewards", "reward"),
    ):
        if role not in chosen:
            usual = " or ".join(ALIASES[role])
            raise ValueError(f"it has no array named {usual}; --{flag} gives another name")
    rows = len(np.atleast_1d(read_array(file, chosen["observations"][0])))
    source = {}
    for role, names in chosen.items():
        if role in ALIASES:
            source[role] = np.hstack([numbers(read_array(file, x), x, rows) for x in names])
            continue
        source[role] = values = read_array(file, names[0]).ravel()
        if len(values) != rows:
            raise ValueError(f"{names[0]} must have one entry for each of the {rows} rows")
        if values.dtype.kind == "f" or role == "time":
            numbers(values, names[0], rows)
    return source


def numbers(array: np.ndarray, name: str, rows: int) -> np.ndarray:
    """As finite float32, [rows, columns]."""
    if not rows:
        raise ValueError("it has no rows")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    if array.shape[:1] != (rows,):
        raise ValueError(f"{name} has shape {array.shape}, but there are {rows} observations")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False).reshape(rows, -1)
    if not (finite := np.isfinite(array).all(1)).all():
        raise ValueError(f"{name} has NaN or infinity in row {finite.argmin()}")
    return array


def from_transitions(source: Arrays) -> Arrays:
    """Checked. Observations and actions become [rows, size], and the others [rows]."""
    rows = len(source["observations"])
    arrays = {key: numbers(np.asarray(source[key]), key, rows) for key in ALIASES if key in source}
    for key, array in arrays.items():
        width = arrays["observations"].shape[1] if key == "next_observations" else 1
        if key not in ("observations", "actions") and array.shape[1] != width:
            raise ValueError(f"{key} has {array.shape[1]} columns, not {width}")
    flags = {key: arrays[key][:, 0] != 0 for key in ("terminals", "timeouts") if key in arrays}
    return (
        {"terminals": np.zeros(rows, bool)} | arrays | flags | {"rewards": arrays["rewards"][:, 0]}
    )


def from_episodes(episodes: dict[Any, Arrays]) -> Arrays:
    """One after another. An episode's last row is a timeout unless it is a terminal."""
    parts: list[Arrays] = []
    for name, episode in episodes.items():
        try:
            parts.append(part := from_transitions(episode))
            if any(array.shape[1:] != parts[0][key].shape[1:] for key, array in part.items()):
                raise ValueError("its observations or actions differ in size from the first's")
        except ValueError as error:
            raise ValueError(f"episode {name}: {error}") from error
        part["timeouts"] = np.r_[np.zeros(len(part["rewards"]) - 1, bool), ~part["terminals"][-1]]
    if not parts:
        raise ValueError("it has no episodes")
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def from_d3rlpy2(file: Any) -> Arrays:
    """It numbers each episode's arrays, and again the parts of an observation that is a tuple."""
    episodes = {}
    for i in range(int(read_array(file, "num_episodes"))):
        episode = {key: read_array(file, f"{key}_{i}") for key in ("actions", "rewards")}
        parts = [f"observations_{i}"] if f"observations_{i}" in file else []
        while (name := f"observations_{i}_{len(parts)}") in file:
            parts.append(name)
        rows = len(episode["rewards"])
        episode["observations"] = np.hstack([numbers(read_array(file, x), x, rows) for x in parts])
        episode["terminals"] = (np.arange(rows) == rows - 1) & bool(file[f"terminated_{i}"][()])
        episodes[i] = episode
    return from_episodes(episodes)


def neorl_ends(source: Arrays) -> np.ndarray:
    """From `index`, the rows at which episodes start."""
    index, ends = source["index"].ravel(), np.zeros(len(source["rewards"]), bool)
    if (wrong := ~((index >= 0) & (index <= len(ends)) & (index % 1 == 0))).any():
        raise ValueError(f"index has {index[wrong][0]}, which is not one of its {len(ends)} rows")
    ends[index.astype(int) - 1] = ends[-1] = True
    return ends


def from_neorl(source: Arrays, healthy_bounds: tuple[np.ndarray, np.ndarray]) -> Arrays:
    """A robot's `done` is a fall or a time limit, and the state that it ends in tells which."""
    arrays, (low, high) = from_transitions(source), healthy_bounds
    following = arrays["next_observations"]
    if (size := following.shape[1]) != len(low):
        raise ValueError(f"its observations have size {size}, but the task's have {len(low)}")
    ends = arrays["terminals"] | neorl_ends(source)
    fell = ends & ~((low < following) & (following < high)).all(1)
    return arrays | {"terminals": fell, "timeouts": ends & ~fell}
