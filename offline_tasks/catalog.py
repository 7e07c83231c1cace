"""Every task's simulator, reference returns and dataset file."""

from collections.abc import Iterator
from dataclasses import dataclass

from offline_tasks.checksums import CONFIRMED, NEORL_MD5, SHA256
from offline_tasks.download import NeoRLFile, RemoteFile


@dataclass(frozen=True)
class Task:
    simulator: str  # a Gymnasium entry point
    step_limit: int
    reference_returns: tuple[float, float]  # the returns that score 0 and 100
    file: RemoteFile


def _d4rl_file(folder: str, name: str) -> RemoteFile:
    return RemoteFile(folder, name, SHA256[name], confirmed=name in CONFIRMED)


_ROBOTS = {
    "Hopper": (-20.272305, 3234.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Walker2d": (1.629008, 4592.3),
}
_NEORL_ROBOTS = {"Hopper": (5, 3294), "HalfCheetah": (-298, 12284), "Walker2d": (1, 5143)}
# The maze's name in the file, then whether its data has several starts and several goals.
_MAZES = {
    "umaze": ("u-maze", False, False),
    "umaze-diverse": ("u-maze", True, True),
    "medium-play": ("big-maze", True, False),
    "medium-diverse": ("big-maze", True, True),
    "large-play": ("hardest-maze", True, False),
    "large-diverse": ("hardest-maze", True, True),
}
_HANDS = {
    "Pen": (96.262799, 3076.8331017826877),
    "Door": (-56.512833, 2880.5693087298737),
    "Hammer": (-274.856578, 12794.134825156867),
    "Relocate": (-6.425911, 4233.877797728884),
}


def _tasks() -> Iterator[tuple[str, Task]]:
    for robot, returns in _ROBOTS.items():
        for quality in (
            "random",
            "medium",
            "expert",
            "medium-replay",
            "full-replay",
            "medium-expert",
        ):
            file = _d4rl_file(
                "gym_mujoco_v2", f"{robot.lower()}_{quality.replace('-', '_')}-v2.hdf5"
            )
            yield (
                f"{robot.lower()}-{quality}-v2",
                Task(f"offline_tasks.locomotion:{robot}", 1000, returns, file),
            )
    for name, (maze, starts, goals) in _MAZES.items():
        file = _d4rl_file(
            "ant_maze_v2",
            f"Ant_maze_{maze}_noisy_multistart_{starts}_multigoal_{goals}_sparse_fixed.hdf5",
        )
        yield (
            f"antmaze-{name}-v2",
            Task("offline_tasks.antmaze:AntMaze", 700 if "umaze" in name else 1000, (0, 1), file),
        )
    for hand, returns in _HANDS.items():
        for quality in "human", "cloned", "expert":
            name = f"{hand.lower()}-{quality}-v1"
            file = _d4rl_file("hand_dapg_v1", f"{name}.hdf5")
            yield (
                name,
                Task(f"offline_tasks.adroit:{hand}", 100 if hand == "Pen" else 200, returns, file),
            )
    for robot, returns in _NEORL_ROBOTS.items():
        for quality in "low", "medium", "high":
            name = f"{robot}-v3-{quality}-1000-train-noise.npz"
            file = NeoRLFile(f"{robot}-v3", name, NEORL_MD5[name], confirmed=False)
            yield (
                f"neorl-{robot.lower()}-{quality}-v3",
                Task(f"offline_tasks.neorl:{robot}", 1000, returns, file),
            )


TASKS = dict(_tasks())
