"""D4RL's and NeoRL's tasks for Gymnasium.

Importing this package registers them; MuJoCo is loaded when one is made.
"""

import gymnasium

from offline_tasks.catalog import TASKS

for _name, _task in TASKS.items():
    gymnasium.register(
        _name, _task.simulator, max_episode_steps=_task.step_limit, kwargs={"task": _name}
    )
gymnasium.register("recorded-v0", "offline_tasks.recorded:Recorded")
