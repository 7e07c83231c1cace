"""CURE-CQL: CQL with a penalty weight that follows the critics' disagreement, state by state.

Each critic trains on its own bootstrap resample of the data, so the critics agree where data is
dense and disagree where it is thin. That disagreement, u, sets the weight of CQL's conservative
penalty in each state. No weight of that penalty suits both narrow and broad data, so the default
keeps it light, and holds the policy on a leash to a clone of the data, as CURE-TD3+BC's does.

    clone     mean w |mu(s) - a|^2;  v is the variance that mu leaves unexplained in each action
    policy    pi(s) = tanh(atanh mu(s) + sqrt(v) offset(s)),  d(s) = sum (pi(s) - mu(s))^2 / v
    target    y = the next k rewards + discount^k (mean_i - std_i / 2) Q'_i(s_k, pi(s_k) + noise)
    gap       gap_i = logsumexp over proposals p of (Q_i(s, p) - log density(p)), minus Q_i(s, a)
    Eq. 1     u = std_i Q_i(s, pi(s))
    Eq. 5     critics: sum_i mean count_i ((Q_i(s, a) - y)^2 + alpha(s) gap_i / 100)
    actor     -mean min_i Q_i(s, pi(s)) + lambda mean w d(s)
    leash     lambda rises while mean d is above leash^2 min(1, 3 / actions), or else falls

alpha(s) is cql_alpha u / mean u. w is small in the worse half of the episodes. k is up to `n_step`,
and near 1 on random play. A few rows of each batch estimate the penalty.

With `leash: 0` it is the paper's method, whose settings are in configs/presets/paper.yaml:

    actor     mean (temperature log pi(b|s) - min_i Q_i(s, b)),  b ~ pi(s)
    target    y = r + discount (1 - terminal) min_i Q'_i(s', a'),  a' ~ pi(s')
    Eq. 2     alpha = min_alpha + (max_alpha - min_alpha) sigmoid(network(s, u))
    Eq. 3     target = min_alpha + (max_alpha - min_alpha) sigmoid((u - threshold) / threshold)
    Eq. 5     critics: sum_i mean count_i ((Q_i(s, a) - y)^2 + alpha gap_i)

Rishav, Michalski and Ebrahimi Kahou, "Bootstrap Ensemble Uncertainty for State-Adaptive
Regularization in Offline Reinforcement Learning", on top of Kumar et al., "Conservative Q-Learning
for Offline Reinforcement Learning" (2020).

    python algorithms/cure_cql.py --config configs/hopper_medium.yaml

In both forms the critics share one minibatch, and each weights a row by how often its resample
holds it, which has the same expected loss. The paper leaves `cql_lagrange` open; here its
multiplier scales alpha.
"""

import ast
import copy
import ctypes
import difflib
import fcntl
import gc
import hashlib
import importlib
import io
import json
import math
import multiprocessing
import os
import platform
import re
import shutil
import signal
import sys
import sysconfig
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import count, pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from types import UnionType
from typing import Any, BinaryIO, NamedTuple, Self, cast, get_origin, get_type_hints

os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # or a GPU needs a C compiler, even for bmm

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

# Read as far as `train`. The harness after it loads the data and keeps the run folder.

ALGORITHM = "cure_cql"  # its name in results, which a copy should change
SECTIONS = ["cql", "cure_cql"]  # of a config; a section named as this file comes last
# Settings of CORL that have no effect here, each with its only value, or None for any.
IGNORED = {"buffer_size": None, "bc_steps": "0"}
# Settings that are already in the weights, so that `load_model` cannot change them.
SET_AT_THE_START = ["normalize", "orthogonal_init", "policy_log_std_multiplier"]
COMPILE_FROM = 1000  # updates; fewer are over sooner without compiling


@dataclass
class Config:
    env: str = ""  # Gymnasium environment; empty trains on `dataset` without evaluating
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # arguments of gym.make
    env_package: str = "offline_tasks"  # module to import when `env` is not registered
    dataset: str = ""  # HDF5 file in D4RL's layout; empty means the environment's own
    action_low: list[float] = field(default_factory=list)  # unless the environment's or the data's
    action_high: list[float] = field(default_factory=list)  # likewise; one number, or one an action
    normalize: bool = True  # standardise the states
    normalize_reward: bool = False  # scale the range of episode returns to 1000 (not on AntMaze)
    reward_scale: float = 1.0  # multiplies the rewards, after normalize_reward
    reward_bias: float = 0.0  # is then added to them

    seed: int = 0  # seeds the weights, the batches and the evaluation
    max_timesteps: int = 1_000_000  # number of updates
    batch_size: int = 256  # rows in an update
    discount: float = 0.995  # weight of the next state's value
    soft_target_update_rate: float = 0.025  # how far the target critics move
    target_update_period: int = 1  # updates between those moves
    policy_lr: float | None = None  # the actor's; null is 1e-3 on the leash, and 3e-5 off it
    qf_lr: float = 1e-3  # learning rate of the critics and the Lagrange multiplier
    use_automatic_entropy_tuning: bool = True  # learn the temperature; otherwise it is 1
    alpha_multiplier: float = 1.0  # multiplies the temperature either way
    backup_entropy: bool = False  # add the entropy bonus to the Bellman target

    cql_alpha: float = 10.0  # CQL's weight on the conservative penalty
    cql_batch_size: int = 16  # rows of the batch that estimate the penalty; 0 means all
    cql_n_actions: int = 10  # proposals from each of three sources; draws of the max backup
    cql_importance_sample: bool = True  # subtract log densities; or else add the data's action
    cql_temp: float = 1.0  # temperature of the logsumexp
    cql_clip_diff_min: float = -math.inf  # lower limit of a state's gap
    cql_clip_diff_max: float = math.inf  # upper limit of a state's gap
    cql_lagrange: bool = False  # learn a multiplier on the penalty, to hold the gap at a target
    cql_target_action_gap: float = -1.0  # the gap that the multiplier aims for
    cql_max_target_backup: bool = False  # back up the best of several next actions

    hidden_dim: int = 256  # width of every hidden layer
    policy_log_std_multiplier: float = 1.0  # start of the trained scale of the actor's log sd
    q_n_hidden_layers: int = 3  # depth of every critic
    orthogonal_init: bool = True  # orthogonal weights in the critics; or else the actor's start
    n_critics: int = 5  # size of the critic ensemble
    critic_layer_norm: bool = True  # LayerNorm before the critics' ReLUs, against runaway Q
    bootstrap: bool = True  # train each critic on its own resample of the data
    bootstrap_resample_freq: int = 5000  # updates between redraws of the resamples

    use_cure: bool = True  # false keeps CQL's fixed `cql_alpha`
    leash: float = 2.0  # distance from the clone, in sds of the data's noise; 0 is the paper's CURE
    n_step: int = 6  # most steps of the data in a Bellman target
    poor_episode_weight: float = 0.03  # w, in the worse half of the episodes
    min_alpha: float = 0.1  # the coefficient's lower bound
    max_alpha: float = 20.0  # the coefficient's upper bound
    cure_alpha_lr: float = 5e-5  # the coefficient network's learning rate
    cure_threshold: bool = True  # false makes Eq. 3 use sigmoid(u)
    cure_quantile: float = 0.9  # the quantile of the batch's u that is Eq. 3's threshold
    cure_stability: str = "anchor"  # anchor pulls the mean to `cql_alpha`; or lagrangian
    cure_stability_weight: float = 0.1  # weight of that term in the coefficient's loss
    cure_target_penalty: float = 15.0  # the mean penalty that the lagrangian term aims for
    cure_constant_alpha: float = 0.0  # when positive, replaces the coefficient, as a control

    device: str = "auto"  # auto, cpu, cuda or cuda:N
    precision: str = "auto"  # of the hidden products: fp32, bf16, or auto for bf16 where it is fast
    compile: bool | None = None  # the update, with a CUDA graph on a GPU; null is for a long run
    threads: int = 1  # CPU threads

    eval_freq: int = 5000  # updates between evaluations
    n_episodes: int = 10  # episodes in an evaluation
    log_freq: int = 1000  # updates between lines of metrics.jsonl
    keep_policies: int = 10  # how many to keep from along the way, evenly spaced
    checkpoint_seconds: float = 240.0  # time between checkpoints
    checkpoints_path: str = "runs"  # where run folders go
    existing: str = "auto"  # an earlier run: resume, restart, or auto to resume on the same code
    load_model: str = ""  # checkpoint to continue from, in a new run of `max_timesteps` updates
    name: str = ""  # start of the run folder's name; empty means this file's name
    track: bool = False  # log to wandb
    project: str = "adaptive-offline-rl"  # wandb project
    group: str = ""  # wandb group

    def __post_init__(self) -> None:
        if self.policy_lr is None:  # a preset could not set it and leave a task's own in force
            self.policy_lr = 1e-3 if self.use_cure and self.leash else 3e-5
        check_range(self, 1, math.inf, "batch_size", "target_update_period", "hidden_dim")
        check_range(self, 1, math.inf, "n_critics", "bootstrap_resample_freq", "cql_n_actions")
        check_range(self, 1, math.inf, "q_n_hidden_layers")
        check_range(self, -math.inf, math.inf, "reward_scale", "reward_bias")
        check_range(self, -math.inf, math.inf, "cql_target_action_gap")
        check_range(self, 0, math.inf, "cql_alpha", "alpha_multiplier", "policy_lr", "qf_lr")
        check_range(self, 0, math.inf, "policy_log_std_multiplier")
        check_range(self, 0, math.inf, "cql_batch_size")
        check_range(self, 1e-9, math.inf, "cql_temp")
        check_range(self, 0, 1, "discount", "soft_target_update_rate")
        clip_is_ordered = self.cql_clip_diff_min < self.cql_clip_diff_max
        require(clip_is_ordered, "cql_clip_diff_min must be below cql_clip_diff_max")
        check_range(self, 0, math.inf, "min_alpha", "max_alpha", "cure_constant_alpha")
        check_range(self, 0, math.inf, "cure_stability_weight", "cure_alpha_lr")
        check_range(self, 0, 1, "cure_quantile")
        check_range(self, 0, math.inf, "leash")
        check_range(self, 1, 100, "n_step")
        check_range(self, 1e-6, 1, "poor_episode_weight")
        require(self.min_alpha <= self.max_alpha, "min_alpha must be at most max_alpha")
        require(self.n_critics >= 2 or not self.use_cure, "n_critics must be at least 2 for CURE")
        check_range(self, -math.inf, math.inf, "cure_target_penalty")
        known = self.cure_stability in ("anchor", "lagrangian")
        require(known, "cure_stability must be anchor or lagrangian")

    def unused(self) -> dict[str, str]:
        """Settings that can have no effect as things stand, each with the switch that says so."""
        unused = {}
        if not self.bootstrap:
            unused["bootstrap_resample_freq"] = "bootstrap"
        if not self.cql_lagrange:
            unused["cql_target_action_gap"] = "cql_lagrange"
        if self.cure_stability == "anchor":
            unused["cure_target_penalty"] = "cure_stability"
        if not self.cure_threshold:
            unused["cure_quantile"] = "cure_threshold"
        network = ["cure_alpha_lr", "cure_threshold", "cure_quantile", "cure_stability_weight"]
        network += ["cure_stability", "cure_target_penalty"]
        entropy = ["use_automatic_entropy_tuning", "alpha_multiplier", "backup_entropy"]
        entropy += ["policy_log_std_multiplier"]
        leashed, bounds = ["n_step", "poor_episode_weight"], ["min_alpha", "max_alpha"]
        if not self.use_cure:
            cure = [*network, *leashed, *bounds, "leash", "cure_constant_alpha"]
            return unused | dict.fromkeys(cure, "use_cure")
        unused |= dict.fromkeys([*network, *entropy] if self.leash else leashed, "leash")
        if self.cure_constant_alpha:
            unused |= dict.fromkeys([*network, *bounds, "cql_alpha"], "cure_constant_alpha")
        elif self.cure_stability == "lagrangian":
            unused["cql_alpha"] = "cure_stability"
        return unused


# --------------------------------------- Networks and data ----------------------------------------


class MLP(nn.Module):
    """Layers on the concatenated inputs.

    Only the products between hidden layers use `dtype`, since bf16 cannot tell 300 from 301.
    """

    def __init__(self, sizes: list[int], layer_norm: bool = False) -> None:
        super().__init__()
        norm = nn.LayerNorm if layer_norm else nn.Identity
        self.hidden = nn.ModuleList(nn.Linear(n_in, n_out) for n_in, n_out in pairwise(sizes[:-1]))
        self.norms = nn.ModuleList(norm(size) for size in sizes[1:-1])
        self.output = nn.Linear(sizes[-2], sizes[-1])
        self.dtype = torch.float32

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, dim=-1)
        for i, (layer, norm) in enumerate(zip(self.hidden, self.norms, strict=True)):
            weight, bias = layer.parameters()
            dtype = self.dtype if i else torch.float32
            x = x.to(dtype) @ weight.T.to(dtype)  # a stack's weight.T is contiguous
            x = F.relu(norm(x.float() + bias))
        return self.output(x)


def initialize(mlp: MLP, orthogonal: bool) -> MLP:
    """The small output layer starts Q-values and mean actions near 0."""
    if orthogonal:
        for layer in mlp.hidden:
            weight, bias = layer.parameters()
            nn.init.orthogonal_(weight, gain=math.sqrt(2))
            nn.init.zeros_(bias)
        nn.init.orthogonal_(mlp.output.weight, gain=0.01)
    else:
        nn.init.xavier_uniform_(mlp.output.weight, gain=0.01)
    nn.init.zeros_(mlp.output.bias)
    return mlp


class Actor(nn.Module):
    """The mean and log sd of a Gaussian. An action is the tanh of a draw from it."""

    def __init__(self, state_dim: int, action_dim: int, config: Config) -> None:
        super().__init__()
        sizes = [state_dim, *[config.hidden_dim] * 3, 2 * action_dim]
        multiplier = float(config.policy_log_std_multiplier)
        self.mlp = initialize(MLP(sizes), orthogonal=False)
        self.log_std_multiplier = nn.Parameter(torch.tensor(multiplier))
        self.log_std_offset = nn.Parameter(torch.tensor(-1.0))

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.mlp(states).chunk(2, dim=-1)
        return mean, (self.log_std_multiplier * raw + self.log_std_offset).clamp(-20, 2)


class LeashedActor(nn.Module):
    """A Gaussian of a fixed sd about a clone of the data, moved in units of the clone's error."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__()
        self.clone, self.offset = MLP(sizes), MLP(sizes)
        self.variance = nn.Parameter(torch.full((sizes[-1],), 0.3))  # v, which no gradient trains
        for parameter in self.offset.output.parameters():
            nn.init.zeros_(parameter)

    def forward(self, states: Tensor, with_clone: bool = False) -> tuple[Tensor, Tensor]:
        clone = self.clone(states)
        mean = clone.detach() + self.variance.detach().sqrt() * self.offset(states)
        return mean, clone if with_clone else torch.full_like(mean, math.log(0.2))


def sample(gaussian: tuple[Tensor, Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions and their log densities in the first rows, from noise [rows, samples, action]."""
    mean, log_std = (x[: len(noise), None] for x in gaussian)
    z = mean + log_std.exp() * noise
    log_normal = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    log_tanh_slope = 2 * (math.log(2) - z - F.softplus(-2 * z))
    return z.tanh(), (log_normal - log_tanh_slope).sum(-1)


class LogScalar(nn.Module):
    """A positive number, trained as its logarithm."""

    def __init__(self, log: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(log))


def stack_members(members: list[MLP]) -> MLP:
    """One network that holds the parameters of all on a leading axis, for torch.vmap."""
    for name, stacked in stack_module_state(list(members))[0].items():
        if stacked.ndim == 3:  # laid out as its gradient will be, so that Adam reads both in order
            stacked = stacked.mT.contiguous().mT
        members[0].get_parameter(name).data = stacked
    return members[0]


class Critics(nn.Module):
    """Independently initialised critics, evaluated as one."""

    def __init__(self, members: list[MLP]) -> None:
        super().__init__()
        self.stack = stack_members(members)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """[critics, batch], or [critics, batch, samples] for several actions a state."""
        if actions.ndim == 3:
            states = states[:, None].expand(-1, actions.shape[1], -1)
        run_each = torch.vmap(lambda member: functional_call(self.stack, member, (states, actions)))
        return run_each(dict(self.stack.named_parameters())).squeeze(-1)


class Coefficient(nn.Module):
    """Eq. 2: the weight alpha(s, u)."""

    def __init__(self, state_dim: int, config: Config) -> None:
        super().__init__()
        self.constant_alpha = config.cure_constant_alpha
        self.low, self.high = constant(config.min_alpha), constant(config.max_alpha)
        self.norm = nn.LayerNorm(state_dim + 1)
        self.mlp = MLP([state_dim + 1, config.hidden_dim, config.hidden_dim, 1])
        for layer in (*self.mlp.hidden, self.mlp.output):
            nn.init.orthogonal_(layer.weight, gain=math.sqrt(2))
            nn.init.zeros_(layer.bias)

    def forward(self, states: Tensor, u: Tensor) -> Tensor:
        if self.constant_alpha:
            return torch.full_like(u, self.constant_alpha)
        inputs = self.norm(torch.cat([states, u[:, None]], dim=-1))
        return self.bounded(self.mlp(inputs).squeeze(-1))

    def bounded(self, x: Tensor) -> Tensor:
        return self.low + (self.high - self.low) * x.sigmoid()


class Scaler(nn.Module):
    """(x - center) / radius, and back. A column with no radius becomes 0."""

    def __init__(self, center: Tensor, radius: Tensor) -> None:
        super().__init__()
        self.center = nn.Buffer(center)
        self.radius = nn.Buffer(radius)

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.center) / self.radius).where(self.radius > 0, 0)

    def invert(self, x: Tensor) -> Tensor:
        return self.center + self.radius * x


class Policy(nn.Module):
    """What is evaluated and exported: raw observations in, the environment's actions out."""

    memory_size = 0  # a recurrent policy also takes and returns a memory of this size

    def __init__(self, state_scaler: Scaler, actor: nn.Module, action_scaler: Scaler) -> None:
        super().__init__()
        self.state_scaler = state_scaler
        self.actor = actor
        self.action_scaler = action_scaler

    def forward(self, observations: Tensor) -> Tensor:
        mean, _ = self.actor(self.state_scaler(observations))
        return self.action_scaler.invert(mean.tanh())


@dataclass
class Data:
    """Transitions in the file's order and units, on the training device."""

    observations: Tensor  # [rows, state]
    actions: Tensor  # [rows, action]
    rewards: Tensor  # [rows]
    next_observations: Tensor  # [rows, state]
    terminals: Tensor  # [rows]: the episode truly ended, which at a time limit it did not
    ends: Tensor  # [rows]: the row is its episode's last
    action_low: Tensor  # [action]
    action_high: Tensor  # [action]
    returns: np.ndarray  # of the whole episodes
    mean_return: float  # up to the step limit, as an evaluation counts
    task: Any  # the unwrapped environment, if there is one
    sha256: str
    origin: str
    columns: str = ""  # their names as JSON, if the file has them


# ------------------------------------------- The update -------------------------------------------

# A loss takes the parameters that it trains, and runs their network by `functional_call`. A network
# that it calls directly stays as it is, though gradients still flow through to its inputs.
Params = dict[str, Tensor]
Metrics = dict[str, Tensor]
Loss = tuple[Tensor, Metrics]


class Batch(NamedTuple):
    states: Tensor  # [batch, state], scaled
    actions: Tensor  # [batch, action], in [-1, 1]
    rewards: Tensor  # [batch]
    next_states: Tensor  # [batch, state]
    terminals: Tensor  # [batch]
    counts: Tensor  # [critics, batch]: how often each critic's resample holds the row
    steps: Tensor  # [batch]: CURE's k, the steps that the reward and the next state span
    weights: Tensor  # [batch]: CURE's w


class Noise(NamedTuple):
    """Each is [rows, samples, action]: the batch's rows, or for proposals the penalty's."""

    actor: Tensor  # for the action in the actor's loss
    target: Tensor  # for the Bellman target's next actions
    uniform: Tensor  # proposals, in [-1, 1]
    current: Tensor  # for proposals from pi(s)
    next: Tensor  # for proposals from pi(s')


class Adam(nn.Module):
    """torch.optim.Adam with its defaults, in a form that compiles into one graph with the loss."""

    def __init__(self, network: nn.Module, lr: float) -> None:
        super().__init__()
        self.lr = nn.Buffer(torch.tensor(lr), persistent=False)  # so a new one needs no compile
        self.mean_bias = nn.Buffer(torch.ones(()))  # 0.9^t
        self.square_bias = nn.Buffer(torch.ones(()))  # 0.999^t
        self.means = nn.ParameterList(map(torch.zeros_like, network.parameters()))
        self.squares = copy.deepcopy(self.means)

    def minimize(self, loss: Callable[..., Loss], network: nn.Module, *inputs: Any) -> Metrics:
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


def polyak(target: nn.Module, online: nn.Module, tau: Tensor) -> None:
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.add_(tau * (new - old))


class Bootstrap(nn.Module):
    """Each critic's resample of the data, as counts. It follows from the seed and the step."""

    def __init__(self, config: Config, rows: int, device: torch.device) -> None:
        super().__init__()
        self.config = config
        self.period = -1
        counts = torch.ones(config.n_critics, rows, dtype=torch.uint8, device=device)
        self.counts = nn.Buffer(counts, persistent=False)

    def redraw_if_due(self, step: int) -> None:
        period = (step - 1) // self.config.bootstrap_resample_freq
        if self.config.bootstrap and period != self.period:
            self.period = period
            rows, device = self.counts.shape[1], self.counts.device
            seed = derive_seed(self.config.seed, "bootstrap", period)
            generator = torch.Generator(device).manual_seed(seed)
            for counts in self.counts:  # in place, so that a CUDA graph sees the new draw
                draws = torch.randint(rows, (rows,), generator=generator, device=device)
                counts.copy_(draws.bincount(minlength=rows))


def quantile(x: Tensor, q: float) -> Tensor:
    """For CURE's threshold. torch.quantile does not compile inside a gradient on PyTorch 2.11."""
    ordered = x.sort().values
    position = q * (len(x) - 1)
    below, above = math.floor(position), math.ceil(position)
    return ordered[below].lerp(ordered[above], position - below)


def rewards_can_teach(data: Data) -> bool:
    """Equal rewards do so only if they are not 0 and an episode can end."""
    low, high = data.rewards.aminmax()
    return bool(low < high or (high != 0 and data.terminals.any()))


def episode_weights(data: Data, poor_weight: float) -> Tensor:
    """CURE's w [rows]: less where the row's episode returns less than the median row's."""
    episodes = (data.ends.cumsum(0) - data.ends.long()).cpu()
    returns = episodes.bincount(data.rewards.double().cpu())[episodes]
    is_poor = (returns < returns.median()) & rewards_can_teach(data)
    return torch.where(is_poor, poor_weight, 1.0).to(data.rewards.device)


class Agent(nn.Module):
    """The networks, their optimisers and the update. Its state_dict is what a checkpoint keeps."""

    def __init__(self, config: Config, data: Data) -> None:
        super().__init__()
        torch.manual_seed(config.seed)
        self.data = data
        self.device = data.rewards.device
        self.config = config
        self.discount = constant(config.discount)
        self.tau = constant(config.soft_target_update_rate)
        self.cql_alpha = constant(config.cql_alpha)
        state_dim, action_dim = data.observations.shape[1], data.actions.shape[1]

        self.state_scaler, self.action_scaler = make_scalers(config, data)
        scale_is_set = config.normalize_reward or config.reward_scale != 1 or config.reward_bias
        self.is_leashed = config.use_cure and config.leash > 0
        unit = reward_unit(data, always=self.is_leashed)
        self.reward_unit = nn.Buffer(torch.tensor(1.0 if scale_is_set else unit))
        most_entropy = config.alpha_multiplier * action_dim * math.log(2)
        self.largest_bonus = most_entropy if config.backup_entropy else 0.0  # in a Bellman target
        self.bootstrap = Bootstrap(config, len(data.rewards), self.device)

        if self.is_leashed:
            self.actor: Any = LeashedActor([state_dim, *[config.hidden_dim] * 2, action_dim])
        else:
            self.actor = Actor(state_dim, action_dim, config)
        sizes = [state_dim + action_dim, *[config.hidden_dim] * config.q_n_hidden_layers, 1]
        members = [MLP(sizes, config.critic_layer_norm) for _ in range(config.n_critics)]
        self.critics = Critics([initialize(member, config.orthogonal_init) for member in members])
        self.target_critics = copy.deepcopy(self.critics)
        self.temperature = LogScalar(0.0)
        self.lagrange = LogScalar(1.0)
        policy_lr = cast(float, config.policy_lr)
        self.actor_adam = Adam(self.actor, policy_lr)
        self.critic_adam = Adam(self.critics, config.qf_lr)
        self.temperature_adam = Adam(self.temperature, policy_lr)
        self.lagrange_adam = Adam(self.lagrange, config.qf_lr)
        self.weights = episode_weights(data, config.poor_episode_weight)
        if self.is_leashed:
            self.mean_actor = copy.deepcopy(self.actor)  # a slower average, and the final policy
            self.can_improve = rewards_can_teach(data)
            # With more actions, there are more directions in which the critics can be wrong.
            self.leash = constant(config.leash * min(1, math.sqrt(3 / action_dim)))
            self.low, self.high = constant(config.min_alpha), constant(config.max_alpha)
            self.log_lambda = nn.Buffer(torch.tensor(0.0))
            jumps = (data.next_observations != data.observations.roll(-1, 0)).any(1)
            self.goes_on = ~(data.ends | data.terminals | jumps)  # the next row is the next step
            self.action_variance = self.action_scaler(data.actions).var(0, correction=0).sum()
        else:
            self.coefficient = Coefficient(state_dim, config)
            self.coefficient_adam = Adam(self.coefficient, config.cure_alpha_lr)
        self.requires_grad_(False).to(self.device)  # gradients come from torch.func.grad

    def policy(self) -> Policy:
        actor = self.mean_actor if self.is_leashed else self.actor
        return Policy(self.state_scaler, actor, self.action_scaler)

    def draw(self) -> tuple[Batch, Noise]:
        """A batch and its noise. Given these, an update is deterministic."""
        size, action_dim = self.config.batch_size, self.data.actions.shape[1]
        penalised, n = min(self.config.cql_batch_size or size, size), self.config.cql_n_actions
        targets = n if self.config.cql_max_target_backup else 1
        rows = torch.randint(len(self.data.rewards), (size,), device=self.device)
        batch = self.look_ahead(rows) if self.is_leashed else self.batch(rows)
        return batch, Noise(
            actor=torch.randn(size, 1, action_dim, device=self.device),
            target=torch.randn(size, targets, action_dim, device=self.device),
            uniform=2 * torch.rand(penalised, n, action_dim, device=self.device) - 1,
            current=torch.randn(penalised, n, action_dim, device=self.device),
            next=torch.randn(penalised, n, action_dim, device=self.device),
        )

    def batch(self, rows: Tensor) -> Batch:
        return Batch(
            states=self.state_scaler(self.data.observations[rows]),
            actions=self.action_scaler(self.data.actions[rows]),
            rewards=self.data.rewards[rows] / self.reward_unit,
            next_states=self.state_scaler(self.data.next_observations[rows]),
            terminals=self.data.terminals[rows].float(),
            counts=self.bootstrap.counts[:, rows].float(),
            steps=torch.ones_like(rows),
            weights=self.weights[rows],
        )

    def look_ahead(self, rows: Tensor) -> Batch:
        """CURE's batch. Logged actions stand in for the policy's, where the clone explains them."""
        ahead = torch.arange(self.config.n_step, device=self.device)
        later = (rows[:, None] + ahead).clamp(max=len(self.goes_on) - 1)  # [batch, n_step]
        explained = 1 - self.actor.variance.sum() / self.action_variance
        trust = explained.clamp(min=0).square()  # the chance of going on by one more step
        goes_on = self.goes_on[later] & (torch.rand(later.shape, device=self.device) < trust)
        steps = 1 + goes_on[:, :-1].cumprod(1).sum(1)
        discounts = self.discount**ahead * (ahead < steps[:, None])
        return self.batch(rows)._replace(
            rewards=(discounts * self.data.rewards[later]).sum(1) / self.reward_unit,
            next_states=self.state_scaler(self.data.next_observations[rows + steps - 1]),
            terminals=self.data.terminals[rows + steps - 1].float(),
            steps=steps,
        )

    def bellman_target(
        self, batch: Batch, next_actions: Tensor, log_pi: Tensor, temperature: Tensor
    ) -> Tensor:
        """y = r + discount (1 - terminal) min_i Q'_i(s', a'), for one a' or the best of many."""
        q = self.target_critics(batch.next_states, next_actions)  # [critics, batch, samples]
        if self.is_leashed:  # the minimum would drown a distant reward
            value = (q.mean(0) - q.std(0) / 2).amax(1)
            return batch.rewards + self.discount**batch.steps * (1 - batch.terminals) * value
        next_q, best = q.amin(0).max(1)
        if self.config.backup_entropy:
            next_q = next_q - temperature * log_pi.gather(1, best[:, None]).squeeze(1)
        return batch.rewards + self.discount * (1 - batch.terminals) * next_q

    def actor_loss(self, params: Params, batch: Batch, noise: Tensor, temperature: Tensor) -> Loss:
        """mean (temperature log pi(b|s) - min_i Q_i(s, b))"""
        actions, log_pi = sample(functional_call(self.actor, params, batch.states), noise)
        q = self.critics(batch.states, actions)  # [critics, batch, 1]
        loss = (temperature * log_pi - q.amin(0)).mean()
        metrics = {"actor_loss": loss, "entropy": -log_pi.mean()}
        if self.config.use_cure:
            metrics["u"] = q.detach().std(0).squeeze(1)  # Eq. 1
        return loss, metrics

    def leashed_loss(self, params: Params, batch: Batch) -> Loss:
        """The actor's loss, which trains the offset, plus the clone's."""
        actions, clone = map(torch.tanh, functional_call(self.actor, params, (batch.states, True)))
        q = self.critics(batch.states, actions)  # [critics, batch]
        w = batch.weights / batch.weights.mean()
        shift = (actions - clone.detach()).square()  # [batch, action]
        distance = (shift / self.actor.variance).sum(1)
        value = q.amin(0).mean() if self.can_improve else 0
        loss = -value + self.log_lambda.exp() * (w * distance).mean()
        errors = (w[:, None] * (clone - batch.actions).square()).mean(0)  # [action]
        return loss + errors.mean(), {
            "actor_loss": loss,
            "errors": errors,
            "distance": distance.mean().sqrt(),
            "shift_percent": 50 * shift.mean().sqrt(),  # of the actions' range
            "u": q.detach().std(0),  # Eq. 1
        }

    def update_on_leash(self, batch: Batch) -> Metrics:
        metrics = self.actor_adam.minimize(self.leashed_loss, self.actor, batch)
        self.actor.variance.add_(0.01 * (metrics.pop("errors") + 1e-6 - self.actor.variance))
        excess = 2 * (metrics["distance"] / self.leash).log()
        self.log_lambda.copy_((self.log_lambda + 0.01 * excess.clamp(-1, 1)).clamp(-12, 8))
        polyak(self.mean_actor, self.actor, self.tau / 10)
        return metrics | {"lambda": self.log_lambda.exp()}

    def alpha_at(self, states: Tensor, u: Tensor) -> Tensor:
        """CURE's weight by state. On the leash it is in proportion to u, and needs no network."""
        if not self.is_leashed:
            return self.coefficient(states, u)
        if self.config.cure_constant_alpha:
            return torch.full_like(u, self.config.cure_constant_alpha)
        return (self.cql_alpha * u / (u.mean() + 1e-8)).clamp(self.low, self.high)

    def temperature_loss(self, params: Params, entropy: Tensor) -> Loss:
        """Raises the temperature while the entropy is below minus the number of actions."""
        return params["log"] * (entropy + self.data.actions.shape[1]), {}

    def critic_loss(
        self,
        params: Params,
        batch: Batch,
        target: Tensor,
        proposals: Tensor,
        log_density: Tensor,
        alpha: Tensor,
    ) -> Loss:
        """CURE's Eq. 5: sum_i mean count_i ((Q_i(s, a) - y)^2 + alpha gap_i)"""
        config = self.config
        q = functional_call(self.critics, params, (batch.states, batch.actions))  # [critics, batch]
        first = slice(len(proposals))  # the rows that estimate the penalty
        values = functional_call(self.critics, params, (batch.states[first], proposals))
        if config.cql_importance_sample:
            values = values - log_density  # [critics, rows, proposals]
        else:
            values = torch.cat([q[:, first, None], values], dim=-1)
        gap = config.cql_temp * (values / config.cql_temp).logsumexp(-1) - q[:, first]
        gap = gap.clamp(config.cql_clip_diff_min, config.cql_clip_diff_max)
        excess = gap - config.cql_target_action_gap if config.cql_lagrange else gap

        td_loss = (batch.counts * (q - target).square()).mean(1)  # [critics]
        penalty = ((batch.counts * alpha)[:, first] * excess).mean(1)
        metrics = {"td_loss": td_loss.mean(), "conservative_gap": gap.mean(), "q_mean": q.mean()}
        if config.cql_lagrange:
            multiplier = self.lagrange.log.exp().clamp(max=1e6)
            metrics |= {"excess": penalty.mean(), "lagrange": multiplier}
            penalty = multiplier * penalty
        loss = (td_loss + penalty).sum()
        return loss, metrics | {"critic_loss": loss, "penalty": penalty.mean()}

    def lagrange_loss(self, params: Params, excess: Tensor) -> Loss:
        """Minus the penalty: raises the multiplier while the weighted gap is above its target."""
        return -params["log"].exp().clamp(max=1e6) * excess, {}

    def coefficient_loss(self, params: Params, states: Tensor, u: Tensor, penalty: Tensor) -> Loss:
        """Calibration towards Eq. 3's target, plus a term that steadies the mean."""
        alpha = functional_call(self.coefficient, params, (states, u))
        threshold = quantile(u, self.config.cure_quantile)
        excess = (u - threshold) / (threshold + 1e-6) if self.config.cure_threshold else u
        calibration = (alpha - self.coefficient.bounded(excess)).square().mean()
        if self.config.cure_stability == "anchor":
            stability = (alpha.mean() - self.cql_alpha).square()
        else:
            stability = alpha.mean() * (self.config.cure_target_penalty - penalty.detach())
        return calibration + self.config.cure_stability_weight * stability, {
            "calibration_loss": calibration,
            "stability_loss": stability,
            "u_mean": u.mean(),
            "u_std": u.std(correction=0),
            "alpha_mean": alpha.mean(),
            "alpha_std": alpha.std(correction=0),
            "u_alpha_correlation": F.cosine_similarity(u - u.mean(), alpha - alpha.mean(), dim=0),
        }

    def update(self, batch: Batch, noise: Noise, move_targets: bool) -> Metrics:
        """Ordered so that every loss sees the parameters as they stood at the start."""
        config = self.config
        temperature = config.alpha_multiplier * self.temperature.log.exp()
        policy, next_policy = self.actor(batch.states), self.actor(batch.next_states)
        target = self.bellman_target(batch, *sample(next_policy, noise.target), temperature)

        # The proposals from pi(s') are valued at s too, as for CQL's published scores.
        uniform = noise.uniform, torch.full_like(noise.uniform, math.log(0.5)).sum(-1)
        sources = uniform, sample(policy, noise.current), sample(next_policy, noise.next)
        proposals, log_density = (torch.cat(parts, dim=1) for parts in zip(*sources, strict=True))

        if self.is_leashed:
            metrics = self.update_on_leash(batch)
        else:
            metrics = self.actor_adam.minimize(
                self.actor_loss, self.actor, batch, noise.actor, temperature
            )
            metrics["temperature"] = temperature
            if config.use_automatic_entropy_tuning:
                entropy = metrics["entropy"]
                self.temperature_adam.minimize(self.temperature_loss, self.temperature, entropy)

        alpha = self.cql_alpha * torch.ones_like(target)
        if config.use_cure:  # a constant to the critics, which would otherwise push it to a bound
            alpha = self.alpha_at(batch.states, metrics["u"]).detach()
        weight = alpha / 100 if self.is_leashed else alpha
        metrics |= self.critic_adam.minimize(
            self.critic_loss, self.critics, batch, target, proposals, log_density, weight
        )
        if config.cql_lagrange:
            self.lagrange_adam.minimize(self.lagrange_loss, self.lagrange, metrics.pop("excess"))
        if self.is_leashed:
            metrics |= {"u_mean": metrics["u"].mean(), "alpha_std": alpha.std(correction=0)}
        elif config.use_cure:
            u, penalty = metrics["u"], metrics["penalty"]
            metrics |= self.coefficient_adam.minimize(
                self.coefficient_loss, self.coefficient, batch.states, u, penalty
            )
        metrics.pop("u", None)  # CURE's u has a value for each row, and only scalars are logged

        if move_targets:
            polyak(self.target_critics, self.critics, self.tau)
        return metrics


# -------------------------------------------- Training --------------------------------------------


def training_rewards(config: Config, data: Data) -> Tensor:
    """What the critics learn from. Evaluation always uses the environment's own rewards."""
    rewards = data.rewards
    if config.normalize_reward and "antmaze" not in config.env:
        spread = float(np.ptp(data.returns))
        require(spread > 0, "normalize_reward needs episodes whose returns differ")
        rewards = rewards * (1000 / spread)
    return config.reward_scale * rewards + config.reward_bias


def train(config: Config) -> None:
    if platform.libc_ver()[0] == "glibc":  # keep freed memory for the next update's large tensors
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    data = load_data(config)
    data.rewards = training_rewards(config, data)
    agent = Agent(config, data)
    if agent.is_leashed and not agent.can_improve:
        say("note: all rewards are the same, so no action is better, and the policy is the clone")
    with Run(config, agent) as run:  # finds its folder, and resumes from a checkpoint there
        update = run.accelerate(agent.update, agent.draw)
        for step in range(run.progress.step + 1, run.last_step + 1):
            agent.bootstrap.redraw_if_due(step)
            run.record(step, update(move_targets=step % config.target_update_period == 0))
            if step in run.policy_steps:
                run.write_policy(f"policies/{step}.pt2")
            evaluate = step % config.eval_freq == 0 or step == run.last_step
            if evaluate or step % config.log_freq == 0:
                run.log(evaluate)  # the evaluation runs beside the training
            run.save_if_due()  # which exits after Ctrl-C or SIGTERM
        run.finish()


# ----------------------------- The harness: identical in every script -----------------------------

# A new method needs no edits below. In order: settings, data, evaluation, files, and `Run`.

SCRIPTS = ["td3_bc", "cure_td3_bc", "cql", "cure_cql", "mopo", "moba", "iql", "rebrac"]
SOURCE = Path(__file__).read_bytes()
HEADER = {"format": 2, "algorithm": ALGORITHM, "script_sha256": hashlib.sha256(SOURCE).hexdigest()}
# Settings that cannot change a result. The data and `load_model` count by content, not by path.
INCIDENTAL = {"dataset", "load_model", "checkpoints_path", "model_cache", "name", "existing"}
INCIDENTAL |= {"device", "threads", "compile", "track", "project", "group"}
INCIDENTAL |= {"log_freq", "checkpoint_seconds", "keep_policies", "min_explained"}


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Name what an error is about. For input and output only: a bug keeps its traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and isinstance(error.code, int):  # as a signal asked
            raise
        sys.exit(f"error: {subject}: {str(error).removeprefix('error: ')[:600]}")


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def suggest(word: str, known: Iterable[str]) -> str:
    return "".join(f"; did you mean {x}?" for x in difflib.get_close_matches(word, list(known), 1))


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, such as (seed, "episode", 3), so that no purpose shifts another's."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def check_range(config: Config, low: float, high: float, *keys: str) -> None:
    limits = f"finite and at least {low}" if high == math.inf else f"between {low} and {high}"
    for key in keys:
        value = getattr(config, key)
        require(low <= value <= high and math.isfinite(value), f"{key} must be {limits}")


# To PyYAML, 1e-3 is text unless it has a decimal point.
NUMBER = "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "+-0123456789"
yaml.add_implicit_resolver(*NUMBER, Loader=yaml.SafeLoader, Dumper=yaml.SafeDumper)
Typed = dict[str, yaml.Node]  # settings as they were typed


def read_section(node: yaml.Node | None) -> Typed:
    if node is None or node.tag.endswith(":null"):
        return {}
    require(isinstance(node, yaml.MappingNode), "it and its sections must hold `setting: value`")
    settings: Typed = {}
    for key, value in node.value:
        require(str(key.value) not in settings, f"{key.value} appears twice")
        settings[str(key.value)] = value
    return settings


def read_config(path: Path) -> Typed:
    """A file's top level, overridden by its sections for this script."""
    aliases = [x for x in yaml.scan(path.read_bytes()) if isinstance(x, yaml.AliasToken)]
    require(len(aliases) <= 20, "it has over 20 aliases")  # nested ones multiply
    top = read_section(yaml.compose(path.read_bytes()))
    own = [*SECTIONS, Path(__file__).stem]
    near = [*path.parent.glob("*.py"), *Path().glob("*.py"), *Path().glob("*/*.py")]
    scripts = {*SCRIPTS, *own, *(script.stem for script in near)} - vars(Config()).keys()
    sections = {name: read_section(top.pop(name)) for name in scripts & top.keys()}
    require(top or not sections or sections.keys() & own, f"it has nothing for {own[-1]}")
    return top | {key: x for name in own for key, x in sections.get(name, {}).items()}


def decode(kind: Any, node: yaml.Node) -> Any:
    """The annotation decides, so `007` can be a name, and `1e6` a whole number."""
    is_single = isinstance(node, yaml.ScalarNode)
    text = node.value if is_single else yaml.serialize(node)
    if isinstance(kind, UnionType):  # as in `float | None`
        return None if text == "null" else decode(kind.__args__[0], node)
    if kind is str:
        require(is_single, "must be a single value")
        return text
    if get_origin(kind) is list:  # a flag gives it with or without brackets
        words = [yaml.ScalarNode("flag", word) for word in re.findall(r"[^][,\s]+", text)]
        return [decode(kind.__args__[0], item) for item in (words if is_single else node.value)]
    given = float(text.replace(".inf", "inf")) if kind in (int, float) else yaml.safe_load(text)
    value = pyrallis.decode(kind, given)  # which would let `flase` be true, and 2.7 be 2
    require(pyrallis.encode(value) == given, f"{text!r} is no {getattr(kind, '__name__', kind)}")
    return value


def read_arguments(argv: list[str]) -> tuple[Typed, Typed]:
    """What the configs set, of which a later one wins, and what the flags set."""
    configs: Typed = {}
    flags: Typed = {}
    words = iter(argv)
    for word in words:
        if word in ("-h", "--help"):
            print(f"{__doc__}\nFlags, which --config FILE can also set, with their defaults:")
            for key, default in pyrallis.encode(Config()).items():
                comment = re.findall(rf"\n    {key}: [^#\n]*#?(.*)", SOURCE.decode())[0]
                print(f"  --{key} {json.dumps(default)}".ljust(36), comment)
            sys.exit(0)
        flag, equals, text = word.partition("=")
        text = text if equals else next(words, "--")
        has_value = equals or not text.startswith("--")
        require(flag.startswith("--") and has_value, f"{word}: flags read --setting value")
        if flag in ("--config", "--config_path"):
            with blame(f"config {text}"):
                configs |= read_config(Path(text).expanduser())
        else:
            flags[flag[2:]] = yaml.ScalarNode("flag", text)
    return configs, flags


def parse_config(argv: list[str]) -> Config:
    """A setting that is given takes effect or is refused. Only a flag can make a config's idle."""
    configs, flags = read_arguments(argv)
    kinds = get_type_hints(Config)
    defaults = {key: getattr(Config, key, x) for key, x in vars(Config()).items()}  # as written
    defaults |= {key: float(x) for key, x in defaults.items() if kinds[key] is float}
    settings: dict[str, Any] = dict(defaults)
    for key, node in (configs | flags).items():
        if key in IGNORED:
            require(IGNORED[key] in (None, node.value), f"{key} must be {IGNORED[key]} here")
        elif key not in kinds:
            sys.exit(f"error: unknown setting {key}{suggest(key, [*kinds, *SCRIPTS, 'config'])}")
        elif not node.tag.endswith(":null"):
            with blame(key):
                settings[key] = decode(kinds[key], node)
    for key, switch in Config(**settings).unused().items():
        message = f"{key} has no effect while {switch} is {json.dumps(settings[switch])}"
        require(settings[key] == defaults[key] or (switch in flags and key not in flags), message)
        settings[key] = defaults[key]

    config = Config(**settings)
    check_range(config, 1, math.inf, "max_timesteps", "eval_freq", "log_freq", "n_episodes")
    check_range(config, 1, 4096, "threads")
    require(config.precision in ("auto", "fp32", "bf16"), "precision must be auto, fp32 or bf16")
    require(config.existing in ("auto", "resume", "restart"), "existing must be resume or restart")
    check_range(config, 0, 2**32 - 1, "seed", "keep_policies")
    require(config.checkpoint_seconds >= 0, "checkpoint_seconds must be at least 0")
    require(config.env or config.dataset, "nothing to train on: pass --config, --env or --dataset")
    require(config.env or not config.env_kwargs, "env_kwargs has no effect without env")
    return config


def make_env(config: Config) -> Any:
    package, _, name = config.env.rpartition(":")
    with blame(f"env {name}"):
        if name not in gym.registry:
            sys.path.append(os.getcwd())  # where a user's own module is likeliest to be
            importlib.import_module(package or config.env_package)
        require(name in gym.registry, f"it is unknown{suggest(name, gym.registry)}")
        env: Any = gym.make(name, **config.env_kwargs)
        for what, space in ("observations", env.observation_space), ("actions", env.action_space):
            require(isinstance(space, gym.spaces.Box), f"it has {type(space).__name__} {what}")
        remedy = "--env_kwargs '{max_episode_steps: 1000}'"
        require(env.spec.max_episode_steps, f"it has no step limit; give it one with {remedy}")
    return env


def read_arrays(source: Any) -> dict[str, np.ndarray]:
    """D4RL's arrays from an HDF5 file or a dictionary, as float32 [rows, columns]."""
    marks = [key for key in ("next_observations", "timeouts") if key in source] or ["timeouts"]
    arrays: dict[str, np.ndarray] = {}
    for key in "observations", "actions", "rewards", "terminals", *marks:
        shape: Any = getattr(source.get(key), "shape", ())
        require(shape and shape[0], f"it has no array named {key}; see tools/convert.py")
        require(source[key].dtype.kind in "biuf", f"{key} must hold numbers")
        require(shape[0] == len(source["observations"]), f"observations and {key} differ in length")
        arrays[key] = array = np.asarray(source[key][:], np.float32).reshape(shape[0], -1)
        finite = np.isfinite(array).all(1)
        require(finite.all(), f"{key} has NaN or infinity in row {finite.argmin()}")
        width = arrays["observations"].shape[1] if "observations" in key else 1
        require(key == "actions" or array.shape[1] == width, f"{key} must have {width} columns")
    filled = [arrays[key][-10:].any() for key in ("observations", "actions", "rewards")]
    require(any(filled), "its last rows are all zeros, as in a buffer that was never filled")
    return arrays


def action_bounds(config: Config, actions: np.ndarray, env: Any) -> np.ndarray:
    """[2, action]: the settings, or else the environment's bounds, or else the data's range."""
    bounds = np.stack([actions.min(0), actions.max(0)])
    if env:
        stated = np.stack([env.action_space.low.ravel(), env.action_space.high.ravel()])
        is_placeholder = np.abs(stated) > 100 * np.abs(bounds).max(0).clip(min=1)
        bounds = np.where(is_placeholder, bounds, stated.astype(np.float32))
    elif not (config.action_low or config.action_high):
        discrete = (bounds[0] < bounds[1]) & np.isin(actions, range(-10, 11)).all(0)
        message = f"action {discrete.argmax()} looks like a choice, and actions must be continuous"
        require(not discrete.any(), f"{message}. If they are, set action_low and action_high")
    for side, given in enumerate([config.action_low, config.action_high]):
        fits = len(given) in (0, 1, actions.shape[1]) and np.isfinite(given).all()
        require(fits, f"an action bound must be one finite number, or {actions.shape[1]} of them")
        bounds[side] = given or bounds[side]
    require((bounds[0] <= bounds[1]).all(), "action_low must not be above action_high")
    far = (np.abs(actions - actions.clip(*bounds)) > (bounds[1] - bounds[0]) / 4).mean(0)
    message = f"action {far.argmax()} lies far outside {bounds[:, far.argmax()]}"
    require(far.max() <= 0.2, f"{message}, as if in other units; see action_low and action_high")
    return bounds


def transitions(arrays: dict[str, np.ndarray], env: Any) -> tuple[dict, np.ndarray, float]:
    """The rows to train on, the whole episodes' returns, and their mean up to the step limit."""
    observations, rewards = arrays["observations"], arrays["rewards"][:, 0]
    terminals, stored = arrays["terminals"][:, 0] != 0, "next_observations" in arrays
    in_runs = env and getattr(env.unwrapped, "terminals_come_in_runs", False)  # as in AntMaze
    ends = terminals & (stored or not in_runs)
    if "timeouts" in arrays:
        ends |= arrays["timeouts"][:, 0] != 0
    else:
        ends[:-1] |= (arrays["next_observations"][:-1] != observations[1:]).any(1)

    episode, falls = ends.cumsum() - ends, terminals.cumsum() - terminals
    start, limit = episode.searchsorted(episode), env.spec.max_episode_steps if env else math.inf
    ends[-1] |= len(ends) - start[-1] == limit
    counted = rewards * (falls == falls[start])  # as in an evaluation: up to the first terminal
    returns = np.bincount(episode, counted)[: max(ends.sum(), 1)]
    to_limit = np.bincount(episode, counted * (np.arange(len(ends)) < start + limit))

    ends[-1] = True
    next_rows = observations[np.arange(len(ends)) + ~ends]
    keep = terminals | ~ends | stored  # a row needs a next state, unless it is a terminal
    require(keep.any(), "it has no row with a next state")
    message = "all its reward is on rows with no next state; if episodes end there, mark terminals"
    require(rewards[keep].any() or not rewards.any(), message)
    columns = {
        "observations": observations[keep],
        "actions": arrays["actions"][keep],
        "rewards": rewards[keep],
        "next_observations": arrays.get("next_observations", next_rows)[keep],
        "terminals": terminals[keep],
        "ends": (ends | np.r_[~keep[1:], True])[keep],
    }
    return columns, returns, float(to_limit[: len(returns)].mean())


def load_data(config: Config) -> Data:
    torch.set_num_threads(config.threads)
    name = config.device.replace("auto", "cuda" if torch.cuda.device_count() else "cpu")
    with blame(f"PyTorch cannot use device {name}; pass --device cpu, or see docs/clusters.md"):
        device = torch.ones(1, device=name).add(1).device  # a GPU that is there must work
    if device.type == "cuda":
        torch.cuda.set_device(device)
    env = make_env(config) if config.env else None
    task: Any = env and env.unwrapped
    with blame(f"dataset {config.dataset or config.env}"), ExitStack() as stack:
        if config.dataset:
            source = h5py.File(os.path.expanduser(config.dataset), locking=False)
            stack.callback(source.close)
        else:
            require(hasattr(task, "get_dataset"), "the env has no data: pass --dataset")
            source = {"metadata/origin": "the task's own", **task.get_dataset()}
        texts = [np.asarray(source.get(f"metadata/{x}", "")).item() for x in ("origin", "columns")]
        origin, names = (x.decode() if isinstance(x, bytes) else str(x) for x in texts)
        arrays = read_arrays(source)
        if env:
            sizes = arrays["observations"].shape[1], arrays["actions"].shape[1]
            own = env.observation_space.low.size, env.action_space.low.size
            require(sizes == own, f"its observation and action sizes are {sizes}, the env's {own}")
        low, high = action_bounds(config, arrays["actions"], env)
        arrays["actions"] = arrays["actions"].clip(low, high)  # as the simulator did
        columns, returns, mean_return = transitions(arrays, env)
    sha256 = hashlib.sha256(repr([column.shape for column in columns.values()]).encode())
    for column in columns.values():
        sha256.update(np.ascontiguousarray(column).data)
    columns |= {"action_low": low, "action_high": high}
    return Data(
        **{key: torch.from_numpy(column).to(device) for key, column in columns.items()},
        returns=returns,
        mean_return=mean_return,
        task=task,
        sha256=sha256.hexdigest(),
        origin=origin or "not recorded",
        columns=names,
    )


def make_scalers(config: Config, data: Data) -> tuple[Scaler, Scaler]:
    """For the states, and for the actions. A column that never varies gets no radius."""
    mean, std = data.observations.mean(0), data.observations.std(0, correction=0)
    varies = std > 2e-7 * mean.abs()  # by more than float32's rounding
    if config.normalize:  # CORL adds 1e-3, which would flatten a column in small units
        states = Scaler(mean, varies * (std + (std / 10).clamp(max=1e-3)))
    else:
        states = Scaler(mean.where(~varies, 0), varies.float())
    low, high = data.action_low, data.action_high
    return states, Scaler((high + low) / 2, (high - low) / 2)


def reward_unit(data: Data, always: bool = False) -> float:
    """Brings the mean size of the rewards that are not 0 within 0.1 to 100, or `always` to 1."""
    size = float(data.rewards[data.rewards != 0].double().abs().mean().nan_to_num(1))
    return size if always else size / min(max(size, 0.1), 100)


def constant(value: float) -> Tensor:
    """A setting as a tensor. As a number it would be compiled in, and a sweep would recompile."""
    return nn.Buffer(torch.tensor(float(value)), persistent=False)


def set_precision(network: nn.Module, precision: str) -> None:
    """A module opts into bf16 by having a `dtype` attribute, as MLP does."""
    for module in network.modules():
        if "dtype" in vars(module):
            vars(module)["dtype"] = torch.bfloat16 if precision == "bf16" else torch.float32


def cuda_graph(step: Callable[[], Metrics]) -> Iterator[Metrics]:
    """The results of calling `step` again and again, from kernels that are recorded once."""
    for _ in range(3):  # libraries set up in a stream's first calls, which cannot be recorded
        yield step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()):
        metrics = step()  # records, and runs nothing
    while True:
        graph.replay()  # draws fresh random numbers, and overwrites the same tensors
        yield metrics


@torch.no_grad()
def evaluate(policy: Policy, config: Config) -> dict[str, float]:
    """Plays the episodes side by side. Every evaluation of a run has the same starts."""
    envs = {i: make_env(config) for i in range(config.n_episodes)}
    space, task, total = envs[0].action_space, envs[0].unwrapped, 0.0
    successes: dict[int, bool] = {}
    starts = [env.reset(seed=derive_seed(config.seed, "episode", i)) for i, env in envs.items()]
    observations = np.array([start.ravel() for start, _ in starts], np.float32)
    x, memory = torch.from_numpy(observations), torch.zeros(len(envs), policy.memory_size)
    while envs:
        actions, memory = policy(x, memory) if policy.memory_size else (policy(x), memory)
        actions = actions.numpy().reshape(-1, *space.shape).astype(space.dtype)
        actions = actions.clip(space.low, space.high)
        for i, env in list(envs.items()):
            observation, reward, terminated, truncated, info = env.step(actions[i])
            observations[i] = observation.ravel()  # which `x` shares
            total += float(reward)
            if "success" in info:
                successes[i] = successes.get(i) or bool(info["success"])
            if terminated or truncated:
                envs.pop(i).close()
    mean = total / config.n_episodes
    results = {"eval_return": mean, "d4rl_normalized_score": score(task, mean)}
    results["eval_success"] = sum(successes.values()) / config.n_episodes if successes else None
    return {key: value for key, value in results.items() if value is not None}


def score(task: Any, total_reward: float | None) -> float | None:
    known = total_reward is not None and hasattr(task, "get_normalized_score")
    return 100 * float(task.get_normalized_score(total_reward)) if known else None


def evaluate_in_a_fork(policy: Policy, config: Config, results: Connection) -> None:
    def exit_with_the_run() -> None:
        cast(Any, multiprocessing.parent_process()).join()
        os._exit(1)

    threading.Thread(target=exit_with_the_run, daemon=True).start()
    gc.freeze()  # or the collector might free the run's CUDA tensors here
    torch.set_num_threads(1)
    np.random.seed(derive_seed(config.seed, "evaluation"))
    torch.manual_seed(derive_seed(config.seed, "evaluation"))
    results.send(evaluate(policy, config))


def code_digest(source: bytes) -> str:
    """The same for code that differs only in comments, docstrings and layout."""

    def plain(node: Any) -> Any:  # ast.dump differs between versions of Python
        if isinstance(node, list):
            texts = [x for x in node if isinstance(x, ast.Expr) and type(x.value) is ast.Constant]
            return [plain(x) for x in node if x not in texts]
        if isinstance(node, ast.AST):
            parts = {name: plain(x) for name, x in ast.iter_fields(node) if x not in (None, [])}
            return [type(node).__name__, parts]
        return repr(node)

    return digest(plain(ast.parse(source)))[:12]


CODE = code_digest(SOURCE)


def env_code(task: Any) -> str:
    """The version of the modules that define the environment's classes."""
    names = {kind.__module__ for kind in type(task).__mro__} - {"gymnasium.core"}
    modules = map(sys.modules.get, names - sys.stdlib_module_names)
    files = [Path(getattr(module, "__file__", None) or "") for module in modules]
    return digest(sorted(code_digest(x.read_bytes()) for x in files if x.suffix == ".py"))[:12]


def export(policy: Policy, observation_size: int, columns: str) -> bytes:
    """The content of a policy's file. It takes a batch of any size."""
    example = tuple(torch.zeros(2, size) for size in (observation_size, policy.memory_size) if size)
    shapes = [{0: torch.export.Dim("batch")}] * len(example)
    program = torch.export.export(policy, example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds paths and source lines
    torch.export.save(program, archive := io.BytesIO(), extra_files={"columns.json": columns})
    return archive.getvalue()


def write_whole(path: Path, content: bytes | dict[str, Any]) -> None:
    """After a kill or a full disk, `path` holds the old content or the new."""
    if isinstance(content, dict) and path.suffix == ".json":
        content = f"{json.dumps(content, indent=2)}\n".encode()
    elif isinstance(content, dict):
        torch.save(content, archive := io.BytesIO())  # to a file, it would not name a full disk
        content = archive.getvalue()
    part = Path(f"{path}.{uuid.uuid4().hex[:8]}.part")
    with blame(f"cannot write {path}"), ExitStack() as stack:
        path.parent.mkdir(exist_ok=True)
        stack.callback(part.unlink, missing_ok=True)
        with part.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)


def read_record(path: Path, algorithm: str = ALGORITHM) -> dict[str, Any]:
    """What `write_whole` made of a dictionary, if it is whole and holds no code."""
    require(path.exists(), f"{path} does not exist")
    with blame(f"{path} is damaged, or is not a file that a run wrote"):
        if path.suffix == ".json":
            record = json.loads(path.read_bytes())
        else:
            require(not zipfile.ZipFile(path).testzip(), "a checksum does not match")
            require(not torch.serialization.get_unsafe_globals_in_checkpoint(path), "it holds code")
            record = torch.load(path, map_location="cpu", weights_only=True)
        found, writer = record["format"], record["algorithm"]
    require(found == HEADER["format"], f"{path} has format {found}; see tools/upgrade.py")
    is_ours = writer in (algorithm, SECTIONS[-1])  # a copy can go on from its original's run
    require(is_ours, f"{path} is from {writer}, not {algorithm}")
    return record


def lock(path: Path, wait: bool) -> BinaryIO:
    """Held until the file is closed or the process dies. Without `wait`, a held one is refused."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        require(not isinstance(error, BlockingIOError), "another process is running in it")
        say(f"note: the file system cannot lock {path}, so do not start the same job twice")
    return file


def identify(config: Config, *sources: object) -> str:
    """A run is its algorithm, its sources, and the value of each setting that can change it."""
    settings = {key: x for key, x in pyrallis.encode(config).items() if key not in INCIDENTAL}
    return digest([ALGORITHM, sources, settings])


def run_folder(config: Config, identity: str) -> Path:
    """The folder whose status names this run, or else a new one."""
    name = f"{config.name or Path(__file__).stem}-{config.env or 'noenv'}-seed{config.seed}"
    name = re.sub(r"[^\w.+-]", "_", name)
    runs = Path(config.checkpoints_path).expanduser()
    for status in sorted(runs.glob(f"{name}-??????????/status.json")):
        if identity.encode() in status.read_bytes():
            return status.parent
    return runs / f"{name}-{identity[:10]}"


def progress_bar(**options: Any) -> tqdm:
    """One that writes seldom into a job's log."""
    return tqdm(mininterval=0.5 if sys.stderr.isatty() else 30, miniters=0, **options)


@dataclass
class Progress:
    """What a checkpoint keeps beside the agent and the random generator."""

    precision: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    wandb_id: str = ""  # if it is not `id`
    step: int = 0
    first_step: int = 0  # above 0 after load_model
    wall_seconds: float = 0.0
    code: list[dict[str, Any]] = field(default_factory=list)  # the script's versions, in order
    runaway_q_step: int | None = None
    latest: dict[str, Any] = field(default_factory=dict)  # the metrics as last read back
    log: list[dict[str, Any]] = field(default_factory=list)  # the lines of metrics.jsonl


class Run:
    """A run's folder, and all that happens beside the updates. Entering it resumes the run."""

    def __init__(self, config: Config, agent: Agent) -> None:
        self.config, self.agent, self.data = config, agent, agent.data
        self.on_gpu = agent.device.type == "cuda"
        self.generator = torch.cuda if self.on_gpu else torch
        has_bf16 = any(map(torch.cpu.get_capabilities().get, ["avx512_bf16", "amx_bf16"]))
        if self.on_gpu:
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        self.progress = Progress(config.precision.replace("auto", "bf16" if has_bf16 else "fp32"))
        self.metrics: Metrics = {}  # the newest value of each, still on the device
        self.unevaluated: dict[int, Params] = {}  # the policies that await their scores, by step
        self.evaluations: dict[int, Connection] = {}  # a pipe from each that is being played
        self.status, self.signal, self.written = "stopped", 0, 0
        self.env_code = env_code(self.data.task)
        self.observation_range = [x.tolist() for x in self.data.observations.aminmax(dim=0)]
        torch.manual_seed(derive_seed(config.seed, "training"))
        parent = self.load_model(Path(config.load_model).expanduser()) if config.load_model else []
        self.identity = identify(config, self.data.sha256, *parent)
        self.folder = run_folder(config, self.identity)
        self.last_step = self.progress.step + config.max_timesteps
        length, kept = config.max_timesteps, min(config.keep_policies, config.max_timesteps)
        self.policy_steps = {self.last_step - i * length // kept for i in range(kept)}

    def __enter__(self) -> Self:
        with ExitStack() as self.cleanup:
            torch.set_flush_denormal(True)  # Adam's averages for dead units decay into slow ones
            self.cleanup.callback(torch.set_flush_denormal, False)
            self.claim()
            self.resume()
            self.start()
            self.cleanup = self.cleanup.pop_all()  # until the exit
        return self

    def __exit__(self, *error: object) -> None:
        with self.cleanup:
            for process in multiprocessing.active_children():
                if process.name == "evaluation":
                    process.kill()
                    process.join()
            self.write_status(self.status)
            if self.config.track:
                self.tracker.finish(exit_code=int(self.status != "finished" and not self.signal))

    def claim(self) -> None:
        """Lock the folder. A restart first moves an earlier run aside."""
        folder, restart = self.folder, self.config.existing == "restart"
        for other in folder.parent.glob(f"{folder.name[:-10]}??????????/config.yaml"):
            begun = {"checkpoint.pt", "result.json"} & set(os.listdir(other.parent))
            if begun == {"checkpoint.pt"} and not (restart or folder.exists()):
                keys = re.findall(r"(?m)^(\w+):", other.read_text(errors="replace"))
                message = f"{other.parent} is unfinished, and began before the settings changed"
                remedy = "tools/upgrade.py says how to finish it; --existing restart starts anew"
                require(set(keys) == vars(self.config).keys(), f"{message}. {remedy}")
        with blame(f"cannot use the run folder {folder}"):
            self.cleanup.enter_context(lock(folder / ".lock", wait=False))
            if restart and any(folder.glob("[!.]*")):
                names = (Path(f"{folder}.old{n}") for n in count(1))
                print(f"Moved it to {folder.rename(next(x for x in names if not x.exists()))}")
                self.claim()

    def restore(self, path: Path) -> dict[str, Any]:
        """Give the agent and the random generator a checkpoint's state."""
        saved = read_record(path)
        with blame(f"{path} does not fit these settings and data"):
            earlier = yaml.safe_load(saved["config"])
            for key in earlier.keys() & {"action_low", "action_high", *SET_AT_THE_START}:
                same = earlier[key] == getattr(self.config, key)
                require(same, f"it was trained with {key} {json.dumps(earlier[key])}")
            self.agent.load_state_dict(saved["agent"])
        # Another seed, or another kind of device, starts a new stream of random numbers.
        torch.manual_seed(derive_seed(self.config.seed, saved["progress"]["step"]))
        if saved["seed"] == self.config.seed and self.agent.device.type in saved["rng"]:
            self.generator.set_rng_state(saved["rng"][self.agent.device.type])
        return saved

    def load_model(self, path: Path) -> list[object]:
        """Start from another run's weights and scalers. Returns what identifies its checkpoint."""
        path = path / "checkpoint.pt" if path.is_dir() else path
        states, actions = self.agent.state_scaler, self.agent.action_scaler
        varying, unit = states.radius > 0, float(self.agent.reward_unit)
        saved = self.restore(path)
        self.agent.reward_unit.fill_(unit)
        with blame(f"{path} does not fit this data"):
            status = path.with_name("status.json")  # which has the columns, if `saved` does not
            names = (read_record(status) | saved if status.exists() else saved).get("columns")
            same = not (names and self.data.columns) or names == self.data.columns
            require(same, f"it has other columns, or another order of them: {names}")
            ignored = (varying & (states.radius == 0)).nonzero()[:, 0].tolist()
            require(not ignored, f"it ignores observations {ignored}, which never varied before")
            beyond = ((self.data.actions - actions.center).abs() > 1.1 * actions.radius).float()
            require(beyond.mean(0).max() <= 0.01, "the actions lie outside its bounds")
        self.progress.step = self.progress.first_step = saved["progress"]["step"]
        return [saved["progress"]["id"], self.progress.step]

    def resume(self) -> None:
        """Take up what the folder holds. For a finished run, print its result and exit."""
        result, checkpoint = self.folder / "result.json", self.folder / "checkpoint.pt"
        if result.exists():
            self.progress.code = read_record(result)["code"]
        elif checkpoint.exists():
            saved = self.restore(checkpoint)
            self.progress = Progress(**saved["progress"])
            self.unevaluated = saved["unevaluated"]
        code = self.progress.code
        if not code or code[-1]["version"] != CODE:
            message = f"this script's code has changed since it wrote {self.folder}"
            choice = "--existing resume goes on with it, and --existing restart moves it aside"
            require(not code or self.config.existing == "resume", f"{message}. {choice}")
            code.append({"version": CODE, "after_step": self.progress.step})
        if result.exists():
            print("This run has finished.")
            self.print_result(read_record(result))
            sys.exit(0)

    def start(self) -> None:
        """Write the folder's first files, and set up wandb, the signals and the clocks."""
        config, data, progress = self.config, self.data, self.progress
        size = f"{len(data.rewards):,} transitions, {len(data.returns):,} episodes"
        print(f"Data: {size}, mean {self.describe(data.mean_return)}\nOrigin: {data.origin}")
        print(f"Device: {self.agent.device}, precision {progress.precision}")
        print(f"Run folder: {self.folder}, from update {progress.step:,}", flush=True)
        if ignored := (self.agent.state_scaler.radius == 0).nonzero()[:, 0].tolist():
            say(f"note: observations {ignored} never vary in the data, so the policy ignores them")
        if config.track:
            with blame("wandb"):
                self.start_wandb()
        self.write_status("running")
        settings = pyrallis.encode(config) | {"existing": "auto"}  # so that reuse restarts nothing
        self.settings = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        write_whole(self.folder / "config.yaml", self.settings.encode())
        write_whole(self.folder / "scripts" / f"{CODE}.py", SOURCE)
        write_whole(self.folder / "metrics.jsonl", b"")  # a killed run wrote lines beyond its save
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR2:  # Slurm's, before a limit
            self.cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))
        set_precision(self.agent, progress.precision)
        if self.on_gpu:  # a CUDA graph cannot be recorded on the default stream
            torch.cuda.synchronize()
            self.cleanup.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        self.warm_step = progress.step + 2  # by when all has been compiled
        self.saved_at = time.monotonic()
        self.timed_from = self.logged_at = progress.step, time.monotonic()
        for step in self.unevaluated:
            self.start_evaluation(step)

    def start_wandb(self) -> None:
        wandb, config, progress = importlib.import_module("wandb"), self.config, self.progress
        names = {"project": config.project, "group": config.group or None, "name": self.folder.name}
        init = partial(wandb.init, config=vars(config), dir=self.folder, resume="allow", **names)
        try:
            self.tracker = init(id=progress.wandb_id or progress.id)
        except wandb.errors.CommError as error:
            require("deleted" in str(error), str(error))  # a deleted run's id cannot be used again
            progress.wandb_id = uuid.uuid4().hex
            self.tracker = init(id=progress.wandb_id)

    def on_signal(self, number: int, frame: object) -> None:
        self.signal = number
        if self.progress.step < self.warm_step:  # there is nothing to save, and a compile is slow
            sys.exit(128 + number)

    def accelerate(self, function: Callable, draw: Callable, calls: int = 0) -> Callable:
        """`function(*draw(), **options)`, compiled whole. A GPU replays it as one CUDA graph."""
        is_long = (calls or self.config.max_timesteps) >= COMPILE_FROM
        wanted = is_long if self.config.compile is None else self.config.compile
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        can = shutil.which(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()
        if wanted and not self.on_gpu and torch.__version__ < "2.12":  # it updates weights too soon
            say("note: PyTorch 2.11 can compile wrong gradients for a CPU, so this runs uncompiled")
        elif wanted and can:
            options: Any = {"cpp_wrapper": not self.on_gpu, "size_asserts": False}
            if "clang" not in compiler:  # or GCC 12 and 13 get a bf16 transpose wrong
                options["cpp.enable_floating_point_contract_flag"] = "off -fno-dse"
            function = torch.compile(function, fullgraph=True, dynamic=False, options=options)
        elif wanted:
            say(f"note: no C++ compiler ({compiler}) or no Python.h, so training runs uncompiled")

        @cache  # so that each choice of options has a graph of its own
        def results(**options: bool) -> Iterator[Metrics]:
            def step() -> Metrics:
                return function(*draw(), **options)

            return cuda_graph(step) if wanted and self.on_gpu else iter(step, None)

        return lambda **options: next(results(**options))

    @cached_property
    def bar(self) -> tqdm:
        bar = progress_bar(total=self.last_step, initial=self.progress.step, unit="update")
        return self.cleanup.enter_context(bar)

    def record(self, step: int, metrics: Metrics) -> None:
        """Count an update, and keep its metrics."""
        self.bar.update()
        self.progress.step = step
        self.metrics |= metrics
        if step <= self.warm_step:
            self.restart_clock()

    def restart_clock(self) -> None:
        """Leave what has just happened out of `steps_per_second`."""
        self.timed_from = self.progress.step, time.monotonic()

    def read_metrics(self) -> None:
        """Where training waits for the device, and where it ends if it has blown up."""
        tensors = self.metrics | self.agent.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).tolist()
        if not all(finite):
            self.status = "diverged"
            self.write_log(leave=0)
            what = f"{list(tensors)[finite.index(False)]} is not finite"
            sys.exit(f"error: {what} after update {self.progress.step:,}. The run has diverged")
        self.progress.latest |= {key: value.tolist() for key, value in self.metrics.items()}

    def log(self, evaluate: bool) -> None:
        """Add this step's line. An evaluation joins it later, and training waits only for eight."""
        self.read_metrics()
        progress, step = self.progress, self.progress.step
        clocks = {"steps_per_second": self.timed_from, "overall_steps_per_second": self.logged_at}
        for name, (step_then, then) in clocks.items():
            if step > step_then:
                progress.latest[name] = (step - step_then) / (time.monotonic() - then)
        self.logged_at = step, time.monotonic()
        progress.log.append({"step": step, **progress.latest})
        if not progress.runaway_q_step and progress.latest.get("q_mean", 0) > self.runaway_q:
            progress.runaway_q_step = step
            say(f"warning: by update {step:,}, Q has run away beyond what the rewards add up to")
        if evaluate and self.config.env:
            self.unevaluated[step] = self.frozen_policy().state_dict()
            self.start_evaluation(step)
        self.write_log(leave=8)
        self.restart_clock()

    @cached_property
    def runaway_q(self) -> float:
        """The most that the rewards can add up to, plus a margin as large as their sum can be."""
        rewards = self.data.rewards / self.agent.reward_unit
        best = max(float(rewards.max()), 0) + self.agent.largest_bonus
        return (best + (float(rewards.abs().max()) or 1)) / max(1 - self.config.discount, 1e-9)

    def start_evaluation(self, step: int) -> None:
        (policy := self.frozen_policy()).load_state_dict(self.unevaluated[step])
        self.evaluations[step], sender = multiprocessing.Pipe(duplex=False)
        fork = multiprocessing.get_context("fork")
        fork.Process(None, evaluate_in_a_fork, "evaluation", (policy, self.config, sender)).start()
        sender.close()

    def write_log(self, leave: int) -> None:
        """Lines go out in order, each with its evaluation. Up to `leave` of those stay pending."""
        for line in self.progress.log[self.written :]:
            if pipe := self.evaluations.get(step := line["step"]):
                while len(self.evaluations) > leave and not pipe.poll(0.2):
                    self.show(f"waiting for the evaluation after update {step:,}")
                    self.save_if_due()
                if not pipe.poll():
                    break
                try:
                    line |= pipe.recv()
                except EOFError:
                    self.save()
                    sys.exit(
                        f"error: the evaluation after update {step:,} failed. The run is saved"
                    )
                del self.evaluations[step], self.unevaluated[step]
                self.show(self.describe(line["eval_return"]))
                if not math.isfinite(line["eval_return"]):
                    say(f"warning: the return after update {step:,} is not finite")
            with blame("cannot write the log"), (self.folder / "metrics.jsonl").open("a") as file:
                print(json.dumps(line), file=file)
            if self.config.track and step >= self.tracker.step:
                self.tracker.log(dict(line), step=step, commit=True)
            self.written += 1

    def show(self, text: str) -> None:
        self.bar.set_postfix_str(text, refresh=False)
        self.bar.update(0)

    def frozen_policy(self) -> Policy:
        policy = copy.deepcopy(self.agent.policy()).cpu().eval()
        set_precision(policy, "fp32")
        return policy

    def write_policy(self, name: str) -> None:
        self.read_metrics()
        size = self.data.observations.shape[1]
        write_whole(self.folder / name, export(self.frozen_policy(), size, self.data.columns))
        self.restart_clock()

    def facts(self) -> dict[str, Any]:
        """What the tools need to know of a run, finished or not."""
        return HEADER | {
            "seed": self.config.seed,
            "env": self.config.env,
            "env_code": self.env_code,
            "dataset_sha256": self.data.sha256,
            "dataset_origin": self.data.origin,
            "columns": self.data.columns,
            "observation_range": self.observation_range,
            "code": self.progress.code,
            "precision": self.progress.precision,
            "runaway_q_step": self.progress.runaway_q_step,
        }

    def write_status(self, status: str) -> None:
        """A killed run's still says that it is running, but its `.lock` is free."""
        now = {"status": status, "step": self.progress.step, "identity": self.identity}
        write_whole(self.folder / "status.json", self.facts() | now)

    def save(self) -> None:
        if self.status == "diverged":
            return
        self.read_metrics()
        self.progress.wall_seconds += time.monotonic() - self.saved_at
        self.saved_at = time.monotonic()
        checkpoint = self.facts() | {
            "config": self.settings,
            "agent": self.agent.state_dict(),
            "rng": {self.agent.device.type: self.generator.get_rng_state()},
            "progress": vars(self.progress),
            "unevaluated": self.unevaluated,
        }
        write_whole(self.folder / "checkpoint.pt", checkpoint)
        self.write_status("running")

    def save_if_due(self) -> None:
        """By the clock, or before the exit that Ctrl-C or SIGTERM asked for."""
        if number := self.signal:
            self.save()
            say(f"Stopped after update {self.progress.step:,}. The same command resumes.")
            sys.exit(128 + number)
        if time.monotonic() - self.saved_at >= self.config.checkpoint_seconds:
            self.save()

    def describe(self, total_reward: float) -> str:
        text, points = f"return {total_reward:.1f}", score(self.data.task, total_reward)
        return text if points is None else f"score {points:.1f} ({text})"

    def print_result(self, result: dict[str, Any]) -> None:
        if (final := result["final_return"]) is not None:
            print(f"Final {self.describe(final)}, the mean of its last evaluations")
            print(f"Data's {self.describe(result['dataset_return'])}")
        print(f"Policy: {self.folder / 'policy.pt2'}")
        if result["runaway_q_step"]:
            say("warning: Q has run away in this run, so the policy is likely to be poor")

    def finish(self) -> None:
        self.write_policy("policy.pt2")
        self.save()
        self.write_log(leave=0)
        self.save()
        self.bar.close()
        half = self.last_step - self.config.max_timesteps / 2
        evaluated = [x for x in self.progress.log if "eval_return" in x and x["step"] > half]
        returns = [line["eval_return"] for line in evaluated[-10:]]
        final = float(np.mean(returns)) if returns and np.isfinite(returns).all() else None
        libraries = filter(None, map(sys.modules.get, ["torch", "numpy", "gymnasium", "mujoco"]))
        versions = {library.__name__: library.__version__ for library in libraries}
        result = self.facts() | {
            "steps": self.last_step,
            "final_return": final,
            "final_score": score(self.data.task, final),
            "last_evaluation": self.progress.log[-1],
            "dataset_return": self.data.mean_return,
            "dataset_score": score(self.data.task, self.data.mean_return),
            "reward_unit": float(self.agent.reward_unit),
            "versions": {"python": platform.python_version(), **versions},
            "device": torch.cuda.get_device_name() if self.on_gpu else "cpu",
            "wall_seconds": self.progress.wall_seconds,
        }
        write_whole(self.folder / "result.json", result)
        self.status = "finished"
        self.print_result(result)


def main(argv: list[str]) -> None:
    train(parse_config(argv))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before training, Ctrl-C has nothing to save
    main(sys.argv[1:])
