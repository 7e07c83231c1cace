"""Ways to start a script and to read what it left."""

import importlib.util
import inspect
import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import yaml

ROOT = Path(__file__).parent.parent
RECORDINGS = ROOT / "tests/reference"
SCRIPTS = sorted(path.stem for path in (ROOT / "algorithms").glob("*.py"))
CURE_SCRIPTS = [name for name in SCRIPTS if name.startswith("cure_")]
MODEL_BASED = ["mopo", "moba"]
MODEL_FREE = [name for name in SCRIPTS if name not in MODEL_BASED]
model_based = pytest.mark.parametrize("script", MODEL_BASED, indirect=True)
model_free = pytest.mark.parametrize("script", MODEL_FREE, indirect=True)
# For checks of the harness alone, which a test keeps identical in every script.
harness = pytest.mark.parametrize("script", ["td3_bc"], indirect=True)
# For costly checks of every script: all six run, five of them among the slow tests.
quick_for_one = pytest.mark.parametrize(
    "script",
    [
        pytest.param(name, marks=() if name == "cure_td3_bc" else pytest.mark.slow)
        for name in SCRIPTS
    ],
    indirect=True,
)
# For checks that open no policy's file. Its export is half of a tiny run's time.
no_export = pytest.mark.usefixtures("_no_export")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def tiny(script):
    """Settings with which a script's every part runs in a moment."""
    settings = {
        "hidden_dim": 16,
        "batch_size": 16,
        "compile": False,
        "device": "cpu",
        "precision": "fp32",
    }
    if script.ALGORITHM in MODEL_BASED:
        settings |= {
            "n_models": 3,
            "model_hidden_dim": 8,
            "model_batch_size": 32_768,  # 4 steps a pass
            "model_max_passes": 2,
            "min_explained": 0,
            "real_ratio": 0.25,
        }
        settings |= {
            "rollout_freq": 3,
            "rollout_batch_size": 8,
            "rollout_length": 3,
            "retain_epochs": 2,
        }
    if script.ALGORITHM == "moba":
        settings |= {
            "gru_dim": 6,
            "context_dim": 4,
            "window_length": 2,
            "history_refresh_epochs": 2,
        }
    return settings


def having(script, **settings):
    """Those of `settings` that the script has."""
    return {key: value for key, value in settings.items() if hasattr(script.Config(), key)}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def flags(settings):
    return [word for key, value in settings.items() for word in (f"--{key}", str(value))]


def refusal(function, *args, **kwargs):
    """The message with which a call ends the program.

    Python prints it, with no traceback, and exits with 1.
    """
    with pytest.raises(SystemExit) as stop:
        function(*args, **kwargs)
    assert isinstance(stop.value.code, str)
    assert len(stop.value.code) < 900
    return stop.value.code


def paper(script):
    """The settings of the paper's preset."""
    preset = yaml.safe_load((ROOT / "configs/presets/paper.yaml").read_text())
    return preset[script.ALGORITHM] or {}


def paper_agent(script, arrays, **settings):
    sizes = tiny(script).keys() | {"model_batch_size"}
    own = {key: value for key, value in paper(script).items() if key not in sizes}
    return make_agent(script, arrays, **own | settings)


def make_agent(script, arrays, **settings):
    """An agent on `arrays` exactly as given, with actions bounded by 1. A buffer starts with the
    data's first rows."""
    if script.ALGORITHM in MODEL_BASED:  # in the data's units, and with no end but those asked for
        no_end = [-np.inf] * arrays["observations"].shape[1]
        settings = {"normalize": False, "healthy_low": no_end, "model_batch_size": 256} | settings
    config = script.Config(**tiny(script) | settings)
    tensors = {
        key: torch.as_tensor(arrays[key])
        for key in ("observations", "actions", "rewards", "next_observations")
    }
    terminals = torch.as_tensor(arrays["terminals"]).bool()
    bound = torch.ones(arrays["actions"].shape[1])
    data = script.Data(
        **tensors,
        terminals=terminals,
        ends=terminals | torch.as_tensor(arrays.get("timeouts", False)),
        action_low=-bound,
        action_high=bound,
        returns=np.zeros(1),
        mean_return=0,
        task=None,
        sha256="",
        origin="",
    )
    agent = script.Agent(config, data)
    if script.ALGORITHM in MODEL_BASED:
        agent.buffer.add(agent.batch(torch.arange(config.rollout_batch_size) % len(terminals)))
    return agent


def random_arrays(rows=200):
    rng = np.random.default_rng(1)
    return {
        "observations": rng.normal(2, 3, (rows, 5)).astype(np.float32),
        "actions": rng.uniform(-1, 1, (rows, 2)).astype(np.float32),
        "rewards": rng.normal(size=rows).astype(np.float32),
        "next_observations": rng.normal(2, 3, (rows, 5)).astype(np.float32),
        "terminals": rng.random(rows) < 0.1,
    }


def sequences():
    """Random rows that follow on from each other, in episodes that end in terminals and in
    timeouts."""
    arrays = random_arrays() | {"timeouts": np.arange(200) % 25 == 24}
    follows = np.flatnonzero(~(arrays["terminals"] | arrays["timeouts"]))
    arrays["next_observations"][follows] = arrays["observations"][follows + 1]
    return arrays


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def result(folder):
    return json.loads((folder / "result.json").read_text())


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def untimed_metrics(folder):
    return [row | {"steps_per_second": 0, "overall_steps_per_second": 0} for row in metrics(folder)]


def little_room():
    """For a new process, in which the disk is full after 2,000 bytes of a file."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def assert_same_run(first, second):
    """Bit for bit, in all but timings."""
    torch.testing.assert_close(
        checkpoint(first)["agent"], checkpoint(second)["agent"], rtol=0, atol=0
    )
    assert untimed_metrics(first) == untimed_metrics(second)
    assert result(first)["final_return"] == result(second)["final_return"]


def edited_copy(script, folder, *edits, name=None):
    """Import a copy of a script, in which each (old, new) pair of texts is replaced."""
    text = Path(script.__file__).read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    folder.mkdir(exist_ok=True)
    (path := folder / f"{name or script.ALGORITHM}.py").write_text(text)
    spec = importlib.util.spec_from_file_location(f"copy_{len(sys.modules)}", path)
    sys.modules[spec.name] = copy = importlib.util.module_from_spec(spec)
    exec(compile(text, path, "exec"), vars(copy))  # no cached bytecode of an earlier edit
    return copy


def status(folder):
    return json.loads((folder / "status.json").read_text())["status"]


class Runner:
    """Trains one script on a toy task. Keyword arguments are its flags."""

    def __init__(self, script, dataset, runs):
        self.script, self.dataset, self.runs = script, dataset, runs
        schedule = {"max_timesteps": 12, "eval_freq": 4, "log_freq": 2, "n_episodes": 2}
        schedule |= having(script, keep_policies=0)
        task = {
            "env": "Drift-v0",
            "env_package": "toy_tasks",
            "dataset": dataset,
            "checkpoints_path": runs,
        }
        task |= having(
            script,
            model_cache=runs.with_name("models"),
            healthy_low="-1,-inf,-inf",
            healthy_high="1,9,9",
        )
        self.settings = tiny(script) | schedule | task

    def edit(self, *edits, name=None):
        """From now on, train with a changed copy of the script."""
        self.script = edited_copy(self.script, self.runs.with_name("edited"), *edits, name=name)

    def config(self, **settings):
        return self.script.parse_config(flags(self.settings | settings))

    def load(self, arrays, **settings):
        config = self.config(
            dataset=write_hdf5(self.dataset.with_name("other.hdf5"), arrays), **settings
        )
        return self.script.load_data(config)

    def folders(self):
        return sorted(self.runs.glob("*"))

    def train(self, **settings):
        """Run in this process, and give the folder that the run made, if it made one."""
        runs = Path(settings.get("checkpoints_path", self.runs))
        before = set(runs.glob("*"))
        try:
            self.script.main(flags(self.settings | settings))
        except SystemExit as stop:
            if stop.code != 0:  # as a finished run exits
                raise
        return next(iter(set(runs.glob("*")) - before), None)

    def refuse(self, **settings):
        before = contents(self.runs)
        message = refusal(self.train, **settings)
        assert contents(self.runs) == before
        return message

    def spawn(self, **settings):
        command = [sys.executable, self.script.__file__, *flags(self.settings | settings)]
        environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, env=environment, start_new_session=True, **output)


def act(policy, observations):
    """An exported policy's actions at the start of an episode."""
    program = torch.export.load(policy)
    memory = [torch.zeros(len(observations), x.shape[1]) for x in program.example_inputs[0][1:]]
    actions = program.module()(observations, *memory)
    return actions[0] if memory else actions


def critic_weights(state, name):
    (weights,) = (
        value
        for key, value in state.items()
        if key.startswith("critics.") and key.endswith(f"stack.{name}")
    )
    return weights


def everything_on(agent):
    """The options with which an update takes all its branches."""
    parameters = inspect.signature(agent.update).parameters
    return {name: True for name, parameter in parameters.items() if parameter.annotation is bool}


class Counter(torch.nn.Module):
    """Stands still for three steps of an episode, then runs off the edge."""

    memory_size = 1

    def forward(self, observations, memory):
        return torch.cat([2 + 2 * (memory >= 3), 0 * observations[:, :1]], dim=1), memory + 1


def params(network):
    return dict(network.named_parameters())


def fix_output(mlp, values):
    mlp.output.weight.zero_()
    mlp.output.bias.copy_(torch.tensor(values).view_as(mlp.output.bias))


def load_layers(networks, weights):
    """Set each MLP's layers from `weights(layer number, "weight" or "bias")`."""
    for network in networks:
        for number, layer in enumerate([*network.hidden, network.output]):
            for name, parameter in layer.named_parameters():
                parameter.copy_(torch.as_tensor(weights(number, name)))


def fixed_model(agent, means, variances=(1e-12,) * 3):
    """Have each member of the model predict one mean and one variance, for every output."""
    outputs = torch.stack([torch.tensor(means), torch.tensor(variances).log()]).view(2, -1, 1, 1)
    agent.model.forward = lambda states, actions: outputs.expand(
        -1, -1, len(states), states.shape[1] + 1
    ).unbind()


def roll_out(script, agent, high=np.inf):
    """An epoch's entries for the buffer and its metrics, where a rollout ends at a state that
    reaches `high`."""
    ones = torch.ones(agent.data.observations.shape[1])
    rollouts = script.Rollouts(agent, torch.stack([-np.inf * ones, torch.tensor(high) * ones]))
    return rollouts.generate(lambda: rollouts.step(*rollouts.draw()))
