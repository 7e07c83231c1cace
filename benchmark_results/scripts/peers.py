"""Runs CORL's own script and config on the CPU, in the turns of `tools/speed.py --peer`.

    python peers.py DATASET CHECKOUT td3_bc|cql

It needs gym. d4rl, the simulator and wandb are replaced: nothing is evaluated.
"""

import json
import os
import runpy
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import gym
import h5py


class Turns:
    """CORL's loop calls this after each update. It returns only while a turn lasts."""

    seconds, start, updates = 0.0, 0.0, 0

    def __call__(self, *logged: Any, **options: Any) -> None:
        self.updates += 1
        elapsed = time.perf_counter() - self.start
        if elapsed < self.seconds or self.updates % 2:  # TD3's updates come in pairs
            return
        figures = {"updates_per_second": self.updates / elapsed} if self.seconds else {}
        print(json.dumps(figures), file=sys.__stdout__, flush=True)
        self.seconds = float(sys.stdin.readline() or os._exit(0))
        self.start, self.updates = time.perf_counter(), 0


def main(dataset: str, checkout: str, algorithm: str) -> None:
    with h5py.File(dataset) as file:
        data = {key: file[key][:] for key in file if key != "metadata"}
    states, actions = (
        gym.spaces.Box(-1, 1, data[x].shape[1:]) for x in ("observations", "actions")
    )
    env = mock.MagicMock(observation_space=states, action_space=actions)
    gym.make = gym.wrappers.TransformObservation = lambda *args: env
    sys.modules["d4rl"] = mock.Mock(qlearning_dataset=lambda env: data)
    sys.modules["wandb"] = mock.Mock(log=Turns())
    script = str(Path(checkout, f"algorithms/offline/{algorithm}.py"))
    config = Path(checkout, "configs/offline", algorithm, "hopper/medium_v2.yaml")
    sys.argv = [script, f"--config={config}", "--device=cpu", f"--eval_freq={10**9}"]
    sys.argv.append(f"--buffer_size={len(data['rewards'])}")
    sys.stdout = sys.stderr
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
