"""NeoRL's three robots: the locomotion ones, with the x position first in the observation."""

from pathlib import Path
from typing import Any

import numpy as np

from offline_tasks import formats, locomotion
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
        with formats.open_arrays(path) as file:
            if missing := {"next_obs", "index"} - set(file):
                raise ValueError(f"it has no array named {min(missing)}")
            source = formats.gather(file, formats.usual_names(list(file)))
            return formats.from_neorl(source | {"index": file["index"]}, self.healthy_bounds)


class Hopper(NeoRLTask, locomotion.Hopper):
    pass


class HalfCheetah(NeoRLTask, locomotion.HalfCheetah):
    pass


class Walker2d(NeoRLTask, locomotion.Walker2d):
    pass
