"""What an offline task adds to a simulator: its dataset and its score."""

import sys
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import h5py
from gymnasium.utils import EzPickle

from offline_tasks.catalog import TASKS
from offline_tasks.download import fetch
from offline_tasks.episodes import with_timeouts


class OfflineTask(EzPickle):
    """Mixed into a Gymnasium environment, gives it the two methods of a D4RL one."""

    def __init__(self, task: str, **simulator_options: Any) -> None:
        super().__init__(**simulator_options)
        self.task = TASKS[task]
        # The arguments from which Gymnasium copies a simulator.
        EzPickle.__init__(self, task, **simulator_options)

    def get_normalized_score(self, total_reward: float) -> float:
        """0 for a random policy's return and 1 for an expert's."""
        low, high = self.task.reference_returns
        return (total_reward - low) / (high - low)

    def read_file(self, path: Path) -> dict[str, Any]:
        with h5py.File(path, locking=False) as file:
            keys: list[str] = []
            file.visit(keys.append)
            return {key: file[key][()] for key in keys if isinstance(file[key], h5py.Dataset)}

    def get_dataset(self) -> dict[str, Any]:
        """The task's file in D4RL's layout, under keys such as "observations" and "infos/qpos"."""
        remote, path = self.task.file, fetch(self.task.file)
        try:
            dataset = self.read_file(path)
        except (OSError, ValueError, BadZipFile) as error:
            raise OSError(
                f"cannot read {path}: {error}. Delete it to download it again."
            ) from error
        if not remote.matches(path):
            fault = f"the {remote.hash_name} sum of {path} is not the one listed for this task"
            if remote.confirmed:
                remedy = "Delete it to download it again, or pass it as --dataset to use it anyway"
                raise OSError(f"{fault}. {remedy}")
            print(f"warning: {fault}", file=sys.stderr)
            origin = f"{path.name}, with another sum than the one listed for this task"
            dataset["metadata/origin"] = origin
        return with_timeouts(dataset, self.task.step_limit)
