"""A building's heating under a PID controller: logs with almost no exploration.

    python heating.py data/heating.hdf5    # records 180 days
    python heating.py heating.csv          # the same, as a plant's historian exports them
    python heating.py runs/heating/*       # prints each policy's cost over the PID's, as CSV

A step is 15 minutes. The actions are the water's temperature (30 to 70 C) and the valve (0 to
100%). Heat arrives four steps late. The room's sensor drops out now and then, which ends an episode
of the log. The reward is minus (0.05 gas + discomfort).
"""

import sys
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))

import h5py
import numpy as np
import torch
from support.policies import Exported
from support.runs import read_run

Controller = Callable[[np.ndarray], np.ndarray]  # from [buildings, 6] readings to [buildings, 2]
MODES = "OCCUPIED", "PREHEAT", "SETBACK"
TAGS = "ZONE_TEMP.PV OAT.PV ZONE_TEMP.SP SUPPLY_TEMP.SP VALVE.OP GAS_KW.PV MODE"
DAYS = {19: 14, 16: 3, 10: 3}  # of a trial, by the room's temperature at its start
BUILDINGS = 20  # in a trial


def simulate(
    policy: Controller, days: int, seed: int, buildings: int, start: float, noise: float = 0
) -> Iterator[tuple[np.ndarray, ...]]:
    """Yields each step's readings, actions, rewards, whether the sensor is out, and the gas."""
    rng = np.random.default_rng(seed)
    room, walls = np.full(buildings, start), np.full(buildings, 17.0)
    weather, pipe = rng.normal(0, 3, buildings), [np.full(buildings, 6.0)] * 4
    held, outage = room.copy(), np.zeros(buildings, int)
    for step in range(96 * days):
        hour, weekday = step % 96 / 4, step // 96 % 7 < 5
        mode = (
            "OCCUPIED"
            if weekday and 7 <= hour < 19
            else "PREHEAT"
            if weekday and 5 <= hour < 7
            else "SETBACK"
        )
        setpoint = 17.0 if mode == "SETBACK" else 21.0
        weather = 0.997 * weather + rng.normal(0, 0.23, buildings)
        outside = 4 + weather + 4 * np.sin((hour - 9) / 24 * 2 * np.pi)
        outage = np.where(
            outage > 0, outage - 1, (rng.random(buildings) < 0.004) * rng.integers(1, 6, buildings)
        )
        held = np.where(outage > 0, held, room + rng.normal(0, 0.03, buildings))
        schedule = np.tile([setpoint, *(mode == name for name in MODES)], (buildings, 1))
        readings = np.column_stack([held, outside, schedule])

        action = np.clip(
            policy(readings) + noise * rng.normal(size=(buildings, 2)) * [40, 100],
            [30, 0],
            [70, 100],
        )
        heat = 0.42 * action[:, 1] / 100 * np.maximum(action[:, 0] - room, 0)
        gas = heat / (1 - 0.005 * (action[:, 0] - 30))
        arriving, *pipe = *pipe, heat
        gain = arriving + (mode == "OCCUPIED") - 0.3 * (room - outside) - 0.8 * (room - walls)
        room, walls = room + 0.08 * gain, walls + 0.012 * (room - walls)
        discomfort = np.abs(room - setpoint) if mode == "OCCUPIED" else np.maximum(17 - room, 0)
        yield readings, action, -(0.05 * gas + discomfort), outage > 0, gas


class PID:
    integral: Any = 0
    last: Any = 0

    def __call__(self, readings: np.ndarray) -> np.ndarray:
        room, outside, setpoint = readings.T[:3]
        error = setpoint - room
        self.integral = np.clip(self.integral + 0.8 * error, 0, 100)
        valve, self.last = 18 * error + self.integral + 5 * (error - self.last), error
        return np.stack([np.clip(62 - outside, 30, 70), valve.clip(0, 100)], 1)


class Learned:
    def __init__(self, policy: Exported) -> None:
        self.module, self.memory = policy.module, torch.zeros(BUILDINGS, policy.memory_size)

    def __call__(self, readings: np.ndarray) -> np.ndarray:
        states = torch.tensor(readings, dtype=torch.float32)
        if not self.memory.numel():
            return self.module(states).numpy()
        actions, self.memory = self.module(states, self.memory)
        return actions.numpy()


def cost(policy: Controller, start: int) -> float:
    steps = simulate(policy, DAYS[start], 1, BUILDINGS, float(start))
    return -float(np.mean([step[2] for step in steps]))


def logged() -> list[np.ndarray]:
    steps = simulate(PID(), 180, seed=0, buildings=1, start=19.0, noise=0.01)
    return list(map(np.concatenate, zip(*steps, strict=True)))


def record(path: str) -> None:
    readings, actions, rewards, bad, _ = logged()
    arrays = {"observations": readings, "actions": actions, "rewards": rewards}
    arrays |= {"terminals": np.zeros_like(bad), "timeouts": np.roll(bad, -1)}
    with h5py.File(path, "x") as file:
        file.update({key: column[~bad] for key, column in arrays.items()})


def write_csv(path: str) -> None:
    with open(path, "x") as log:
        print("Timestamp", *(f"B1.{tag}" for tag in TAGS.split()), sep=",", file=log)
        for i, (reading, action, _, bad, gas) in enumerate(zip(*logged(), strict=True)):
            room, *numbers = (f"{x:.2f}" for x in (*reading[:3], *action, gas))
            time, mode = datetime(2025, 10, 6) + timedelta(minutes=15 * i), reading[3:].argmax()
            print(time, "Bad Input" if bad else room, *numbers, MODES[mode], sep=",", file=log)


def cost_ratios(path: Path) -> list[float]:
    policy = Exported(path.read_bytes())
    return [cost(Learned(policy), start) / cost(PID(), start) for start in DAYS]


if __name__ == "__main__":
    if sys.argv[1].endswith(".hdf5"):
        record(sys.argv[1])
    elif sys.argv[1].endswith(".csv"):
        write_csv(sys.argv[1])
    else:
        print("arm,updates,seed", *(f"from_{start}" for start in DAYS), sep=",")
        for run in map(read_run, map(Path, sys.argv[1:])):
            ratios = (f"{ratio:.3f}" for ratio in cost_ratios(run.folder / "policy.pt2"))
            print(run.name, run.result["steps"], run.result["seed"], *ratios, sep=",")
