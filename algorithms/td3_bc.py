"""TD3+BC: TD3 with a behaviour-cloning term in the actor's loss.

The actor climbs the first critic, and is held near the data's actions by a squared error. Dividing Q by its mean
size lets one weight, `alpha`, suit every scale of reward.

    critics   sum_i mean count_i (Q_i(s, a) - y)^2,  y = r + discount (1 - terminal) min_i Q'_i(s', pi'(s') + noise)
    actor     -alpha mean Q_0(s, pi(s)) / mean |Q_0| + mean (pi(s) - a)^2

Fujimoto and Gu, "A Minimalist Approach to Offline Reinforcement Learning" (2021), with CORL's settings.

    python algorithms/td3_bc.py --config configs/hopper_medium.yaml

Beyond the paper, and off by default: more than two critics, layer norm in them, and `bootstrap`. Without that, every
count is 1.
"""

import copy
import ctypes
import difflib
import hashlib
import importlib
import io
import json
import math
import os
import platform
import re
import shutil
import signal
import sys
import sysconfig
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import gymnasium as gym
import h5py
import numpy as np
import pyrallis
import torch
import yaml
from torch import Tensor, nn
from torch.func import functional_call, grad, stack_module_state
from torch.nn import functional as F
from tqdm import tqdm

# The algorithm comes first, and `main`, at the very end, is its loop. The harness between them needs no edits for a new
# method. The algorithm borrows little from it: `Data`, the transitions, and helpers such as `require`.

ALGORITHM = "td3_bc"
SECTIONS = ("td3_bc",)  # the sections of a config that this script reads; the later one wins
IGNORED = {"buffer_size": None, "expl_noise": None}  # CORL's settings that do nothing here; None allows any value


@dataclass
class Config:
    env: str = ""  # Gymnasium environment; empty trains on `dataset` without evaluating
    env_package: str = "offline_tasks"  # module to import when `env` is not registered
    dataset: str = ""  # HDF5 file in D4RL's layout; empty means the environment's own
    normalize: bool = True  # standardise the states
    normalize_reward: bool = False  # AntMaze: subtract 1; elsewhere: scale the range of episode returns to 1000

    seed: int = 0  # seeds the weights, the batches and the evaluation
    max_timesteps: int = 1_000_000  # number of updates
    batch_size: int = 256  # rows in an update
    discount: float = 0.99  # weight of the next state's value
    tau: float = 0.005  # how far the target networks move after each actor update
    policy_lr: float = 3e-4  # the actor's learning rate
    qf_lr: float = 3e-4  # the critics' learning rate
    policy_noise: float = 0.2  # sd of the noise on the target action
    noise_clip: float = 0.5  # limit of that noise
    policy_freq: int = 2  # critic updates for each actor update
    alpha: float = 2.5  # TD3+BC's weight on Q against cloning

    hidden_dim: int = 256  # width of every hidden layer
    n_critics: int = 2  # size of the critic ensemble
    critic_layer_norm: bool = False  # LayerNorm before the critics' ReLUs, against diverging Q-values
    bootstrap: bool = False  # train each critic on its own resample of the data
    bootstrap_resample_freq: int = 5000  # updates between redraws of the resamples

    device: str = "auto"  # auto, cpu, cuda or cuda:N
    precision: str = "auto"  # of the hidden layers' products: fp32, bf16, or auto for bf16 where the hardware has it
    compile: bool = True  # compile the update, and replay it as a CUDA graph on a GPU
    threads: int = 1  # CPU threads

    eval_freq: int = 5000  # updates between evaluations
    n_episodes: int = 10  # episodes in an evaluation
    log_freq: int = 1000  # updates between lines of metrics.jsonl
    checkpoints_path: str = "runs"  # where run folders go
    existing: str = "auto"  # an earlier run: resume, restart, or auto to resume unless the script has changed
    load_model: str = ""  # checkpoint to continue from, for `max_timesteps` more updates in a new run folder
    name: str = ""  # start of the run folder's name; empty means this file's name
    track: bool = False  # log to wandb
    project: str = "adaptive-offline-rl"  # wandb project
    group: str = ""  # wandb group


# What a setting must be: the wording, its test, and the settings that it holds for.
RANGES: list[tuple[str, Callable[[Any, Config], bool], str]] = [
    ("at least 1", lambda x, c: x >= 1, "max_timesteps batch_size policy_freq hidden_dim n_critics threads"),
    ("at least 1", lambda x, c: x >= 1, "bootstrap_resample_freq eval_freq n_episodes log_freq"),
    ("finite and at least 0", lambda x, c: 0 <= x < math.inf, "policy_noise noise_clip alpha"),
    ("finite and above 0", lambda x, c: 0 < x < math.inf, "policy_lr qf_lr"),
    ("between 0 and 1", lambda x, c: 0 <= x <= 1, "discount tau"),
    ("between 0 and 4294967295", lambda x, c: 0 <= x < 2**32, "seed"),
    ("auto, cpu, cuda or cuda:N", lambda x, c: bool(re.fullmatch(r"auto|cpu|cuda(:\d+)?", x)), "device"),
    ("auto, fp32 or bf16", lambda x, c: x in ("auto", "fp32", "bf16"), "precision"),
    ("auto, resume or restart", lambda x, c: x in ("auto", "resume", "restart"), "existing"),
]

# ---------------------------------------------------- Networks ----------------------------------------------------


class MLP(nn.Module):
    """ReLU layers on the concatenated inputs. Only the hidden products use `dtype`: bf16 cannot tell 300 from 301."""

    def __init__(self, sizes: list[int], layer_norm: bool = False) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(n_in, n_out) for n_in, n_out in pairwise(sizes[:-1]))
        self.norms = nn.ModuleList(nn.LayerNorm(n) if layer_norm else nn.Identity() for n in sizes[1:-1])
        self.output = nn.Linear(sizes[-2], sizes[-1])
        self.dtype = torch.float32

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, dim=-1)
        for layer, norm in zip(self.hidden, self.norms, strict=True):
            weight, bias = layer.parameters()
            x = F.linear(x.to(self.dtype), weight.to(self.dtype), bias.to(self.dtype))
            x = norm(x.float()).relu()
        return self.output(x)


class Actor(MLP):
    """pi(s): a deterministic action in [-1, 1]."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return super().forward(*inputs).tanh()


class Critics(nn.Module):
    """Independently initialised critics, evaluated as one: their parameters are stacked on a leading axis."""

    def __init__(self, members: list[MLP]) -> None:
        super().__init__()
        self.stack = members[0]  # lends its layers, and holds the parameters of all
        for name, stacked in stack_module_state(list(members))[0].items():
            # Matrices lie transposed in memory, as their gradients will, so that Adam reads both in order.
            self.stack.get_parameter(name).data = stacked.mT.contiguous().mT if stacked.ndim == 3 else stacked

    def forward(self, states: Tensor, actions: Tensor, which: slice = slice(None)) -> Tensor:
        stacked = {name: parameter[which] for name, parameter in self.stack.named_parameters()}
        q = torch.vmap(lambda member: functional_call(self.stack, member, (states, actions)))(stacked)
        return q.squeeze(-1)  # [critics, batch]


class Scaler(nn.Module):
    """(x - center) / radius, and back. Kept with the weights, which mean nothing without it."""

    def __init__(self, center: Tensor, radius: Tensor) -> None:
        super().__init__()
        self.center, self.radius = nn.Buffer(center), nn.Buffer(radius)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.center) / self.radius.clamp(min=1e-12)  # an action that never varies has no radius

    def invert(self, x: Tensor) -> Tensor:
        return self.center + self.radius * x


class Policy(nn.Module):
    """What is evaluated and exported: raw observations in, the environment's actions out."""

    memory_size = 0  # the harness also serves recurrent policies; this one hands `memory` back untouched

    def __init__(self, state_scaler: Scaler, actor: Actor, action_scaler: Scaler) -> None:
        super().__init__()
        self.state_scaler, self.actor, self.action_scaler = state_scaler, actor, action_scaler

    def forward(self, observations: Tensor, memory: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        actions = self.action_scaler.invert(self.actor(self.state_scaler(observations)))
        return actions if memory is None else (actions, memory)


# --------------------------------------------------- The update ---------------------------------------------------

# A loss takes the parameters that it trains, and `functional_call(network, params, inputs)` runs the network on them.
# A network that it calls directly stays as it is, though gradients still flow through to that network's inputs.
Params = dict[str, Tensor]
Metrics = dict[str, Tensor]


class Batch(NamedTuple):
    states: Tensor  # [batch, state], scaled
    actions: Tensor  # [batch, action], in [-1, 1]
    rewards: Tensor  # [batch]
    next_states: Tensor  # [batch, state]
    terminals: Tensor  # [batch]
    counts: Tensor  # [critics, batch]: how often each critic's resample holds the row


class Adam(nn.Module):
    """torch.optim.Adam with its defaults, in a form that compiles into one graph with the loss."""

    def __init__(self, network: nn.Module, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.mean_bias, self.square_bias = nn.Buffer(torch.ones(())), nn.Buffer(torch.ones(()))  # 0.9^t and 0.999^t
        self.means = nn.ParameterList(torch.zeros_like(parameter) for parameter in network.parameters())
        self.squares = copy.deepcopy(self.means)

    def minimize(self, loss: Callable[..., tuple[Tensor, Metrics]], network: nn.Module, *inputs: Any) -> Metrics:
        """One step on `loss(params, *inputs)`, for the parameters of `network` and no others."""
        params = dict(network.named_parameters())
        gradients, metrics = grad(loss, has_aux=True)(params, *inputs)
        step_size = self.lr / (1 - self.mean_bias.mul_(0.9))
        square_scale = 1 / (1 - self.square_bias.mul_(0.999))
        for name, mean, square in zip(params, self.means, self.squares, strict=True):
            mean.copy_(0.9 * mean + 0.1 * gradients[name])
            square.copy_(0.999 * square + 0.001 * gradients[name].square())
            params[name].sub_(step_size * mean / ((square_scale * square).sqrt() + 1e-8))
        return metrics


class Bootstrap:
    """Each critic's resample of the data, held as counts. It follows from the seed and the step, so is not saved."""

    def __init__(self, config: Config, rows: int, device: torch.device) -> None:
        self.config, self.period = config, -1
        self.counts = torch.ones(config.n_critics, rows, dtype=torch.uint8, device=device)

    def redraw_if_due(self, step: int) -> None:
        period = (step - 1) // self.config.bootstrap_resample_freq
        if self.config.bootstrap and period != self.period:
            self.period, rows, device = period, self.counts.shape[1], self.counts.device
            generator = torch.Generator(device).manual_seed(derive_seed(self.config.seed, "bootstrap", period))
            for counts in self.counts:  # in place, so that a CUDA graph sees the new draw
                draws = torch.randint(rows, (rows,), generator=generator, device=device)
                counts.copy_(draws.bincount(minlength=rows))


class Agent(nn.Module):
    """The networks, their optimisers and the update. Its state_dict is what a checkpoint keeps."""

    def __init__(self, config: Config, data: "Data") -> None:
        super().__init__()
        torch.manual_seed(config.seed)
        self.config, self.data, device = config, data, data.rewards.device
        (rows, state_dim), action_dim = data.observations.shape, data.actions.shape[1]
        hidden = [config.hidden_dim] * 2

        mean, std = data.observations.mean(0), data.observations.std(0, correction=0) + 1e-3
        self.state_scaler = Scaler(mean, std) if config.normalize else Scaler(mean.zero_(), std.fill_(1))
        self.action_scaler = Scaler((data.action_high + data.action_low) / 2, (data.action_high - data.action_low) / 2)
        self.bootstrap = Bootstrap(config, rows, device)

        self.actor = Actor([state_dim, *hidden, action_dim])
        self.critics = Critics(
            [MLP([state_dim + action_dim, *hidden, 1], config.critic_layer_norm) for _ in range(config.n_critics)]
        )
        self.target_actor, self.target_critics = copy.deepcopy(self.actor), copy.deepcopy(self.critics)
        self.actor_adam, self.critic_adam = Adam(self.actor, config.policy_lr), Adam(self.critics, config.qf_lr)
        self.requires_grad_(False).to(device)  # gradients come from torch.func.grad, never from backward()

    def policy(self) -> Policy:
        return Policy(self.state_scaler, self.actor, self.action_scaler)

    def draw(self) -> tuple[Tensor, Tensor]:
        """An update's random numbers: its rows, and its noise. Given these, it is deterministic."""
        (rows, action_dim), size, device = self.data.actions.shape, self.config.batch_size, self.data.actions.device
        return torch.randint(rows, (size,), device=device), torch.randn(size, action_dim, device=device)

    def batch(self, rows: Tensor) -> Batch:
        return Batch(
            states=self.state_scaler(self.data.observations[rows]),
            actions=self.action_scaler(self.data.actions[rows]),
            rewards=self.data.rewards[rows],
            next_states=self.state_scaler(self.data.next_observations[rows]),
            terminals=self.data.terminals[rows].float(),
            counts=self.bootstrap.counts[:, rows].float(),
        )

    def bellman_target(self, batch: Batch, noise: Tensor) -> Tensor:
        """y = r + discount (1 - terminal) min_i Q'_i(s', pi'(s') + clipped noise)"""
        noise = (self.config.policy_noise * noise).clamp(-self.config.noise_clip, self.config.noise_clip)
        next_actions = (self.target_actor(batch.next_states) + noise).clamp(-1, 1)
        next_q = self.target_critics(batch.next_states, next_actions).amin(0)
        return batch.rewards + self.config.discount * (1 - batch.terminals) * next_q

    def critic_loss(self, params: Params, batch: Batch, target: Tensor) -> tuple[Tensor, Metrics]:
        """sum_i mean count_i (Q_i(s, a) - y)^2"""
        q = functional_call(self.critics, params, (batch.states, batch.actions))  # [critics, batch]
        loss = (batch.counts * (q - target).square()).mean(1).sum()
        return loss, {"critic_loss": loss, "q_mean": q.mean()}

    def actor_loss(self, params: Params, batch: Batch) -> tuple[Tensor, Metrics]:
        """TD3+BC: -alpha mean Q_0(s, pi(s)) / mean |Q_0| + mean (pi(s) - a)^2"""
        actions = functional_call(self.actor, params, batch.states)
        q = self.critics(batch.states, actions, which=slice(1))  # [1, batch]
        cloning = (actions - batch.actions).square().mean()
        loss = -self.config.alpha * q.mean() / q.abs().mean().detach() + cloning
        return loss, {"actor_loss": loss, "bc_error": cloning}

    def update(self, rows: Tensor, noise: Tensor, train_actor: bool) -> Metrics:
        batch = self.batch(rows)
        metrics = self.critic_adam.minimize(self.critic_loss, self.critics, batch, self.bellman_target(batch, noise))
        if not train_actor:
            return metrics
        metrics |= self.actor_adam.minimize(self.actor_loss, self.actor, batch)
        for target, online in (self.target_actor, self.actor), (self.target_critics, self.critics):  # Polyak averaging
            for old, new in zip(target.parameters(), online.parameters(), strict=True):
                old.add_(self.config.tau * (new - old))
        return metrics


def training_rewards(config: Config, data: "Data") -> Tensor:
    """What the critics learn from. Evaluation always uses the environment's own rewards."""
    if not config.normalize_reward:
        return data.rewards
    if "antmaze" in config.env:
        return data.rewards - 1
    spread = float(np.ptp(data.returns))
    require(spread > 0, "normalize_reward needs episodes whose returns differ")
    return data.rewards * (1000 / spread)


# ------------------------------------- The harness: identical in every script -------------------------------------

# In order: errors, settings, the device, data, evaluation, files, and `Run`, which ties them together. Of the algorithm
# it uses `Config`, `RANGES`, the constants at the top, and an agent's `policy()` and `state_dict()`.

SCRIPTS = ("td3_bc", "cure_td3_bc", "cql", "cure_cql", "mopo", "moba")  # the sections that a config may have
FORMAT = 1  # of checkpoint.pt and result.json
SCRIPT_SHA256 = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
LIBRARIES = ("torch", "numpy", "gymnasium", "mujoco")  # whose versions a result records
CHECKPOINT_SECONDS = 240  # leaves a minute for the update or evaluation under way
# Settings that say where a run happens and how it is shown, not what it is. They stay out of its folder's digest.
INCIDENTAL = "device threads compile existing log_freq name track project group dataset checkpoints_path load_model"
INCIDENTAL += " model_cache"


def require(condition: object, message: str) -> None:
    """Stop with a one-line error unless the condition holds."""
    if not condition:
        sys.exit(f"error: {message}")


@contextmanager
def blame(subject: str, limit: int | None = None) -> Iterator[None]:
    """The one handler of library errors. It wraps input and output only: a bug in the update keeps its traceback."""
    try:
        yield
    except Exception as error:
        sys.exit(f"error: {subject}: {(str(error) or type(error).__name__)[:limit]}")


def suggest(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {nearest}?" for nearest in difflib.get_close_matches(word, list(known), n=1))


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, such as (seed, "episode", 3), so that no purpose shifts another's random numbers."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def yaml_text(node: yaml.Node | None) -> Any:
    """A YAML tree with its scalars as text, so that a setting's type decides what `007`, `no` and `1e6` mean."""
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [yaml_text(item) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    keys = [key.value for key, _ in node.value]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{repeated[0]} appears twice")
    return {key.value: yaml_text(value) for key, value in node.value}


def read_config(path: str) -> dict[str, Any]:
    """A file's settings for this script, as text: its top level, and over that the sections in SECTIONS."""
    with blame(f"config {path}"), Path(path).expanduser().open("rb") as file:
        top = yaml_text(yaml.compose(file)) or {}
    require(isinstance(top, dict), f"config {path} must hold `setting: value` lines")
    sections = {name: top.pop(name, None) or {} for name in dict.fromkeys(SCRIPTS + SECTIONS)}
    for name, section in sections.items():
        require(isinstance(section, dict), f"config {path}: the section {name} must hold `setting: value` lines")
    return top | {key: value for name in SECTIONS for key, value in sections[name].items()}


def decode(kind: type, text: Any) -> Any:
    """Stricter than pyrallis, to which `flase` is true and 2.7 is a whole number."""
    if kind is list:  # of numbers; a flag gives it as text, with or without brackets
        return [decode(float, item) for item in (re.findall(r"[^][,\s]+", text) if isinstance(text, str) else text)]
    if not isinstance(text, str):
        raise ValueError("must be a single value")
    if kind is str:
        return text
    with suppress(ValueError, yaml.YAMLError):
        value = yaml.safe_load(text) if kind is bool else float(text.replace(".inf", "inf"))
        if kind is float or (value in (True, False) if kind is bool else value.is_integer()):
            return kind(value)
    wording = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
    raise ValueError(f"must be {wording}, not {text!r}")


def parse_config(argv: list[str] | None = None) -> Config:
    """Later wins: the defaults; each config in turn, its top level and then its sections; the flags."""
    files: dict[str, Any] = {}
    words, flags, defaults = iter(sys.argv[1:] if argv is None else argv), {}, asdict(Config())
    for word in words:
        if word in ("-h", "--help"):
            usage = "%(prog)s [--config FILE]... [--SETTING VALUE]...  (later configs win, then flags)"
            pyrallis.argparsing.ArgumentParser(Config, usage=usage, description=__doc__).parse_args(["--help"])
        flag, equals, text = word.partition("=")
        text = text if equals else next(words, "--")
        require(flag.startswith("--") and (equals or not text.startswith("--")), f"{word}: flags read --setting value")
        if flag in ("--config", "--config_path"):
            files |= read_config(text)
        else:
            flags[flag[2:]] = text
    settings = {}
    for key, text in (files | flags).items():
        if key in IGNORED:
            require(IGNORED[key] in (None, text), f"{key} does nothing here, so it can only be {IGNORED[key]}")
            print(f"note: {key} has no effect here", file=sys.stderr)
            continue
        require(key in defaults, f"unknown setting {key}{suggest(key, [*defaults, *SCRIPTS, *SECTIONS, 'config'])}")
        with blame(key):
            settings[key] = defaults[key] if text is None else decode(type(defaults[key]), text)
    config = pyrallis.decode(Config, settings)
    for wording, holds, keys in RANGES:
        for key in keys.split():
            require(holds(getattr(config, key), config), f"{key} must be {wording}, not {getattr(config, key)!r}")
    require(config.env or config.dataset, "nothing to train on: pass --config, --env or --dataset (see --help)")
    return config


def choose_device(config: Config) -> torch.device:
    torch.set_num_threads(config.threads)
    gpus = torch.cuda.device_count()
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(config.device.partition(":")[2] or 0)
    require(index < gpus, f"device {config.device} is not available: PyTorch sees {gpus} GPUs; try --device cpu")
    with blame(f"device {config.device}"):
        torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def set_precision(network: nn.Module, precision: str) -> None:
    """A module opts into bf16 by having a `dtype` attribute, as MLP does."""
    module: Any
    for module in network.modules():
        if "dtype" in vars(module):
            module.dtype = torch.bfloat16 if precision == "bf16" else torch.float32


def tune_cpu(cleanup: ExitStack) -> None:
    """Settings of the process that speed up a CPU's updates, and leave their mathematics alone."""
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into denormals, which are slow
    cleanup.callback(torch.set_flush_denormal, False)
    if platform.libc_ver()[0] == "glibc":  # keep freed memory, or each update faults its tensors' pages in anew
        for option, value in (-1, 2**30), (-4, 0):  # M_TRIM_THRESHOLD, M_MMAP_MAX
            ctypes.CDLL(None).mallopt(option, value)
    has, onednn = torch.cpu.get_capabilities(), torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    if has.get("avx512_bf16") and not has.get("amx_bf16"):  # AMD's Zen 4 and later, where oneDNN outruns MKL
        before, onednn.fp32_precision = onednn.fp32_precision, "bf16"  # sends fp32 products to oneDNN
        cleanup.callback(setattr, onednn, "fp32_precision", before)
        probe = torch.full((256, 256), 1 + 2**-23)
        if not probe.equal(probe @ torch.eye(256)):  # that also allows it to round them, which it must not do
            onednn.fp32_precision = before


def make_envs(config: Config) -> list[Any]:
    """The environments that an evaluation steps side by side; none where `env` is empty."""
    if not config.env:
        return []
    if config.env not in gym.registry:
        sys.path.append(os.getcwd())  # where a user's own module is likeliest to be
        with blame(f"env {config.env} is unknown to Gymnasium, and env_package {config.env_package} does not load"):
            importlib.import_module(config.env_package)
    require(config.env in gym.registry, f"unknown env {config.env}{suggest(config.env, gym.registry)}")
    with blame(f"env {config.env}"):
        envs = [gym.make(config.env) for _ in range(min(config.n_episodes, 25))]
    for what, space in ("observations", envs[0].observation_space), ("actions", envs[0].action_space):
        require(isinstance(space, gym.spaces.Box), f"{config.env} has {type(space).__name__} {what}; only Box works")
    return envs


@dataclass
class Data:
    """Transitions in the file's order and units, on the training device."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    terminals: Tensor
    ends: Tensor  # whether the row is its episode's last
    action_low: Tensor
    action_high: Tensor
    returns: np.ndarray  # of the whole episodes
    sha256: str
    origin: str


def read_arrays(source: Any) -> dict[str, np.ndarray]:
    """D4RL's arrays from an HDF5 file or a dictionary, checked, as float32 [rows, columns]."""
    keys = ["observations", "actions", "rewards", "terminals"]
    keys += [key for key in ("next_observations", "timeouts") if key in source]
    if missing := [key for key in keys if not getattr(source.get(key), "shape", None)]:
        raise ValueError(f"it has no array named {missing[0]}, among: {', '.join(list(source)[:12])}")
    if len({len(source[key]) for key in keys}) > 1:
        raise ValueError("its arrays differ in length: " + ", ".join(f"{key} {len(source[key])}" for key in keys))
    if not len(source["rewards"]):
        raise ValueError("it has no rows")
    needed = 8 * sum(math.prod(source[key].shape) for key in keys)  # float32, and one copy while loading
    if needed > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(f"its arrays need {needed / 1e9:,.0f} GB of memory; this machine has {memory / 1e9:.0f}")
    arrays = {}
    for key in keys:
        if source[key].dtype.kind not in "biuf":
            raise ValueError(f"{key} must hold numbers, not {source[key].dtype}")
        arrays[key] = array = np.asarray(source[key][:], np.float32).reshape(len(source[key]), -1)
        if not (finite := np.isfinite(array).all(1)).all():
            raise ValueError(f"{key} has NaN or infinity in row {finite.argmin()}")
        width = arrays["observations"].shape[1] if key == "next_observations" else 1
        if key not in ("observations", "actions") and array.shape[1] != width:
            raise ValueError(f"{key} has {array.shape[1]} columns, not {width}")
    return arrays


def find_episodes(arrays: dict[str, np.ndarray], limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Which rows end an episode, and the returns of the whole episodes (of the only one, if that is cut short)."""
    terminals, stored_next = arrays["terminals"][:, 0] != 0, arrays.get("next_observations")
    ends = terminals.copy()
    if "timeouts" in arrays:
        timeouts = arrays["timeouts"][:, 0] != 0
        # AntMaze's terminals come in runs, for as long as the ant is near the goal, and end no episode.
        in_runs = stored_next is None and 2 * (terminals[1:] & terminals[:-1]).sum() >= terminals.sum()
        ends = timeouts if in_runs and timeouts.any() else ends | timeouts
    elif stored_next is not None:
        ends[:-1] |= (stored_next[:-1] != arrays["observations"][1:]).any(1)
    elif limit:
        for start, stop in pairwise([0, *(np.flatnonzero(terminals) + 1), len(ends)]):
            ends[start + limit - 1 : stop : limit] = True
    else:
        print("note: with no timeouts, next_observations or step limit, only terminals end episodes", file=sys.stderr)
    episode, starts = ends.cumsum() - ends, np.flatnonzero(np.r_[True, ends[:-1]])
    ends[-1] |= len(ends) - starts[-1] == limit or len(starts) == 1
    passed = terminals.cumsum() - terminals  # as in the simulator, a return stops at the episode's first terminal
    returns = np.bincount(episode, arrays["rewards"][:, 0] * (passed == passed[starts][episode]))
    return np.r_[ends[:-1], True], returns[: ends.sum()]


def action_bounds(arrays: dict[str, np.ndarray], env: Any) -> tuple[np.ndarray, np.ndarray]:
    """The environment's bounds where it has them, else the data's range. Checks that the two belong together."""
    actions = arrays["actions"]
    low, high = actions.min(0), actions.max(0)
    if env is None:
        return low, high
    for key, space in ("observations", env.observation_space), ("actions", env.action_space):
        if arrays[key].shape[1] != space.low.size:
            raise ValueError(f"its {key} have size {arrays[key].shape[1]}, but {env.spec.id}'s have {space.low.size}")
    bounds = env.action_space.low.ravel().astype(np.float32), env.action_space.high.ravel().astype(np.float32)
    low, high = np.where(np.isfinite(bounds), bounds, (low, high))
    if len(far := np.argwhere(np.abs(actions - actions.clip(low, high)) > (high - low) / 4)):
        row, i = far[0]
        raise ValueError(f"actions has {actions[row, i]:g} in row {row}, far outside [{low[i]:g}, {high[i]:g}]")
    return low, high


def load_data(config: Config, envs: list[Any], device: torch.device) -> Data:
    env = envs[0] if envs else None
    require(config.dataset or hasattr(envs[0].unwrapped, "get_dataset"), f"{config.env} has no data: pass --dataset")
    with blame(f"dataset {config.dataset or config.env}"), ExitStack() as stack:
        if config.dataset:
            Path(config.dataset).expanduser().open("rb").close()  # says more plainly than HDF5 what is wrong
            require(h5py.is_hdf5(Path(config.dataset).expanduser()), f"dataset {config.dataset} is not an HDF5 file")
            source, origin = stack.enter_context(h5py.File(Path(config.dataset).expanduser())), "not recorded"
        else:
            source, origin = envs[0].unwrapped.get_dataset(), "the task's own"
        recorded = np.asarray(source.get("metadata/origin", origin)).item()
        origin = recorded.decode(errors="replace") if isinstance(recorded, bytes) else str(recorded)
        arrays = read_arrays(source)
        low, high = action_bounds(arrays, env)
        ends, returns = find_episodes(arrays, env.spec.max_episode_steps if env else None)

        observations, terminals = arrays["observations"], arrays["terminals"][:, 0] != 0
        columns = [observations, arrays["actions"].clip(low, high), arrays["rewards"][:, 0]]
        if "next_observations" in arrays:
            columns += [arrays["next_observations"], terminals, ends]
        else:  # The next state is the next row. An episode's last row has none, and stays only if it needs none.
            keep = terminals | ~ends
            columns += [observations[np.arange(len(ends)) + ~ends], terminals, ends | np.r_[~keep[1:], True]]
            columns = [column[keep] for column in columns]
            require(keep.any(), f"dataset {config.dataset or config.env} has no row with a next state")
        digest = hashlib.sha256(repr([column.shape for column in columns]).encode())
        for column in columns:
            digest.update(np.ascontiguousarray(column).data)
        fields: list[Any] = [torch.from_numpy(array).to(device) for array in (*columns, low, high)]
    fields += [returns, digest.hexdigest(), origin]
    return Data(*fields)


@torch.no_grad()
def evaluate(policy: Policy, envs: list[Any], config: Config) -> float:
    """The mean return. Every evaluation of a run has the same starts, and none draws from training's generators."""
    seeds = [derive_seed(config.seed, "episode", episode) for episode in range(config.n_episodes)]
    space, total = envs[0].action_space, 0.0
    with tqdm(total=len(seeds), desc="evaluating", unit="episode", leave=False, delay=3, disable=None) as bar:
        for first in range(0, len(seeds), len(envs)):
            starts = [env.reset(seed=seed)[0].ravel() for env, seed in zip(envs, seeds[first:], strict=False)]
            observations, memory = np.array(starts, np.float32), torch.zeros(len(starts), policy.memory_size)
            running = list(range(len(starts)))
            while running:
                actions, memory = policy(torch.from_numpy(observations), memory)
                actions = actions.numpy().reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)
                for i in running.copy():
                    observation, reward, terminated, truncated, _ = envs[i].step(actions[i])
                    observations[i], total = observation.ravel(), total + float(reward)
                    if terminated or truncated:
                        running.remove(i)
                        bar.update()
    return total / len(seeds)


def export(policy: Policy, observation_size: int) -> bytes:
    """The content of policy.pt2, which takes a batch of any size."""
    example = [torch.zeros(2, size) for size in (observation_size, policy.memory_size) if size]
    batch, archive = torch.export.Dim("batch"), io.BytesIO()
    torch.export.save(torch.export.export(policy, (*example,), dynamic_shapes=[{0: batch}] * len(example)), archive)
    return archive.getvalue()


def write_whole(path: Path, content: bytes) -> None:
    """After a kill or a full disk, `path` holds the old content or the new."""
    partial = Path(f"{path}.part")
    with blame(f"cannot write {path}"), ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def read_record(path: Path, algorithm: str = ALGORITHM) -> dict[str, Any]:
    """A checkpoint or a result.json, if it is whole and for this script to read."""
    require(path.exists(), f"{path} does not exist")
    with blame(f"{path} is damaged, or is not a file that a run wrote"):
        if path.suffix == ".json":
            record = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                require(not archive.testzip(), f"{path} is damaged: a checksum does not match")
            objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            require(not objects, f"{path} is not a file that a run wrote: it holds Python objects, {objects}")
            record = torch.load(path, map_location="cpu", weights_only=True)
        require(record["format"] <= FORMAT, f"{path} has format {record['format']}, newer than this script's {FORMAT}")
        require(record["algorithm"] == algorithm, f"{path} is from {record['algorithm']}, not {algorithm}")
    return record


def cuda_graph(step: Callable[[], Metrics]) -> Callable[[], Metrics]:
    """Record `step`'s kernels once, to replay them without Python. Each replay draws fresh random numbers."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # libraries set themselves up in a stream's first calls, which cannot be recorded
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        metrics = step()

    def replay() -> Metrics:
        graph.replay()
        return metrics  # the same tensors, overwritten

    return replay


def run_folder(config: Config, *sources: object) -> Path:
    """The same command finds the same folder, on any node and in any release; other data or settings never do."""
    defaults = {key: value for key, value in asdict(Config()).items() if key not in INCIDENTAL.split()}
    changed = {key: getattr(config, key) for key, default in defaults.items() if getattr(config, key) != default}
    digest = hashlib.sha256(json.dumps([ALGORITHM, sources, changed], sort_keys=True).encode()).hexdigest()[:10]
    name = f"{config.name or Path(__file__).stem}-{config.env or 'noenv'}-seed{config.seed}-{digest}"
    return Path(config.checkpoints_path).expanduser() / re.sub(r"[^\w.+-]", "_", name)


def claim(folder: Path, restart: bool, cleanup: ExitStack) -> None:
    """Lock the run folder against a second process. A restart first moves an earlier run aside."""
    with blame(f"cannot write to the run folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            cleanup.enter_context(filelock.FileLock(folder / ".lock", timeout=0))
        except filelock.Timeout:
            sys.exit(f"error: another process is running in {folder}")
        if restart and any(folder.glob("[!.]*")):
            aside = next(path for n in count(1) if not (path := Path(f"{folder}.old{n}")).exists())
            print(f"Moved the earlier run to {folder.rename(aside)}")
            claim(folder, False, cleanup)


@dataclass
class Progress:
    """What a checkpoint keeps beside the agent and the random generator."""

    precision: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    step: int = 0
    first_step: int = 0  # above 0 after load_model
    wall_seconds: float = 0.0
    latest: dict[str, Any] = field(default_factory=dict)  # the metrics as last read back
    log: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl


class Run:
    """A run folder and the schedule around the updates: resuming, logging, evaluating, saving and stopping."""

    def __init__(self, config: Config, data: Data, agent: Agent, envs: list[Any], cleanup: ExitStack) -> None:
        self.config, self.data, self.agent, self.envs, self.device = config, data, agent, envs, data.rewards.device
        self.cleanup, self.signal, self.interruptible = cleanup, 0, False
        self.metrics: Metrics = {}  # the newest value of each, still on the device
        self.header = {"format": FORMAT, "algorithm": ALGORITHM, "seed": config.seed, "script_sha256": SCRIPT_SHA256}
        self.progress = Progress(config.precision.replace("auto", "bf16" if has_bf16(self.device) else "fp32"))
        self.folder = run_folder(config, data.sha256)
        torch.manual_seed(derive_seed(config.seed, "training"))
        if config.load_model:
            source = Path(config.load_model).expanduser()
            source = source / "checkpoint.pt" if source.is_dir() else source
            loaded = self.restore(read_record(source), source)
            self.progress.step = self.progress.first_step = loaded.step
            self.folder = run_folder(config, data.sha256, loaded.id, loaded.step)

        claim(self.folder, config.existing == "restart", cleanup)
        result, checkpoint = self.folder / "result.json", self.folder / "checkpoint.pt"
        self.result = read_record(result) if result.exists() else {}
        if earlier := self.result or (checkpoint.exists() and read_record(checkpoint)):
            require(
                earlier.get("script_sha256") == SCRIPT_SHA256 or config.existing == "resume",
                f"this script has changed since it wrote {self.folder}. Pass --existing resume to go on with that run, "
                "or --existing restart to move it aside and start again.",
            )
            self.progress = Progress(earlier["precision"]) if self.result else self.restore(earlier, checkpoint)
            print("This run has finished." if self.result else f"Resuming after update {self.progress.step:,}.")
        set_precision(agent, self.progress.precision)
        self.started = time.time() - self.progress.wall_seconds
        self.last_step = self.progress.first_step + config.max_timesteps
        print(f"Data: {len(data.rewards):,} transitions, {len(data.returns):,} episodes, ", end="")
        print(f"mean {self.describe(data.returns.mean())}\nOrigin: {data.origin}")
        print(f"Device: {self.device}, precision {self.progress.precision}\nRun folder: {self.folder}", flush=True)
        if not self.result:
            self.start()

    def score(self, total_reward: float | None) -> float | None:
        if total_reward is None or not (self.envs and hasattr(self.envs[0].unwrapped, "get_normalized_score")):
            return None
        return 100 * float(self.envs[0].unwrapped.get_normalized_score(total_reward))

    def describe(self, total_reward: float) -> str:
        score = self.score(total_reward)
        return f"return {total_reward:.1f}" if score is None else f"score {score:.1f} (return {total_reward:.1f})"

    def snapshot(self) -> dict[str, Any]:
        self.progress.wall_seconds = time.time() - self.started
        rng = {self.device.type: (torch.cuda if self.device.type == "cuda" else torch).get_rng_state()}
        return self.header | {"agent": self.agent.state_dict(), "rng": rng, "progress": vars(self.progress)}

    def restore(self, snapshot: dict[str, Any], source: object = "the snapshot") -> Progress:
        with blame(f"{source} does not fit these settings and data", limit=250):
            self.agent.load_state_dict(snapshot["agent"])
            progress = Progress(**snapshot["progress"])
            torch.manual_seed(derive_seed(self.config.seed, progress.step))  # for another seed or kind of device
            if snapshot["seed"] == self.config.seed and self.device.type in snapshot["rng"]:
                (torch.cuda if self.device.type == "cuda" else torch).set_rng_state(snapshot["rng"][self.device.type])
        return progress

    def save(self) -> None:
        """Write the checkpoint, and exit if a signal has asked for that."""
        self.read_metrics()
        torch.save(self.snapshot(), archive := io.BytesIO())
        write_whole(self.folder / "checkpoint.pt", archive.getvalue())
        self.saved = time.time()
        if self.signal:
            tqdm.write(f"Saved after update {self.progress.step:,}. The same command resumes.", file=sys.stderr)
            sys.exit(128 + self.signal)

    def on_signal(self, number: int, frame: object) -> None:
        self.signal, at_once, self.interruptible = number, self.interruptible, False
        if at_once:
            raise KeyboardInterrupt

    @contextmanager
    def aside(self) -> Iterator[None]:
        """A block that leaves no trace on training. A signal cuts it short, whereas it waits for an update."""
        before = self.snapshot() | {"agent": copy.deepcopy(self.agent.state_dict())}
        with suppress(KeyboardInterrupt):
            self.interruptible = True
            yield
            self.interruptible = False
        self.restore(before)
        if self.signal:
            self.save()
        self.timed_from = self.progress.step, time.perf_counter()

    def prepare(self, function: Callable[..., Metrics], draw: Callable, **options: Any) -> Callable[[], Metrics]:
        """`function(*draw(), **options)` as one compiled graph, and one CUDA graph. The warm-up is undone."""
        if self.compiles:
            # GCC 12 and 13 can drop stores that a bf16 transpose needs. -fno-dse stops that; it rides on another flag.
            gcc = importlib.import_module("torch._inductor.cpp_builder").is_gcc()
            flags: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "off -fno-dse" if gcc else "off"}
            function = torch.compile(function, fullgraph=True, dynamic=False, options=flags)

        def step() -> Metrics:
            return function(*draw(), **options)

        self.bar.set_postfix_str("compiling, which can take minutes" if self.compiles else "warming up")
        with self.aside():
            step()
            replay = cuda_graph(step) if self.config.compile and self.device.type == "cuda" else step
        self.bar.set_postfix_str("", refresh=False)
        return replay

    def accelerate(self, update: Callable[..., Metrics], draw: Callable[[], Any]) -> Callable[..., None]:
        """The update, prepared once for each choice of its options, with its metrics kept for the log."""
        prepared = cache(lambda **options: self.prepare(update, draw, **options))
        return lambda **options: self.metrics.update(prepared(**options)())

    def read_metrics(self) -> None:
        """Where training waits for the device, and where it stops if it has blown up."""
        tensors = self.metrics | self.agent.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).tolist()
        if not all(finite):
            what = f"{list(tensors)[finite.index(False)]} is not finite after update {self.progress.step:,}"
            sys.exit(f"error: {what}. The run stops; its last good checkpoint, if it has one, stays in {self.folder}")
        self.progress.latest |= {key: value.tolist() for key, value in self.metrics.items()}
        if updates := self.progress.step - self.timed_from[0]:
            self.progress.latest["steps_per_second"] = updates / (time.perf_counter() - self.timed_from[1])
        self.timed_from = self.progress.step, time.perf_counter()

    def cpu_policy(self) -> Policy:
        policy = copy.deepcopy(self.agent.policy()).cpu()
        set_precision(policy, "fp32")
        return policy

    def report(self) -> None:
        """Log, evaluate and save, where the step calls for it."""
        step, log = self.progress.step, self.progress.log
        new = step > (log[-1]["step"] if log else self.progress.first_step)
        evaluation = new and (step % self.config.eval_freq == 0 or step == self.last_step)
        if (evaluation or (new and step % self.config.log_freq == 0)) and not self.signal:
            self.read_metrics()
            row = {"step": step, **self.progress.latest}
            if evaluation and self.envs:
                with self.aside():
                    row["eval_return"] = evaluate(self.cpu_policy(), self.envs, self.config)
                if (score := self.score(row["eval_return"])) is not None:
                    row["d4rl_normalized_score"] = score
                self.bar.set_postfix_str(self.describe(row["eval_return"]))
            log.append(row)
            with blame(f"cannot write to {self.folder}"), (self.folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(row), file=file)
            if self.config.track:
                self.tracker.log(dict(row), step=step, commit=True)
        if evaluation or self.signal or time.time() - self.saved > CHECKPOINT_SECONDS:
            self.save()
            self.timed_from = step, time.perf_counter()

    def start(self) -> None:
        """Write the folder's first files, and set up wandb, the compiler and the signal handlers."""
        config, progress, cleanup = self.config, self.progress, self.cleanup
        settings = asdict(config) | {"existing": "auto"}  # reusing the file must not restart the run
        write_whole(self.folder / "config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
        # Lines written after the checkpoint go: their updates will be made again.
        write_whole(self.folder / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in progress.log).encode())
        if config.track:
            with blame("wandb"):
                names = {"project": config.project, "group": config.group or None, "name": self.folder.name}
                names |= {"id": progress.id, "resume": "allow", "dir": str(self.folder)}
                self.tracker = cleanup.enter_context(importlib.import_module("wandb").init(**names, config=settings))
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        headers = Path(sysconfig.get_path("include"), "Python.h")
        self.compiles = config.compile and shutil.which(compiler) and headers.exists()
        if config.compile and not self.compiles:
            print(f"note: no C++ compiler ({compiler}) or no Python.h, so the update runs uncompiled", file=sys.stderr)
        for number in signal.SIGINT, signal.SIGTERM:
            cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))
        tune_cpu(cleanup)
        self.saved, self.timed_from = time.time(), (progress.step, time.perf_counter())

    def show(self, **options: Any) -> tqdm:
        """A progress bar, which writes seldom into a job's log."""
        self.bar = tqdm(mininterval=0.5 if sys.stderr.isatty() else 30, miniters=1, **options)
        return self.bar

    def steps(self) -> Iterator[int]:
        """The numbers of the updates still to make. After the last, it writes the policy and the result."""
        if not self.result:
            done = self.progress.step
            with self.show(total=self.last_step, initial=done, unit="update"):
                self.report()  # a signal may have cut this step's evaluation short
                for step in range(done + 1, self.last_step + 1):
                    yield step
                    self.progress.step = step
                    self.bar.update()
                    self.report()
            self.finish()
        if self.result["final_return"] is not None:
            print(f"Final {self.describe(self.result['final_return'])}, the mean of the last evaluations (at most 10)")
            print(f"Data's {self.describe(self.result['dataset_return'])}")
        print(f"Policy: {self.folder / 'policy.pt2'}")

    def finish(self) -> None:
        write_whole(self.folder / "policy.pt2", export(self.cpu_policy(), self.data.observations.shape[1]))
        returns = [row["eval_return"] for row in self.progress.log if "eval_return" in row][-10:]
        final, dataset_return = float(np.mean(returns)) if returns else None, float(self.data.returns.mean())
        versions = {name: sys.modules[name].__version__ for name in LIBRARIES if sys.modules.get(name)}
        self.result = self.header | {
            "env": self.config.env,
            "steps": self.progress.step,
            "final_return": final,
            "final_score": self.score(final),
            "last_evaluation": self.progress.log[-1],
            "dataset_return": dataset_return,
            "dataset_score": self.score(dataset_return),
            "dataset_sha256": self.data.sha256,
            "dataset_origin": self.data.origin,
            "versions": {"python": platform.python_version(), **versions},
            "device": torch.cuda.get_device_name() if self.device.type == "cuda" else "cpu",
            "precision": self.progress.precision,
            "wall_seconds": time.time() - self.started,
        }
        write_whole(self.folder / "result.json", (json.dumps(self.result, indent=2) + "\n").encode())


# ------------------------------------------------------ Main ------------------------------------------------------


def main(argv: list[str] | None = None) -> None:
    config = parse_config(argv)
    device = choose_device(config)
    envs = make_envs(config)
    data = load_data(config, envs, device)
    data.rewards = training_rewards(config, data)
    agent = Agent(config, data)
    largest_reward, warned = float(data.rewards.abs().max()), False

    with ExitStack() as cleanup:
        run = Run(config, data, agent, envs, cleanup)
        update = run.accelerate(agent.update, agent.draw)
        for step in run.steps():  # logs, evaluates and saves between the updates
            agent.bootstrap.redraw_if_due(step)
            update(train_actor=step % config.policy_freq == 0)
            if not warned and run.progress.latest.get("q_mean", 0) * (1 - config.discount) > largest_reward:
                warned = True
                tqdm.write(
                    "warning: mean Q is more than the data's rewards can add up to, so the critics are diverging. "
                    "The remedy, unless it is on already, is --critic_layer_norm true.",
                    file=sys.stderr,
                )


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until training starts, Ctrl-C has nothing to save
    main()
