"""What a notebook or a program of your own can call: opening a run, and writing a dataset.

    from adaptive_offline_rl.tools.notebook import open_run

    run = open_run("runs/<run>")
    run.settings, run.log, run.act(observations), run.q(observations), run.u(observations)

It runs the folder's copy of its script, which is a program: open only runs that you trust.
"""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent))  # as for a tool that is run by its path

import numpy as np
from support.opened import OpenRun
from support.sources.array_source import settle_outliers
from support.sources.steps import Steps

from offline_tasks.formats import from_episodes


def open_run(folder: str | Path, dataset: str | Path | None = None) -> OpenRun:
    """As of its last checkpoint. `dataset` says where its data is, if that is needed and moved."""
    try:
        return OpenRun(Path(folder).expanduser(), dataset=Path(dataset) if dataset else None)
    except SystemExit as refusal:  # which would end a notebook's kernel
        raise ValueError(str(refusal).removeprefix("error: ")) from None


def write_episodes(
    path: str | Path,
    episodes: Iterable[Mapping[str, Any]],
    overwrite: bool = False,
    outliers: str | None = None,
) -> None:
    """Write a checked file to train on, and print what training will see.

    An episode has `observations`, `actions` and `rewards`, with a row a step, and `terminated`: it
    truly ended, and was not merely cut off. One more observation, at the end, is its last state.
    `outliers` is "drop" or "keep", as for convert.py.
    """
    path, parts = Path(path).expanduser(), {}
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
    if outliers not in (None, "drop", "keep"):
        raise ValueError('outliers must be "drop" or "keep"')
    keys = "observations", "actions", "rewards", "terminated"
    for i, episode in enumerate(episodes):
        if set(episode) != set(keys) or np.ndim(episode["terminated"]):
            raise ValueError(f"episode {i} must have just {', '.join(keys)}; the last is one bool")
        states, rows = np.asarray(episode["observations"]), len(episode["rewards"])
        parts[i] = part = {key: np.asarray(episode[key]) for key in keys[:3]}
        part["terminals"] = (np.arange(rows) == rows - 1) & bool(episode["terminated"])
        if len(states) == rows + 1:
            part |= {"observations": states[:-1], "next_observations": states[1:]}
        if part.keys() != parts[0].keys():
            raise ValueError(f"episodes 0 and {i} differ in whether they have a last state")
    steps = Steps(from_episodes(parts), "episodes in Python")
    settle_outliers(steps, outliers)
    steps.check()
    steps.write(path, overwrite)
    print(steps.summary())
