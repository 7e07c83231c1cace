"""Scores a halfcheetah policy from rest, and after the data's policy has played the first 100 steps
for it.

    PYTHONPATH=tools python benchmark_results/handover.py \\
        runs/<run>/policy.pt2 halfcheetah_online_1.npz

Loading a policy.pt2 can run code: load only files that you trust.
"""

import sys
from typing import Any

import numpy as np
from evaluate import describe, play
from support.common import make_env
from support.policies import Policy, load_policy


def relay(starter: Policy, learner: Policy, steps: int) -> Policy:
    def act(observation: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        step, memory = state or (0, None)
        action, memory = learner(observation, memory)
        if step < steps:
            action = starter(observation, None)[0]
            if memory is not None:  # MOBA's memory ends with the previous action
                memory[0, -len(action) :] = memory.new_tensor(action)
        return action, (step + 1, memory)

    return act


def main(learned: str, snapshot: str) -> None:
    env: Any = make_env("halfcheetah-medium-v2", "offline_tasks")
    learner, starter = (
        load_policy(name, env, np.random.default_rng(0)) for name in (learned, snapshot)
    )
    for steps in 0, 100:
        returns = [play(env, relay(starter, learner, steps), seed) for seed in range(20)]
        print(
            f"From step {steps}: "
            f"{describe([100 * env.unwrapped.get_normalized_score(total) for total in returns])}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
