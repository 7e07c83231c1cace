"""NeoRL's three robots: the locomotion ones, with the x position first in the observation."""

from pathlib import Path
from typing import Any

import numpy as np

from offline_tasks import locomotion
from offline_tasks.formats import from_neorl, read_npz
from offline_tasks.task import OfflineTask


class NeoRLTask(OfflineTask):
    healthy_bounds: tuple[np.ndarray, np.ndarray]

    def __init__(self, task: str, **simulator_options: Any) -> None:
        super().__init__(
            task, **simulator_options | {"exclude_current_positions_from_observation": False}
        )
        low, high = self.healthy_bounds
        self.healthy_bounds = np.r_[-np.inf, low], np.r_[np.inf, high]

    def read_file(self, path: Path) -> dict[str, Any]:
        return from_neorl(read_npz(path), self.healthy_bounds)


class Hopper(NeoRLTask, locomotion.Hopper):
    pass


class HalfCheetah(NeoRLTask, locomotion.HalfCheetah):
    pass


class Walker2d(NeoRLTask, locomotion.Walker2d):
    pass
