"""Every task's simulator, reference returns and dataset file."""

from dataclasses import dataclass

from offline_tasks.checksums import CONFIRMED, SHA256
from offline_tasks.download import RemoteFile


@dataclass(frozen=True)
class Task:
    simulator: str  # a Gymnasium entry point
    step_limit: int
    reference_returns: tuple[float, float]  # the returns that score 0 and 100
    file: RemoteFile


def _d4rl_file(folder: str, name: str) -> RemoteFile:
    return RemoteFile(folder, name, SHA256[name], confirmed=name in CONFIRMED)


_ROBOTS = {
    "hopper": ("Hopper", (-20.272305, 3234.3)),
    "halfcheetah": ("HalfCheetah", (-280.178953, 12135.0)),
    "walker2d": ("Walker2d", (1.629008, 4592.3)),
}

TASKS = {
    f"{robot}-{quality}-v2": Task(
        f"offline_tasks.locomotion:{simulator}",
        1000,
        returns,
        _d4rl_file("gym_mujoco_v2", f"{robot}_{quality.replace('-', '_')}-v2.hdf5"),
    )
    for robot, (simulator, returns) in _ROBOTS.items()
    for quality in ("random", "medium", "expert", "medium-replay", "full-replay", "medium-expert")
}
