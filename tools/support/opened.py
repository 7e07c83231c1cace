"""The one module that imports scripts. It rebuilds a run's agent, and queries it in raw units."""

import copy
import importlib.util
import json
import re
import sys
import zipfile
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from support.runs import FORMAT, Run, read_run
from support.shipped import ROOT, find

# All that the tools know of a script.
NAMES = ["CODE", "Config", "parse_config", "make_env", "load_data"]
NAMES += ["identify", "run_folder", "Agent", "export"]
MODEL_FREE = ("training_rewards",)
MODEL_BASED = "cache_entry", "uncertainty", "Rollouts", "healthy_bounds", "adaptive_weight"


@cache
def import_script(path: Path) -> SimpleNamespace:
    spec: Any = importlib.util.spec_from_file_location(f"script_{len(sys.modules)}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # for its dataclasses
    spec.loader.exec_module(module)
    if not vars(module).keys() >= set(NAMES):
        remedy = "For a copy from an earlier release, see CHANGELOG.md"
        raise ValueError(f"{path} is not one of this release's scripts, or a copy of one. {remedy}")
    known = vars(module).keys() & {*NAMES, *MODEL_FREE, *MODEL_BASED}
    return SimpleNamespace(**{name: getattr(module, name) for name in known})


def shipped_script(algorithm: str) -> SimpleNamespace:
    if algorithm not in [path.stem for path in ROOT.glob("algorithms/*.py")]:
        raise ValueError(f"it is from {algorithm}, which is not one of this project's scripts")
    return import_script(ROOT / f"algorithms/{algorithm}.py")


def read_record(path: Path) -> dict[str, Any]:
    """A result, a checkpoint or a cached model, if it is whole and holds no code."""
    try:
        if path.suffix == ".json":
            record = json.loads(path.read_bytes())
        elif zipfile.ZipFile(path).testzip():
            raise ValueError("a checksum does not match")
        elif torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise ValueError("it holds code")
        else:
            record = torch.load(path, map_location="cpu", weights_only=True)
        found = int(record["format"])
    except Exception as error:
        raise ValueError(f"{path} is damaged, or is not a file that a run wrote: {error}") from None
    if found > FORMAT:
        raise ValueError(f"{path} has format {found}, newer than this tool's {FORMAT}")
    return record


def own_script(run: Run) -> Path:
    """The folder's copy. An upgraded run has none, and takes the shipped one."""
    kept = run.folder / "scripts" / f"{run.code[-1]}.py"
    is_kept = re.fullmatch(r"\w+", run.code[-1]) and kept.exists()
    return kept if is_kept else find("script", f"algorithms/{run.result['algorithm']}")


def placeholder_data(weights: dict[str, Tensor]) -> Any:
    """Two rows of the right sizes. All that an agent took from the real ones is in `weights`."""
    states, actions = (weights[f"{x}_scaler.center"].expand(2, -1) for x in ("state", "action"))
    ends = torch.tensor([any(key.startswith("model.ending.") for key in weights)] * 2)
    return SimpleNamespace(
        observations=states,
        actions=actions,
        rewards=torch.ones(2),
        next_observations=states,
        terminals=ends,
        ends=ends,
        action_low=actions[0],
        action_high=actions[0],
        task=None,
    )


class OpenRun:
    """On the CPU, in fp32, and without a change to the folder.

    Observations and actions are arrays of [rows, size] in the data's units. For MOBA, the rows are
    the steps of one episode from its start.
    """

    def __init__(self, folder: Path, script: str = "", dataset: Path | None = None) -> None:
        self.run = read_run(folder)
        self.settings, self.status, self.log = (
            self.run.settings,
            self.run.status,
            self.run.metrics(),
        )
        self.script_path = find("script", script) if script else own_script(self.run)
        self.dataset = dataset

    @cached_property
    def script(self) -> Any:
        return import_script(self.script_path.resolve())

    @cached_property
    def config(self) -> Any:
        settings, keys = self.run.settings | {"device": "cpu"}, vars(self.script.Config())
        if missing := keys - settings.keys():
            raise ValueError(f"it lacks the setting {min(missing)}; see tools/upgrade.py")
        settings |= {"dataset": str(self.dataset)} if self.dataset else {}
        return self.script.Config(**{key: settings[key] for key in keys})

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        record = read_record(self.run.folder / "checkpoint.pt")
        if record["format"] < FORMAT:
            raise ValueError(f"it has format {record['format']}; see tools/upgrade.py")
        return record

    @property
    def step(self) -> int:
        return self.checkpoint["progress"]["step"]

    @cached_property
    def data(self) -> Any:
        """What it trained on."""
        name = self.config.dataset
        if name and not Path(name).expanduser().exists():
            raise ValueError(f"its data, {name}, is not there; --dataset says where it is now")
        data = self.script.load_data(self.config)
        if data.sha256 != self.run.result["dataset_sha256"]:
            what = f"{name or self.config.env} is not the data that it trained on"
            raise ValueError(f"{what}; pass that as --dataset")
        return data

    def build_agent(self, data: Any) -> Any:
        with torch.random.fork_rng([]):  # an agent seeds the generator
            agent = self.script.Agent(self.config, data)
        agent.load_state_dict(self.checkpoint["agent"])
        return agent

    @cached_property
    def agent(self) -> Any:
        """Its networks, which need no data."""
        return self.build_agent(placeholder_data(self.checkpoint["agent"]))

    @cached_property
    def policy(self) -> Any:
        """A module like the exported one."""
        return copy.deepcopy(self.agent.policy()).eval()

    def rows(self, values: ArrayLike, what: str) -> Tensor:
        size = len(getattr(self.agent, f"{what}_scaler").center)
        rows = torch.tensor(np.atleast_2d(values), dtype=torch.float32).flatten(1)
        if rows.shape[1] != size:
            raise ValueError(f"each {what} must have {size} entries, not {rows.shape[1]}")
        return rows

    def act(self, observations: ArrayLike) -> np.ndarray:
        """The policy's deterministic actions."""
        states = self.rows(observations, "state")
        if not self.policy.memory_size:
            return self.policy(states).numpy()
        memory, actions = torch.zeros(1, self.policy.memory_size), []
        for state in states:
            action, memory = self.policy(state[None], memory)
            actions.append(action)
        return torch.cat(actions).numpy()

    def inputs(self, observations: ArrayLike, actions: ArrayLike | None) -> tuple[Tensor, Tensor]:
        actions = self.act(observations) if actions is None else actions
        return self.rows(observations, "state"), self.rows(actions, "action")

    def critic_values(self, observations: ArrayLike, actions: ArrayLike | None) -> Tensor:
        """[critics, rows], in training's units."""
        agent = self.agent
        raw_states, raw_actions = self.inputs(observations, actions)
        states, scaled = agent.state_scaler(raw_states), agent.action_scaler(raw_actions)
        if self.policy.memory_size:
            previous = torch.cat([0 * scaled[:1], scaled[:-1]])
            hidden = torch.zeros(1, self.config.gru_dim)
            return agent.critics(hidden, states[None], previous[None], scaled[None])[:, 0]
        return agent.critics(states, scaled)

    @cached_property
    def reward_map(self) -> tuple[float, float]:
        """(scale, shift), where training saw scale x reward + shift."""
        mapped = torch.tensor([0.0, 1.0], dtype=torch.float64)
        if hasattr(self.script, "training_rewards"):
            data = self.data if self.config.normalize_reward else self.agent.data
            mapped = self.script.training_rewards(
                self.config, SimpleNamespace(**vars(data) | {"rewards": mapped})
            )
        shift, one = (mapped / self.agent.reward_unit).tolist()
        return one - shift, shift

    def q(self, observations: ArrayLike, actions: ArrayLike | None = None) -> np.ndarray:
        """The critics' mean Q, by default at the policy's actions."""
        scale, shift = self.reward_map
        offset = shift and shift / (1 - self.config.discount)
        return (self.critic_values(observations, actions).mean(0).numpy() - offset) / scale

    def u(self, observations: ArrayLike, actions: ArrayLike | None = None) -> np.ndarray:
        """The critics' standard deviation; for MOPO and MOBA, the model's uncertainty."""
        if hasattr(self.agent, "model"):
            log_variance = self.agent.model(*self.inputs(observations, actions))[1]
            u = self.script.uncertainty(log_variance.exp())
        else:
            u = self.critic_values(observations, actions).std(0)
        return u.numpy() / abs(self.reward_map[0])
