"""Records a replica of one of D4RL's AntMaze files, by D4RL's recipe and with its published policy.

python record_antmaze.py ant_goal_reaching.npz medium-play data/antmaze.hdf5
"""

import argparse
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

import offline_tasks  # noqa: F401

Cell = tuple[int, int]
# The (row, column) of each cell that the ant may be sent to, in play and diverse alike.
GOAL_CELLS = {
    "umaze": [(3, 1)],
    "medium": [(2, 6), (5, 1), (6, 5)],
    "large": [(1, 6), (3, 5), (3, 10), (5, 2), (7, 4), (7, 6), (7, 9)],
}
# Each file rewards one point, wherever the ant was sent.
REWARDED = {
    "umaze": (0.525, 9.47),  # solved from real rows
    "umaze-diverse": (0.95, 9.95),  # a published estimate, moved to agree with real rows
    "medium-play": (20.75, 20.75),  # a guess that gives about the real number of rewards
    "medium-diverse": (20.4, 21.4),  # a published estimate
    "large-play": (32.75, 24.75),  # a guess, as above
    "large-diverse": (32.75, 25.3),  # a guess, as above
}


def centre(cell: Cell) -> np.ndarray:
    return 4.0 * (np.array(cell[::-1]) - 1)


def cell_at(xy: np.ndarray) -> Cell:
    """D4RL rounds down, so that a cell begins at its centre and the ant can be in a wall's."""
    return 1 + int(max(xy[1], 0) / 4), 1 + int(max(xy[0], 0) / 4)


def routes(goal_cell: Cell, free: list[Cell]) -> dict[Cell, Cell]:
    """For each cell, the next on a shortest way to the goal's."""
    towards, queue = {goal_cell: goal_cell}, [goal_cell]
    for row, column in queue:
        for near in (row, column - 1), (row, column + 1), (row + 1, column), (row - 1, column):
            if near not in towards:
                towards[near] = row, column
                if near in free:
                    queue.append(near)
    return towards


def act(weights: dict, state: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> Any:
    def layer(name: str, x: np.ndarray) -> np.ndarray:
        return weights[f"{name}/weight"] @ x + weights[f"{name}/bias"]

    way = target - state[:2]
    x = np.concatenate([state[2:], 10 * way / np.linalg.norm(way)], dtype=np.float32)
    x = layer("fc1", layer("fc0", x).clip(0)).clip(0)
    sd = np.exp(layer("last_fc_log_std", x).clip(-20, 2))
    action = np.tanh(layer("last_fc", x) + sd * rng.standard_normal(8))
    return (action + rng.normal(0, 0.2, 8)).clip(-1, 1)


def record(policy: str, task: str, rows: int, seed: int) -> dict[str, np.ndarray]:
    weights, rng = dict(np.load(policy)), np.random.default_rng(seed)
    env: Any = gym.make(f"antmaze-{task}-v2").unwrapped
    env.np_random = rng
    free = [(r, c) for r, row in enumerate(env.rows) for c, kind in enumerate(row) if kind != "#"]
    goal_cells = GOAL_CELLS[task.split("-")[0]]
    start_cells = [cell for cell in free if cell not in goal_cells]
    length = 701 if task == "umaze" else 1001
    states, actions = np.zeros((rows, 29), np.float32), np.zeros((rows, 8), np.float32)

    for row in range(rows):
        if row % length == 0:  # Neither arriving nor falling over ends an episode.
            state = env.reset()[0]
            if task != "umaze":
                state[:2] = centre(rng.choice(start_cells)) + rng.uniform(0, 1, 2)
                env.set_state(state[:15], state[15:])
            goal_cell = goal_cells[rng.integers(len(goal_cells))]
            # D4RL's published code has 0.5 in place of this 2, but its data do not.
            goal = centre(goal_cell) + rng.uniform(0, 1, 2) + rng.uniform(0, 2, 2)
            towards = routes(goal_cell, free)
        cell = towards.get(cell_at(state[:2]), goal_cell)
        target = goal if cell == goal_cell else centre(cell) + rng.uniform(0, 1, 2)
        states[row], actions[row] = state, act(weights, state, target, rng)
        state = env.step(actions[row])[0]

    paid = np.append(np.linalg.norm(states[1:, :2] - REWARDED[task], axis=1) <= 0.5, False)
    return {
        "observations": states,
        "actions": actions,
        "rewards": paid.astype(np.float32),
        "terminals": paid,
        "timeouts": np.arange(rows) % length == length - 1,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("policy", help="D4RL's goal-reaching policy, as an .npz file")
    parser.add_argument("task", choices=REWARDED)
    parser.add_argument("output")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    arrays = record(args.policy, args.task, args.rows, args.seed)
    with h5py.File(args.output, "x") as file:
        file.update(arrays | {"metadata/origin": f"stand-in recorded in antmaze-{args.task}-v2"})
