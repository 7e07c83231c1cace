"""D4RL's AntMaze: a weak ant, a sparse reward, and a goal that the observation does not show."""

from typing import Any, ClassVar

import mujoco
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import EzPickle

from offline_tasks.physics import D4RLPhysics
from offline_tasks.task import OfflineTask

CELL, WALL_HEIGHT, GOAL_RADIUS = 4.0, 2.0, 0.5

# R is where the ant starts, at the origin, and G is the goal's cell.
MAZES = {
    "umaze": """
        #####
        #R..#
        ###.#
        #G..#
        #####""",
    "medium": """
        ########
        #R.##..#
        #..#...#
        ##...###
        #..#...#
        #.#..#.#
        #...#.G#
        ########""",
    "large": """
        ############
        #R...#.....#
        #.##.#.#.#.#
        #......#...#
        #.####.###.#
        #..#.#.....#
        ##.#.#.#.###
        #..#...#.G.#
        ############""",
}


class Maze(D4RLPhysics, EzPickle):
    metadata: ClassVar[dict[str, Any]] = {  # type: ignore[misc]
        "render_modes": ["human", "rgb_array", "depth_array", "rgbd_tuple"],
        "render_fps": 10,
    }

    def __init__(self, maze: str, **options: Any) -> None:
        self.rows = MAZES[maze].split()
        self.goal = self.centres("G")[0]
        camera = {"distance": 1.5 * CELL * len(self.rows), "elevation": -70.0}
        super().__init__(
            "ant.xml",
            5,
            Box(-np.inf, np.inf, (29,), np.float64),
            default_camera_config=camera,
            **options,
        )

    def centres(self, kind: str) -> np.ndarray:
        """The x and y of each cell of this kind."""
        cells = np.argwhere(np.array([list(row) for row in self.rows]) == kind)
        return CELL * (cells[:, ::-1] - 1)

    def edit_model(self, spec: mujoco.MjSpec) -> None:
        spec.option.timestep = 0.02
        for motor in spec.actuators:
            motor.gear[0] = 30
        for x, y in self.centres("#"):
            half_sizes = CELL / 2, CELL / 2, WALL_HEIGHT / 2
            wall = spec.worldbody.add_geom(
                type=mujoco.mjtGeom.mjGEOM_BOX, pos=(x, y, WALL_HEIGHT / 2), size=half_sizes
            )
            wall.conaffinity, wall.rgba = 1, (0.7, 0.5, 0.3, 1)
        for geom in spec.geoms:
            geom.solref, geom.solimp[:3] = (0.02, 1), (0.8, 0.8, 0.01)

    def reset_model(self) -> np.ndarray:
        rng = self.np_random
        self.goal = self.centres("G")[0] + rng.uniform(0, 1, 2) + rng.uniform(0, 0.5, 2)
        qpos = self.init_qpos + rng.uniform(-0.1, 0.1, self.model.nq)
        qpos[3:7] /= np.linalg.norm(qpos[3:7])
        self.set_state(qpos, 0.1 * rng.standard_normal(self.model.nv))
        return self.state_vector()

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        self.do_simulation(action, self.frame_skip)
        reached = bool(np.linalg.norm(self.data.qpos[:2] - self.goal) <= GOAL_RADIUS)
        if self.render_mode == "human":
            self.render()
        return self.state_vector(), float(reached), reached, False, {}


class AntMaze(OfflineTask, Maze):
    # In D4RL's files, every row near the goal is a terminal, and only timeouts end an episode.
    terminals_come_in_runs = True

    def __init__(self, task: str, **options: Any) -> None:
        super().__init__(task, **{"maze": task.split("-")[1]} | options)
