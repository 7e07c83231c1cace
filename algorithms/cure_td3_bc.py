"""CURE-TD3+BC: TD3+BC with a cloning weight that follows the critics' disagreement, by state.

Each critic trains on its own bootstrap resample of the data, so the critics agree where data is
dense and disagree where it is thin. A small network turns that disagreement into the weight of the
actor's behaviour-cloning term.

    target    y = r + discount (1 - terminal) min_i Q'_i(s', pi'(s') + noise)
    critics   sum_i mean count_i (Q_i(s, a) - y)^2
    Eq. 1     u = std_i Q_i(s, pi(s))
    Eq. 2     alpha = min_alpha + (max_alpha - min_alpha) sigmoid(network(s, u))
    Eq. 3     target = min_alpha + (max_alpha - min_alpha) sigmoid((u - threshold) / threshold)
    Eq. 4     actor: -mean min_i Q_i(s, pi(s)) + mean w |pi(s) - a|^2;  the paper has w = alpha

Rishav, Michalski and Ebrahimi Kahou, "Bootstrap Ensemble Uncertainty for State-Adaptive
Regularization in Offline Reinforcement Learning", on top of Fujimoto and Gu, "A Minimalist Approach
to Offline Reinforcement Learning" (2021).

    python algorithms/cure_td3_bc.py --config configs/hopper_medium.yaml

Departures from the paper. configs/presets/paper.yaml undoes the first three, and docs/cure.md has
the measurements.
- The critics have layer norm. Without it, their Q runs away on narrow data.
- w = cure_level alpha mean u + min_alpha (TD3+BC's weight). Eq. 3 compares u only with its own
  batch, so alpha's mean is near 2 on any data. Here the weight rises when the critics disagree.
- Rewards are divided by their mean size, so that their units make no difference.
- The critics share one minibatch, and each weights a row by how often its resample holds it. The
  expected loss is the same.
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
import tempfile
import threading
import time
import traceback
import uuid
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count, pairwise
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, Self, Union, cast, get_args, get_origin, get_type_hints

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
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

# Read as far as `train`. The harness after it loads the data and keeps the run folder.

ALGORITHM = "cure_td3_bc"
SECTIONS = ["td3_bc", "cure_td3_bc"]  # of a config; a section named as this file comes last
# Settings of CORL that pass with a notice, each with its only value, or None for any.
IGNORED = {"buffer_size": None, "expl_noise": None}
# Settings that are already in the weights, so that `load_model` cannot change them.
SET_AT_THE_START = ["normalize"]
# Settings that the update reads as tensors, so that another value needs no new compile.
AS_TENSORS = ["discount", "tau", "policy_noise", "noise_clip", "alpha"]
AS_TENSORS += [
    "min_alpha",
    "max_alpha",
    "cure_constant_alpha",
    "cure_stability_weight",
    "cure_level",
]
COMPILE_FROM = 5000  # updates; fewer are over sooner without compiling


@dataclass
class Config:
    env: str = ""  # Gymnasium environment; empty trains on `dataset` without evaluating
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # arguments of gym.make
    env_package: str = "offline_tasks"  # module to import when `env` is not registered
    dataset: str = ""  # HDF5 file in D4RL's layout; empty means the environment's own
    action_low: list[float] = field(default_factory=list)  # unless the environment's or the data's
    action_high: list[float] = field(default_factory=list)  # likewise; one number, or one an action
    normalize: bool = True  # standardise the states
    normalize_reward: bool = False  # AntMaze: subtract 1; elsewhere: returns' range becomes 1000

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
    n_critics: int = 5  # size of the critic ensemble
    critic_layer_norm: bool = True  # LayerNorm before the critics' ReLUs, against runaway Q
    bootstrap: bool = True  # train each critic on its own resample of the data
    bootstrap_resample_freq: int = 5000  # updates between redraws of the resamples

    use_cure: bool = True  # false keeps TD3+BC's actor loss
    cure_level: float = 1.5  # cloning weight for each unit of alpha and of mean u; 0 is Eq. 4's
    min_alpha: float = 0.1  # the coefficient's lower bound, and the share kept of TD3+BC's weight
    max_alpha: float = 5.0  # the coefficient's upper bound
    cure_alpha_lr: float = 5e-5  # the coefficient network's learning rate
    cure_threshold: bool = True  # false makes Eq. 3 use sigmoid(u)
    cure_quantile: float = 0.9  # the quantile of the batch's u that is Eq. 3's threshold
    cure_stability_weight: float = 0.1  # pull of the mean coefficient towards the setting `alpha`
    cure_warmup_steps: int = 0  # first updates that keep TD3+BC's actor loss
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
        for key in "batch_size", "policy_freq", "hidden_dim", "n_critics":
            require(getattr(self, key) >= 1, f"{key} must be at least 1")
        require(self.bootstrap_resample_freq >= 1, "bootstrap_resample_freq must be at least 1")
        for key in "policy_noise", "noise_clip", "alpha":
            require(0 <= getattr(self, key) < math.inf, f"{key} must be finite and at least 0")
        for key in "policy_lr", "qf_lr":
            require(0 < getattr(self, key) < math.inf, f"{key} must be finite and above 0")
        for key in "discount", "tau":
            require(0 <= getattr(self, key) <= 1, f"{key} must be between 0 and 1")
        for key in "min_alpha", "max_alpha", "cure_constant_alpha", "cure_stability_weight":
            require(0 <= getattr(self, key) < math.inf, f"{key} must be finite and at least 0")
        require(0 <= self.cure_level < math.inf, "cure_level must be finite and at least 0")
        require(self.alpha or not (self.use_cure and self.cure_level), "cure_level needs alpha > 0")
        require(0 < self.cure_alpha_lr < math.inf, "cure_alpha_lr must be finite and above 0")
        require(0 <= self.cure_quantile <= 1, "cure_quantile must be between 0 and 1")
        require(self.cure_warmup_steps >= 0, "cure_warmup_steps must be at least 0")
        require(self.min_alpha <= self.max_alpha, "min_alpha must be at most max_alpha")
        require(self.n_critics >= 2 or not self.use_cure, "n_critics must be at least 2 for CURE")

    def unused(self) -> dict[str, str]:
        """Settings that can have no effect as things stand, each with the switch that says so."""
        unused = {}
        if not self.bootstrap:
            unused["bootstrap_resample_freq"] = "bootstrap"
        if not self.policy_noise:
            unused["noise_clip"] = "policy_noise"
        if not self.cure_threshold:
            unused["cure_quantile"] = "cure_threshold"
        network = ["max_alpha", "cure_alpha_lr", "cure_threshold", "cure_quantile"]
        network += ["cure_stability_weight"]
        if not self.use_cure:
            cure = ["cure_level", "min_alpha", "cure_warmup_steps", "cure_constant_alpha"]
            unused |= dict.fromkeys(network + cure, "use_cure")
        elif self.cure_constant_alpha:
            if not self.cure_level:
                network += ["min_alpha"] if self.cure_warmup_steps else ["min_alpha", "alpha"]
            unused |= dict.fromkeys(network, "cure_constant_alpha")
        return unused


# --------------------------------------- Networks and data ----------------------------------------


class MLP(nn.Module):
    """Layers on the concatenated inputs.

    Only the hidden products use `dtype`, since bf16 cannot tell 300 from 301.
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
        for layer, norm in zip(self.hidden, self.norms, strict=True):
            weight, bias = layer.parameters()
            x = x.to(self.dtype) @ weight.T.to(self.dtype)  # a stack's weight.T is contiguous
            x = F.relu(norm(x.float() + bias))
        return self.output(x)


class Actor(MLP):
    """pi(s): a deterministic action in [-1, 1]."""

    def forward(self, *inputs: Tensor) -> Tensor:
        return super().forward(*inputs).tanh()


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

    def forward(self, states: Tensor, actions: Tensor, which: slice = slice(None)) -> Tensor:
        stacked = {name: parameter[which] for name, parameter in self.stack.named_parameters()}
        run_each = torch.vmap(lambda member: functional_call(self.stack, member, (states, actions)))
        return run_each(stacked).squeeze(-1)  # [critics, batch]


class Coefficient(nn.Module):
    """Eq. 2: the weight alpha(s, u)."""

    def __init__(self, state_dim: int, config: Config) -> None:
        super().__init__()
        self.config = config
        self.is_constant = bool(config.cure_constant_alpha)
        self.norm = nn.LayerNorm(state_dim + 1)
        self.mlp = MLP([state_dim + 1, config.hidden_dim, config.hidden_dim, 1])
        for layer in (*self.mlp.hidden, self.mlp.output):
            nn.init.orthogonal_(layer.weight, gain=math.sqrt(2))
            nn.init.zeros_(layer.bias)

    def forward(self, states: Tensor, u: Tensor) -> Tensor:
        if self.is_constant:
            return self.config.cure_constant_alpha * torch.ones_like(u)
        inputs = self.norm(torch.cat([states, u[:, None]], dim=-1))
        return self.bounded(self.mlp(inputs).squeeze(-1))

    def bounded(self, x: Tensor) -> Tensor:
        return self.config.min_alpha + (self.config.max_alpha - self.config.min_alpha) * x.sigmoid()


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

    def __init__(self, state_scaler: Scaler, actor: Actor, action_scaler: Scaler) -> None:
        super().__init__()
        self.state_scaler = state_scaler
        self.actor = actor
        self.action_scaler = action_scaler

    def forward(self, observations: Tensor) -> Tensor:
        return self.action_scaler.invert(self.actor(self.state_scaler(observations)))


@dataclass
class Data:
    """Transitions in the file's order and units, on the training device."""

    observations: Tensor  # [rows, state]
    actions: Tensor  # [rows, action]
    rewards: Tensor  # [rows]
    next_observations: Tensor  # [rows, state]
    terminals: Tensor  # [rows]: the episode truly ended, which at a time limit it did not
    ends: Tensor  # [rows]: the row is its episode's last
    next_actions: Tensor  # [rows, action]: what the data did in the next state
    has_next_action: Tensor  # [rows]: where that is known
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


def polyak(target: nn.Module, online: nn.Module, tau: float) -> None:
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


class Agent(nn.Module):
    """The networks, their optimisers and the update. Its state_dict is what a checkpoint keeps."""

    def __init__(self, config: Config, data: Data) -> None:
        super().__init__()
        torch.manual_seed(config.seed)
        self.data = data
        self.device = data.rewards.device
        self.config = with_tensors(config, self.device)
        state_dim, action_dim = data.observations.shape[1], data.actions.shape[1]

        self.state_scaler, self.action_scaler = make_scalers(config, data)
        unit = reward_size(data) if config.use_cure and config.cure_level else reward_unit(data)
        self.reward_unit = nn.Buffer(torch.tensor(1.0 if config.normalize_reward else unit))
        self.largest_bonus = 0.0  # that a Bellman target adds to a reward
        self.bootstrap = Bootstrap(config, len(data.rewards), self.device)

        hidden = [config.hidden_dim] * 2
        self.actor = Actor([state_dim, *hidden, action_dim])
        sizes = [state_dim + action_dim, *hidden, 1]
        members = [MLP(sizes, config.critic_layer_norm) for _ in range(config.n_critics)]
        self.critics = Critics(members)
        self.target_actor = copy.deepcopy(self.actor)
        self.target_critics = copy.deepcopy(self.critics)
        self.actor_adam = Adam(self.actor, config.policy_lr)
        self.critic_adam = Adam(self.critics, config.qf_lr)
        self.as_printed = not config.cure_level
        self.coefficient = Coefficient(state_dim, self.config)
        self.coefficient_adam = Adam(self.coefficient, config.cure_alpha_lr)
        self.requires_grad_(False).to(self.device)  # gradients come from torch.func.grad

    def policy(self) -> Policy:
        return Policy(self.state_scaler, self.actor, self.action_scaler)

    def draw(self) -> tuple[Tensor, Tensor]:
        """An update's random numbers: its rows, and its noise. Given these, it is deterministic."""
        rows = torch.randint(len(self.data.rewards), (self.config.batch_size,), device=self.device)
        return rows, torch.randn(len(rows), self.data.actions.shape[1], device=self.device)

    def batch(self, rows: Tensor) -> Batch:
        return Batch(
            states=self.state_scaler(self.data.observations[rows]),
            actions=self.action_scaler(self.data.actions[rows]),
            rewards=self.data.rewards[rows] / self.reward_unit,
            next_states=self.state_scaler(self.data.next_observations[rows]),
            terminals=self.data.terminals[rows].float(),
            counts=self.bootstrap.counts[:, rows].float(),
        )

    def bellman_target(self, batch: Batch, noise: Tensor) -> Tensor:
        """y = r + discount (1 - terminal) min_i Q'_i(s', pi'(s') + clipped noise)"""
        config = self.config
        noise = (config.policy_noise * noise).clamp(-config.noise_clip, config.noise_clip)
        next_actions = (self.target_actor(batch.next_states) + noise).clamp(-1, 1)
        next_q = self.target_critics(batch.next_states, next_actions).amin(0)
        return batch.rewards + config.discount * (1 - batch.terminals) * next_q

    def critic_loss(self, params: Params, batch: Batch, target: Tensor) -> Loss:
        """sum_i mean count_i (Q_i(s, a) - y)^2"""
        q = functional_call(self.critics, params, (batch.states, batch.actions))  # [critics, batch]
        loss = (batch.counts * (q - target).square()).mean(1).sum()
        return loss, {"critic_loss": loss, "q_mean": q.mean()}

    def actor_loss(self, params: Params, batch: Batch) -> Loss:
        """TD3+BC: -alpha mean Q_0(s, pi(s)) / mean |Q_0| + mean (pi(s) - a)^2"""
        actions = functional_call(self.actor, params, batch.states)
        q = self.critics(batch.states, actions, which=slice(1))  # [1, batch]
        cloning = (actions - batch.actions).square().mean()
        loss = -self.config.alpha * q.mean() / q.abs().mean().detach() + cloning
        return loss, {"actor_loss": loss, "bc_error": cloning}

    def cure_weight(self, states: Tensor, q: Tensor, u: Tensor) -> Tensor:
        """w = cure_level alpha mean u + min_alpha (TD3+BC's weight); the paper has w = alpha."""
        config = self.config
        alpha = self.coefficient(states, u)
        if self.as_printed:
            return alpha
        baseline = q.abs().mean() / (config.alpha * self.data.actions.shape[1])
        return config.cure_level * alpha * u.mean() + config.min_alpha * baseline

    def cure_actor_loss(self, params: Params, batch: Batch) -> Loss:
        """Eq. 4. The weight is a constant here, or the actor would learn to lower it."""
        actions = functional_call(self.actor, params, batch.states)
        q = self.critics(batch.states, actions)  # [critics, batch]
        u = q.detach().std(0)  # Eq. 1
        weight = self.cure_weight(batch.states, q, u).detach()
        cloning = (actions - batch.actions).square()  # [batch, action]
        loss = -q.amin(0).mean() + (weight * cloning.sum(1)).mean()
        metrics = {"actor_loss": loss, "bc_error": cloning.mean(), "cloning_weight": weight.mean()}
        return loss, metrics | {"u": u}

    def coefficient_loss(self, params: Params, states: Tensor, u: Tensor) -> Loss:
        """Calibration towards Eq. 3's target, plus a pull of the mean towards TD3+BC's weight."""
        alpha = functional_call(self.coefficient, params, (states, u))
        threshold = quantile(u, self.config.cure_quantile)
        excess = (u - threshold) / (threshold + 1e-6) if self.config.cure_threshold else u
        calibration = (alpha - self.coefficient.bounded(excess)).square().mean()
        stability = (alpha.mean() - self.config.alpha).square()
        return calibration + self.config.cure_stability_weight * stability, {
            "calibration_loss": calibration,
            "stability_loss": stability,
            "u_mean": u.mean(),
            "u_std": u.std(correction=0),
            "alpha_mean": alpha.mean(),
            "alpha_std": alpha.std(correction=0),
            "u_alpha_correlation": F.cosine_similarity(u - u.mean(), alpha - alpha.mean(), dim=0),
        }

    def update(self, rows: Tensor, noise: Tensor, train_actor: bool, cure: bool) -> Metrics:
        batch = self.batch(rows)
        target = self.bellman_target(batch, noise)
        metrics = self.critic_adam.minimize(self.critic_loss, self.critics, batch, target)
        if not train_actor:
            return metrics
        actor_loss = self.cure_actor_loss if cure else self.actor_loss
        metrics |= self.actor_adam.minimize(actor_loss, self.actor, batch)
        if cure:
            u = metrics.pop("u")
            metrics |= self.coefficient_adam.minimize(
                self.coefficient_loss, self.coefficient, batch.states, u
            )
        polyak(self.target_actor, self.actor, self.config.tau)
        polyak(self.target_critics, self.critics, self.config.tau)
        return metrics


# -------------------------------------------- Training --------------------------------------------


def training_rewards(config: Config, data: Data) -> Tensor:
    """What the critics learn from. Evaluation always uses the environment's own rewards."""
    if not config.normalize_reward:
        return data.rewards
    if "antmaze" in config.env:
        return data.rewards - 1
    spread = float(np.ptp(data.returns))
    require(spread > 0, "normalize_reward needs episodes whose returns differ")
    return data.rewards * (1000 / spread)


def train(config: Config) -> None:
    data = load_data(config)
    data.rewards = training_rewards(config, data)
    agent = Agent(config, data)
    with Run(config, data, agent) as run:  # finds its folder, and resumes from a checkpoint there
        update = run.accelerate(agent.update, agent.draw)
        for step in range(run.step + 1, run.last_step + 1):
            agent.bootstrap.redraw_if_due(step)
            cure = config.use_cure and step > config.cure_warmup_steps
            metrics = update(train_actor=step % config.policy_freq == 0, cure=cure)
            run.record(step, metrics)
            if step % config.log_freq == 0:
                run.log()
            if step % config.eval_freq == 0 or step == run.last_step:
                run.evaluate_in_background()
            if run.policy_is_due():
                run.keep_policy()
            if run.checkpoint_is_due():
                run.save()
            if run.signal:  # Ctrl-C or SIGTERM
                run.stop()
        run.finish()


# ----------------------------- The harness: identical in every script -----------------------------

# A new method needs no edits below. In order: errors, settings, data, the fast path, evaluation,
# files, and `Run`, which ties them together.

SCRIPTS = ["td3_bc", "cure_td3_bc", "cql", "cure_cql", "mopo", "moba"]
SOURCE = Path(__file__).read_bytes()
FORMAT = 2  # of a run folder's files
MAX_EVALUATIONS = 8  # under way at once; training waits for more
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR2  # the last is Slurm's, before a limit
LEASE_SECONDS = 60  # for which a killed job keeps its locks, where the file system has no flock
# Settings that cannot change a result. The data and `load_model` count by content, not by path.
INCIDENTAL = {"dataset", "load_model", "checkpoints_path", "model_cache", "name", "existing"}
INCIDENTAL |= {"device", "threads", "compile", "track", "project", "group"}
INCIDENTAL |= {"log_freq", "checkpoint_seconds", "keep_policies", "min_explained"}


class Refusal(SystemExit):
    """Ends the program with a message and no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Refusal(f"error: {message}")


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Name what an error is about. For input and output only: a bug keeps its traceback."""
    try:
        yield
    except (Exception, Refusal) as error:
        cause = str(error).removeprefix("error: ") or type(error).__name__
        raise Refusal(f"error: {subject}: {cause[:600]}") from None


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def suggest(word: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, such as (seed, "episode", 3), so that no purpose shifts another's."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


# Settings

# To PyYAML, 1e-3 is text unless it has a decimal point.
EXPONENT = "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "+-0123456789"
yaml.add_implicit_resolver(*EXPONENT, Loader=yaml.SafeLoader, Dumper=yaml.SafeDumper)
Layer = dict[str, yaml.Node]  # settings as they were typed


def read_layer(node: yaml.Node | None, subject: str) -> Layer:
    if node is None or node.tag.endswith(":null"):
        return {}
    require(isinstance(node, yaml.MappingNode), f"{subject} must hold `setting: value` lines")
    layer: Layer = {}
    for key, value in node.value:
        require(key.value not in layer, f"{key.value} appears twice")
        layer[key.value] = value
    return layer


def scripts_near(config: Path) -> set[str]:
    found = [*config.parent.glob("*.py"), *Path().glob("*.py"), *Path().glob("*/*.py")]
    return {script.stem for script in found}


def read_config(path: Path) -> list[Layer]:
    """A file's top level, and then its sections for this script."""
    top = read_layer(yaml.compose(path.read_bytes()), "it")
    own = [*SECTIONS, Path(__file__).stem]
    sections = {}
    for name in sorted(top.keys() - get_type_hints(Config).keys()):
        if name in SCRIPTS + own or name in scripts_near(path):
            sections[name] = read_layer(top.pop(name), f"the section {name}")
        elif isinstance(top[name], yaml.MappingNode):
            hint = f"A section for your own script needs {name}.py beside this file"
            require(False, f"unknown section {name}{suggest(name, SCRIPTS + own) or '.'} {hint}")
    for_others_only = sections and not top and sections.keys().isdisjoint(own)
    require(not for_others_only, f"it has nothing for {own[-1]}, only for {', '.join(sections)}")
    return [top, *(sections[name] for name in own if name in sections)]


def decode(kind: Any, node: yaml.Node) -> Any:
    """The annotation decides, so `007` can be a name, and `1e6` a whole number."""
    single = isinstance(node, yaml.ScalarNode)
    text = node.value if single else yaml.serialize(node)
    if get_origin(kind) in (Union, UnionType):  # as in `float | None`
        return None if text == "null" else decode(get_args(kind)[0], node)
    if get_origin(kind) is list:  # a flag gives it with or without brackets
        words = [yaml.ScalarNode("flag", word) for word in re.findall(r"[^][,\s]+", text)]
        return [decode(get_args(kind)[0], item) for item in (words if single else node.value)]
    if kind not in (str, bool, int, float):
        return pyrallis.decode(kind, yaml.safe_load(text))
    require(single, "must be a single value")
    if kind is str:
        return text
    with suppress(ValueError, yaml.YAMLError):  # pyrallis would let `flase` be true, and 2.7 be 2
        value = yaml.safe_load(text) if kind is bool else float(text.replace(".inf", "inf"))
        if kind is float or (value in (True, False) if kind is bool else value.is_integer()):
            return kind(value)
    wording = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
    raise ValueError(f"must be {wording}, not {text!r}")


def print_help() -> None:
    print(f"usage: {Path(__file__).name} [--config FILE]... [--SETTING VALUE]...\n\n{__doc__}")
    print("Settings, with their defaults:")
    for key, default in pyrallis.encode(Config()).items():
        comment = re.search(rf"\n    {key}: [^#\n]*#?(.*)", SOURCE.decode())
        print(f"  --{key} {json.dumps(default)}".ljust(36), comment[1] if comment else "")


def read_arguments(argv: list[str]) -> list[Layer]:
    """The layers of each config in turn, and last the flags."""
    layers: list[Layer] = []
    flags: Layer = {}
    words = iter(argv)
    for word in words:
        if word in ("-h", "--help"):
            print_help()
            sys.exit(0)
        flag, equals, text = word.partition("=")
        text = text if equals else next(words, "--")
        has_value = equals or not text.startswith("--")
        require(flag.startswith("--") and has_value, f"{word}: flags read --setting value")
        if flag in ("--config", "--config_path"):
            with blame(f"config {text}"):
                layers += read_config(Path(text).expanduser())
        else:
            flags[flag[2:]] = yaml.ScalarNode("flag", text)
    return [*layers, flags]


def parse_config(argv: list[str]) -> Config:
    """A later layer wins. A setting that is given takes effect, or is refused."""
    kinds = get_type_hints(Config)
    defaults = {key: float(x) if kinds[key] is float else x for key, x in vars(Config()).items()}
    settings: dict[str, Any] = dict(defaults)
    layer_of = dict.fromkeys(defaults, -1)
    for number, layer in enumerate(read_arguments(argv)):
        for key, node in layer.items():
            if key in IGNORED:
                only = IGNORED[key]
                require(only in (None, node.value), f"{key} does nothing here, so must be {only}")
                say(f"note: {key} has no effect here")
                continue
            require(key in kinds, f"unknown setting {key}{suggest(key, [*kinds, 'config'])}")
            is_null = node.tag.endswith(":null")
            with blame(key):
                settings[key] = defaults[key] if is_null else decode(kinds[key], node)
            layer_of[key] = number

    for key, switch in Config(**settings).unused().items():
        switched_later = layer_of[switch] > layer_of[key]  # as when a flag overrides a config
        message = f"{key} has no effect while {switch} is {json.dumps(settings[switch])}"
        require(settings[key] == defaults[key] or switched_later, message)
        settings[key] = defaults[key]
    config = Config(**settings)

    for key in "max_timesteps", "threads", "eval_freq", "n_episodes", "log_freq":
        require(settings[key] >= 1, f"{key} must be at least 1")
    for key in "checkpoint_seconds", "keep_policies":
        require(settings[key] >= 0, f"{key} must be at least 0")
    require(0 <= config.seed < 2**32, "seed must be between 0 and 4294967295")
    known_device = re.fullmatch(r"auto|cpu|cuda(:\d+)?", config.device)
    require(known_device, "device must be auto, cpu, cuda or cuda:N")
    for key, choices in ("precision", ["fp32", "bf16"]), ("existing", ["resume", "restart"]):
        require(settings[key] in ["auto", *choices], f"{key} must be auto, {' or '.join(choices)}")
    require(config.env or config.dataset, "nothing to train on: pass --config, --env or --dataset")
    require(config.env or not config.env_kwargs, "env_kwargs has no effect without env")
    return config


# Data

Arrays = dict[str, np.ndarray]


def make_env(config: Config) -> Any:
    if config.env not in gym.registry:
        sys.path.append(os.getcwd())  # where a user's own module is likeliest to be
        package = config.env.rpartition(":")[0] or config.env_package
        with blame(f"env {config.env} is unknown to Gymnasium, and {package} does not load"):
            importlib.import_module(package)
    name = config.env.rpartition(":")[2]
    require(name in gym.registry, f"unknown env {name}{suggest(name, gym.registry)}")
    with blame(f"env {name}"):
        env: Any = gym.make(name, **config.env_kwargs)
        for what, space in ("observations", env.observation_space), ("actions", env.action_space):
            message = f"it has {type(space).__name__} {what}; only Box works"
            require(isinstance(space, gym.spaces.Box), message)
        remedy = "--env_kwargs '{max_episode_steps: 1000}'"
        require(env.spec.max_episode_steps, f"it has no step limit; give it one with {remedy}")
    return env


def read_arrays(source: Any) -> Arrays:
    """D4RL's arrays from an HDF5 file or a dictionary, as float32 [rows, columns]."""
    keys = ["observations", "actions", "rewards", "terminals"]
    keys += [key for key in ("next_observations", "timeouts") if key in source]
    lengths = {key: source[key].shape[0] for key in source if getattr(source[key], "shape", None)}
    for key in keys:
        require(key in lengths, f"it has no array named {key}; see tools/convert.py")
        require(source[key].dtype.kind in "biuf", f"{key} must hold numbers")
        require(lengths[key] == lengths["observations"], f"observations and {key} differ in length")
    rows = lengths["rewards"]
    require(rows, "it has no rows")
    if len(keys) == 4 and isinstance(source, h5py.File):
        unread = ", ".join(key for key in lengths if key not in keys and lengths[key] == rows)
        message = f"it has no timeouts or next_observations, but {unread}, which may mark episodes"
        require(not unread, f"{message}. Pass it through tools/convert.py")

    arrays = {key: np.asarray(source[key][:], np.float32).reshape(rows, -1) for key in keys}
    for key, array in arrays.items():
        finite = np.isfinite(array).all(1)
        require(finite.all(), f"{key} has NaN or infinity in row {finite.argmin()}")
        width = arrays["observations"].shape[1] if key == "next_observations" else 1
        if key not in ("observations", "actions"):
            require(array.shape[1] == width, f"{key} has {array.shape[1]} columns, not {width}")
    filled = np.any([arrays[key].any(1) for key in ("observations", "actions", "rewards")], axis=0)
    used = len(np.trim_zeros(filled, "b"))
    message = f"its last {rows - used:,} rows are all zeros, as in a buffer that was never filled"
    require(rows - used < 10, f"{message}. Save the first {used:,} rows alone")
    return arrays


def read_text(source: Any, key: str) -> str:
    text = np.asarray(source.get(key, "")).item()
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def action_bounds(config: Config, actions: np.ndarray, env: Any) -> np.ndarray:
    """[2, action]: the settings, or else the environment's bounds, or else the data's range."""
    bounds = np.stack([actions.min(0), actions.max(0)])
    if env is not None:
        stated = np.stack([env.action_space.low.ravel(), env.action_space.high.ravel()])
        placeholder = np.abs(stated) > 100 * np.abs(bounds).max(0).clip(min=1)
        bounds = np.where(placeholder, bounds, stated.astype(np.float32))
    elif not (config.action_low or config.action_high):
        for i, column in enumerate(actions.T):
            discrete = np.ptp(column) > 0 and np.isin(column, range(-10, 11)).all()
            message = f"action {i} is always a small whole number, so it looks like a choice"
            remedy = "If values in between are valid too, set action_low and action_high"
            require(not discrete, f"{message}, and this method's actions are continuous. {remedy}")
    for side, key in enumerate(["action_low", "action_high"]):
        if given := getattr(config, key):
            fits = len(given) in (1, actions.shape[1]) and np.isfinite(given).all()
            require(fits, f"{key} must be one finite number, or {actions.shape[1]} of them")
            bounds[side] = given
    require((bounds[0] <= bounds[1]).all(), "action_low must not be above action_high")
    return bounds


def clip_actions(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """What the simulator got, where a noisy policy's actions were logged before it clipped them."""
    clipped = actions.clip(low, high)
    far = (np.abs(actions - clipped) > (high - low) / 4).mean(0)
    i = far.argmax()
    message = f"action {i} is far outside [{low[i]:g}, {high[i]:g}] in {far[i]:.0%} of the rows"
    remedy = "Save the actions as the simulator got them, or set action_low and action_high"
    require(far[i] <= 0.2, f"{message}, so it seems to be in other units. {remedy}")
    if share := (actions != clipped).mean():
        say(f"note: {100 * share:.2g}% of the actions lay outside their bounds, and are clipped")
    return clipped


def episode_ends(arrays: Arrays, task: Any, limit: int | None) -> np.ndarray:
    """Which rows are known to be the last of an episode."""
    ends = arrays["terminals"][:, 0] != 0
    if "timeouts" in arrays:
        if getattr(task, "terminals_come_in_runs", False) and "next_observations" not in arrays:
            ends[:] = False
        ends |= arrays["timeouts"][:, 0] != 0
    elif "next_observations" in arrays:
        ends[:-1] |= (arrays["next_observations"][:-1] != arrays["observations"][1:]).any(1)
    elif limit:
        for start, stop in pairwise([0, *(np.flatnonzero(ends) + 1), len(ends)]):
            ends[start + limit - 1 : stop : limit] = True
    else:
        say("note: with no timeouts, next_observations or step limit, only terminals end episodes")
    return ends


def episode_returns(arrays: Arrays, ends: np.ndarray, limit: int | None) -> np.ndarray:
    """[2, episodes]: each whole episode's rewards to its first terminal, and then to the limit."""
    terminals = arrays["terminals"][:, 0] != 0
    episode = ends.cumsum() - ends
    start = np.flatnonzero(np.r_[True, ends[:-1]])[episode]
    earlier_terminals = terminals.cumsum() - terminals
    rewards = arrays["rewards"][:, 0] * (earlier_terminals == earlier_terminals[start])
    age = np.arange(len(ends)) - start
    returns = [np.bincount(episode, x) for x in (rewards, rewards * (age < (limit or math.inf)))]
    last_is_whole = ends[-1] or age[-1] + 1 == limit or episode[-1] == 0  # or else the only one
    return np.stack(returns)[:, : episode[-1] + last_is_whole]


def transitions(arrays: Arrays, ends: np.ndarray) -> Arrays:
    """Without stored next states, a row that has no next row stays only if it is a terminal."""
    observations, actions = arrays["observations"], arrays["actions"]
    terminals = arrays["terminals"][:, 0] != 0
    ends = np.r_[ends[:-1], True]
    following = np.arange(len(ends)) + ~ends
    stored = "next_observations" in arrays
    next_rows = observations[following]
    next_observations = arrays.get("next_observations", next_rows)
    keep = terminals | ~ends | stored
    require(keep.any(), "it has no row with a next state")
    columns = {
        "observations": observations,
        "actions": actions,
        "rewards": arrays["rewards"][:, 0],
        "next_observations": next_observations,
        "terminals": terminals,
        "ends": ends | np.r_[~keep[1:], True],
        "next_actions": actions[following],
        "has_next_action": ~ends & (next_observations == next_rows).all(1),
    }
    return columns if keep.all() else {key: column[keep] for key, column in columns.items()}


def load_data(config: Config) -> Data:
    device = choose_device(config)
    env = make_env(config) if config.env else None
    task = env.unwrapped if env else None
    limit = env.spec.max_episode_steps if env else None
    message = f"{config.env} has no data: pass --dataset"
    require(config.dataset or hasattr(task, "get_dataset"), message)
    with blame(f"dataset {config.dataset or config.env}"), ExitStack() as stack:
        if config.dataset:
            path = Path(config.dataset).expanduser()
            path.open("rb").close()  # says more plainly than HDF5 what is wrong
            require(h5py.is_hdf5(path), "it is not an HDF5 file; see tools/convert.py")
            source = stack.enter_context(h5py.File(path))
        else:
            source = {"metadata/origin": "the task's own", **cast(Any, task).get_dataset()}
        origin = read_text(source, "metadata/origin") or "not recorded"
        names = read_text(source, "metadata/columns")
        arrays = read_arrays(source)
        spaces = {"observations": env.observation_space, "actions": env.action_space} if env else {}
        for key, space in spaces.items():
            message = f"its {key} have size {arrays[key].shape[1]}, not {config.env}'s"
            require(arrays[key].shape[1] == space.low.size, f"{message} {space.low.size}")
        low, high = action_bounds(config, arrays["actions"], env)
        arrays["actions"] = clip_actions(arrays["actions"], low, high)
        ends = episode_ends(arrays, task, limit)
        returns, returns_to_limit = episode_returns(arrays, ends, limit)
        columns = transitions(arrays, ends)

    hashed = [column for key, column in columns.items() if "next_action" not in key]
    sha256 = hashlib.sha256(repr([column.shape for column in hashed]).encode())
    for column in hashed:
        sha256.update(np.ascontiguousarray(column).data)
    return Data(
        **{key: torch.from_numpy(column).to(device) for key, column in columns.items()},
        action_low=torch.from_numpy(low).to(device),
        action_high=torch.from_numpy(high).to(device),
        returns=returns,
        mean_return=float(returns_to_limit.mean()),
        task=task,
        sha256=sha256.hexdigest(),
        origin=origin,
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


def reward_size(data: Data) -> float:
    """The mean size of the rewards that are not 0."""
    return float(data.rewards[data.rewards != 0].double().abs().mean().nan_to_num(1))


def reward_unit(data: Data) -> float:
    """1 for rewards of a usual size, as the default settings expect. Others are brought to 1."""
    size = reward_size(data)
    return 1.0 if 0.1 <= size <= 100 else size


# The fast path


def choose_device(config: Config) -> torch.device:
    """A GPU that is there but does not work is an error, or a job would idle it for days."""
    torch.set_num_threads(config.threads)
    if config.device == "cpu":
        return torch.device("cpu")
    gpus = max(torch.cuda.device_count(), torch.cuda._device_count_nvml())  # as the driver counts
    if config.device == "auto" and not gpus:
        return torch.device("cpu")
    index = int(config.device.partition(":")[2] or 0)
    require(index < gpus, f"device {config.device} is not among {gpus} GPUs; try --device cpu")
    remedy = "pass --device cpu, or install the build for CUDA 12.6 (pytorch.org), which also runs"
    with blame(f"PyTorch cannot use the GPU; {remedy} on drivers below 580 and on a P100 or V100"):
        torch.cuda.init()
        torch.cuda.set_device(index)
        card = int("{}{}".format(*torch.cuda.get_device_capability()))
        built = map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list())))
        oldest = min(built, default=0)
        require(card >= oldest, f"the card is sm_{card}, and this build starts at sm_{oldest}")
    return torch.device("cuda", index)


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def set_precision(network: nn.Module, precision: str) -> None:
    """A module opts into bf16 by having a `dtype` attribute, as MLP does."""
    for module in network.modules():
        if "dtype" in vars(module):
            vars(module)["dtype"] = torch.bfloat16 if precision == "bf16" else torch.float32


def tune_cpu(cleanup: ExitStack) -> None:
    torch.set_flush_denormal(True)  # Adam's averages for dead units decay into slow denormals
    cleanup.callback(torch.set_flush_denormal, False)
    if platform.libc_ver()[0] == "glibc":  # keep freed memory for the next update's tensors
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    # This sends fp32 products to oneDNN, which on AMD's Zen 4 and 5 is up to twice as fast as MKL.
    # It also allows them to be rounded, so it is undone where they are.
    features, onednn = torch.cpu.get_capabilities(), cast(Any, torch.backends.mkldnn).matmul
    if features.get("avx512_bf16") and not features.get("amx_bf16"):
        before = onednn.fp32_precision
        cleanup.callback(setattr, onednn, "fp32_precision", before)
        onednn.fp32_precision = "bf16"
        probe = torch.full((256, 256), 1 + 2**-23)
        if not probe.equal(probe @ torch.eye(256)):
            onednn.fp32_precision = before


def with_tensors(config: Config, device: torch.device) -> Config:
    """A copy for the update. A compiled graph would hold a Python number as a constant."""
    config = copy.copy(config)
    for key in AS_TENSORS:
        setattr(config, key, torch.tensor(float(getattr(config, key)), device=device))
    return config


def compile_whole(function: Callable[..., Metrics], agent: Agent) -> Callable[..., Metrics]:
    """As one graph for data of any length, or not at all where there is no compiler."""
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not (shutil.which(compiler) and Path(sysconfig.get_path("include"), "Python.h").exists()):
        say(f"note: no C++ compiler ({compiler}) or no Python.h, so training runs uncompiled")
        return function
    # These ride on another flag. -O2 -g0 builds twice as fast as PyTorch's choice, and runs no
    # slower. The name of the processor's features keeps unlike nodes apart in a shared cache.
    features = [name for name, has in torch.cpu.get_capabilities().items() if has is True]
    flags = f"off -O2 -g0 -DCPU_{digest(sorted(features))[:8]}"
    if importlib.import_module("torch._inductor.cpp_builder").is_gcc():
        flags += " -fno-dse"  # or GCC 12 and 13 get a bf16 transpose wrong
        # That function only calls the kernels, and optimising it can take half of the build.
        flags += " -Dinductor_entry_impl=__attribute__((optimize(0)))inductor_entry_impl"
    options: Any = {"cpp.enable_floating_point_contract_flag": flags, "size_asserts": False}
    if agent.device.type == "cpu":  # one C++ file calls all the kernels, with fewer trial builds
        options |= {"cpp_wrapper": True, "cpp.vec_isa_ok": True}
        options["cpp_cache_precompile_headers"] = False  # which only many files would repay
    torch._dynamo.config.force_nn_module_property_static_shapes = False  # so that the marks count
    torch._dynamo.config.force_parameter_static_shapes = False
    for tensor in filter(torch.is_tensor, [*vars(agent.data).values(), *agent.buffers()]):
        if len(agent.data.rewards) in tensor.shape:
            torch._dynamo.maybe_mark_dynamic(tensor, tensor.shape.index(len(agent.data.rewards)))
    compiled = torch.compile(
        function, fullgraph=True, dynamic=False, backend=inductor, options=options
    )
    return replayed(compiled)


def first_call(compiled: Callable[[], Metrics]) -> Metrics:
    """The call that compiles. It makes millions of objects, so garbage is collected less often."""
    before = gc.get_threshold()
    gc.set_threshold(100_000)
    try:
        return compiled()
    finally:
        gc.set_threshold(*before)


# Python maps memory anew whenever its calls pass the end of a small block of stack, which takes a
# tenth of a compile. A frame of this size gets a block with room for all the calls inside it.
first_call.__code__ = first_call.__code__.replace(co_stacksize=2**16)


class GraphCall(NamedTuple):
    graph: Callable[..., Any]
    inputs: tuple[Any, ...]  # the draws, and every tensor of the agent that the graph reads
    outputs: Any


LAST_CALL: deque[GraphCall] = deque(maxlen=1)


def inductor(traced: Any, example: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """PyTorch's usual compiler. Its graphs here also note their call, for `replayed`."""
    graph: Any = torch._inductor.compile(traced, example, options)

    def noted(*inputs: Any) -> Any:
        outputs = graph(*inputs)
        LAST_CALL.append(GraphCall(graph, inputs, outputs))
        return outputs

    return noted


def substitute(items: Iterable[Any], old: Iterable[Any], new: Iterable[Any]) -> list[Any]:
    """`items`, with each that is one of `old` replaced by its match in `new`."""
    matches = dict(zip(map(id, old), new, strict=True))
    return [matches.get(id(item), item) for item in items]


def replayed(compiled: Callable[..., Metrics]) -> Callable[..., Metrics]:
    """Most calls go straight to the graph, since PyTorch's checks take an eighth of an update."""
    firsts: dict[tuple, tuple[GraphCall, list[Any], Metrics]] = {}
    calls = Counter[tuple]()

    def call(*arguments: Any, **options: Any) -> Metrics:
        draws = tree_leaves(arguments)
        form = *options.items(), *(getattr(draw, "shape", draw) for draw in draws)
        calls[form] += 1
        if form not in firsts:
            metrics = first_call(partial(compiled, *arguments, **options))
            if LAST_CALL:  # which stays empty under TORCHDYNAMO_DISABLE=1
                firsts[form] = LAST_CALL.pop(), draws, metrics
            return dict(metrics)
        first, first_draws, first_metrics = firsts[form]
        inputs = substitute(first.inputs, first_draws, draws)
        if calls[form] % 101 != 2:  # a prime, so that the checks meet each phase of a schedule
            old, new = [*first.outputs, *first_draws], [*first.graph(*inputs), *draws]
            values = substitute(first_metrics.values(), old, new)
            return dict(zip(first_metrics, values, strict=True))
        metrics = compiled(*arguments, **options)
        graph, read, _ = LAST_CALL.pop()
        same = all(a is b for a, b in zip(inputs, read, strict=False) if torch.is_tensor(a))
        remedy = "Keep it in a tensor and change that in place, or make it a keyword option"
        require(same and graph is first.graph, f"a value in the compiled update changed. {remedy}")
        return metrics

    return call


def cuda_graph(step: Callable[[], Metrics]) -> Iterator[Metrics]:
    """The results of calling `step` again and again, from kernels that are recorded once."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    for _ in range(3):  # libraries set up in a stream's first calls, which cannot be recorded
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            metrics = step()
        torch.cuda.current_stream().wait_stream(stream)
        yield metrics
    with torch.cuda.graph(graph, stream=stream):  # records, and runs nothing
        metrics = step()
    while True:
        graph.replay()  # draws fresh random numbers, and overwrites the same tensors
        yield metrics


# Evaluation


@torch.no_grad()
def evaluate(policy: Policy, config: Config) -> dict[str, float]:
    """Plays episodes side by side. Every evaluation of a run has the same starts."""
    envs = [make_env(config) for _ in range(min(config.n_episodes, 25))]
    space = envs[0].action_space
    total = 0.0
    successes: dict[int, bool] = {}
    for first in range(0, config.n_episodes, len(envs)):
        running = list(range(min(len(envs), config.n_episodes - first)))
        seeds = [derive_seed(config.seed, "episode", first + i) for i in running]
        starts = [envs[i].reset(seed=seeds[i])[0].ravel() for i in running]
        observations = np.array(starts, np.float32)
        memory = torch.zeros(len(running), policy.memory_size)
        while running:
            if policy.memory_size:
                actions, memory = policy(torch.from_numpy(observations), memory)
            else:
                actions = policy(torch.from_numpy(observations))
            actions = actions.numpy().reshape(-1, *space.shape).astype(space.dtype)
            actions = actions.clip(space.low, space.high)
            for i in running.copy():
                observation, reward, terminated, truncated, info = envs[i].step(actions[i])
                observations[i] = observation.ravel()
                total += float(reward)
                if "success" in info:
                    successes[first + i] = successes.get(first + i) or bool(info["success"])
                if terminated or truncated:
                    running.remove(i)
    for env in envs:
        env.close()
    results = {"eval_return": total / config.n_episodes}
    if (score := normalized_score(envs[0].unwrapped, results["eval_return"])) is not None:
        results["d4rl_normalized_score"] = score
    if successes:
        results["eval_success"] = sum(successes.values()) / config.n_episodes
    return results


def normalized_score(task: Any, total_reward: float | None) -> float | None:
    if total_reward is None or not hasattr(task, "get_normalized_score"):
        return None
    return 100 * float(task.get_normalized_score(total_reward))


class Evaluation:
    """An evaluation in a forked process, which shares nothing with training from then on."""

    def __init__(self, policy: Policy, config: Config) -> None:
        self.policy = policy
        self.pipe, sender = multiprocessing.Pipe(duplex=False)
        fork = multiprocessing.get_context("fork")
        self.process = fork.Process(target=self.work, args=(config, sender))
        self.process.start()
        sender.close()

    def work(self, config: Config, sender: Any) -> None:
        def exit_with_the_run() -> None:
            cast(Any, multiprocessing.parent_process()).join()
            os._exit(1)

        threading.Thread(target=exit_with_the_run, daemon=True).start()
        for number in STOP_SIGNALS:  # the run decides what a signal ends
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # or the collector might free the run's CUDA tensors here
        torch.set_num_threads(1)
        torch.manual_seed(derive_seed(config.seed, "evaluation"))
        np.random.seed(derive_seed(config.seed, "evaluation"))
        try:
            sender.send(evaluate(self.policy, config))
        except (Exception, Refusal) as error:
            traceback.print_exc()
            sender.send(f"{type(error).__name__}: {error}")

    def results(self) -> dict[str, float]:
        answer: Any = "its process died"
        with suppress(EOFError):
            answer = self.pipe.recv()
        self.process.join(timeout=1)
        self.close()
        require(isinstance(answer, dict), answer)
        return answer

    def close(self) -> None:
        self.process.kill()
        self.process.join()


# Files


def code_digest(code: ast.AST | list[ast.stmt]) -> str:
    """The same for code that differs only in comments, docstrings and layout."""

    def is_docstring(node: Any) -> bool:
        return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

    def plain(node: Any) -> Any:  # ast.dump differs between versions of Python
        if isinstance(node, list):
            return [plain(item) for item in node if not is_docstring(item)]
        if isinstance(node, ast.AST):
            parts = {name: plain(x) for name, x in ast.iter_fields(node) if x not in (None, [])}
            return [type(node).__name__, parts]
        return repr(node)

    return digest(plain(code))[:12]


CODE = code_digest(ast.parse(SOURCE))


def env_code(task: Any) -> str:
    """The version of the modules that define the environment's classes."""
    names = {kind.__module__ for kind in type(task).__mro__} - sys.stdlib_module_names
    modules = map(sys.modules.get, names - {"gymnasium.core"})
    files = [Path(getattr(module, "__file__", None) or "") for module in modules]
    sources = [file.read_bytes() for file in files if file.suffix == ".py"]
    return digest(sorted(code_digest(ast.parse(source)) for source in sources))[:12]


def export(policy: Policy, observation_size: int, columns: str) -> bytes:
    """The content of a policy's file. It takes a batch of any size."""
    example = tuple(torch.zeros(2, size) for size in (observation_size, policy.memory_size) if size)
    shapes = [{0: torch.export.Dim("batch")}] * len(example)
    program = torch.export.export(policy, example, dynamic_shapes=shapes)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # which holds paths and source lines
    archive = io.BytesIO()
    torch.export.save(program, archive, extra_files={"columns.json": columns})
    return archive.getvalue()


def write_whole(path: Path, content: bytes | dict[str, Any]) -> None:
    """After a kill or a full disk, `path` holds the old content or the new."""
    if isinstance(content, dict) and path.suffix == ".json":
        content = f"{json.dumps(content, indent=2)}\n".encode()
    elif isinstance(content, dict):
        archive = io.BytesIO()  # torch.save to a file would not say that the disk is full
        torch.save(content, archive)
        content = archive.getvalue()
    part = Path(f"{path}.part")
    with blame(f"cannot write {path}"), ExitStack() as stack:
        path.parent.mkdir(exist_ok=True)
        stack.callback(part.unlink, missing_ok=True)
        with part.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        part.replace(path)


def load_record(path: Path) -> dict[str, Any]:
    """What `write_whole` made of a dictionary, if it is whole and holds no code."""
    require(path.exists(), f"{path} does not exist")
    with blame(f"{path} is damaged, or is not a file that a run wrote"):
        if path.suffix == ".json":
            record = json.loads(path.read_bytes())
        else:
            with zipfile.ZipFile(path) as archive:
                require(not archive.testzip(), "a checksum does not match")
            objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            require(not objects, f"it holds Python objects, {objects}")
            record = torch.load(path, map_location="cpu", weights_only=True)
        require(record["format"] > 0 and record["algorithm"], "it names no format or algorithm")
    return record


def read_record(path: Path, algorithm: str = ALGORITHM) -> dict[str, Any]:
    record = load_record(path)
    found, writer = record["format"], record["algorithm"]
    require(found <= FORMAT, f"{path} has format {found}, newer than this script's {FORMAT}")
    require(found == FORMAT, f"{path} has format {found}: run tools/upgrade.py on its folder")
    require(writer == algorithm, f"{path} is from {writer}, not {algorithm}")
    return record


def config_text(config: Config) -> str:
    settings = pyrallis.encode(config) | {"existing": "auto"}  # so that reuse restarts nothing
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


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


@contextmanager
def hold(path: Path, wait_for: str = "") -> Iterator[None]:
    """A lock that a killed process does not keep. Without `wait_for`, a held one is refused."""
    lock: Any = filelock.FileLock(path)
    patience = 1.0
    with tempfile.TemporaryFile(dir=path.parent) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX)
        except OSError:  # as on some Lustre mounts: then a marker that expires unless it is renewed
            lock = filelock.SoftFileLease(f"{path}.lease", lease_duration=LEASE_SECONDS)
            patience = 1.5 * LEASE_SECONDS
    with suppress(filelock.Timeout):
        lock.acquire(timeout=1)
    if not lock.is_locked:
        say(f"Waiting for {wait_for or 'another process'}, which holds {lock.lock_file}")
        with suppress(filelock.Timeout):
            lock.acquire(timeout=-1 if wait_for else patience)
    require(lock.is_locked, "another process is running in it")
    try:
        yield
    finally:
        lock.release()


def claim(folder: Path, restart: bool, cleanup: ExitStack) -> None:
    """Lock the run folder against a second process. A restart first moves an earlier run aside."""
    if not (restart or folder.exists()):
        for other in folder.parent.glob(f"{folder.name[:-10]}??????????/checkpoint.pt"):
            message = f"{other.parent} has an older format, and may be this run"
            known = other.with_name("status.json").exists()
            require(known, f"{message}. Run tools/upgrade.py on {folder.parent}, or move it away")
    with blame(f"cannot use the run folder {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(hold(folder / ".lock"))
        if restart and any(folder.glob("[!.]*")):
            names = (Path(f"{folder}.old{n}") for n in count(1))
            aside = folder.rename(next(name for name in names if not name.exists()))
            print(f"Moved the earlier run to {aside}")
            claim(folder, restart, cleanup)


# The run


def progress_bar(**options: Any) -> tqdm:
    """One that writes seldom into a job's log."""
    return tqdm(mininterval=0.5 if sys.stderr.isatty() else 30, miniters=1, **options)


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


class Log:
    """Lines go to metrics.jsonl and wandb in order, each as soon as it has its evaluation."""

    def __init__(self, folder: Path, config: Config, progress: Progress) -> None:
        self.path = folder / "metrics.jsonl"
        self.lines = progress.log
        self.evaluations: dict[int, Evaluation] = {}  # under way, by step
        self.written = 0
        write_whole(self.path, b"")  # a killed run wrote lines that it will now make again
        with blame("wandb"):
            self.tracker = start_wandb(folder, config, progress) if config.track else None
            self.first_untracked = self.tracker.step if self.tracker else math.inf

    def collect(self) -> dict[str, float]:
        """Take in the oldest evaluations, as far as they have ended. Returns the last results."""
        results = {}
        for step, evaluation in list(self.evaluations.items()):
            if not evaluation.pipe.poll():
                break
            with blame(f"the evaluation after update {step:,} failed"):
                results = evaluation.results()
            next(line for line in self.lines if line["step"] == step).update(results)
            del self.evaluations[step]
        return results

    def write(self) -> None:
        for line in self.lines[self.written :]:
            if line["step"] in self.evaluations:
                break
            with blame(f"cannot write {self.path}"), self.path.open("a") as file:
                print(json.dumps(line), file=file)
            if self.tracker and line["step"] >= self.first_untracked:
                self.tracker.log(dict(line), step=line["step"], commit=True)
            self.written += 1

    def close(self, failed: bool) -> None:
        for evaluation in self.evaluations.values():
            evaluation.close()
        if self.tracker:
            self.tracker.finish(exit_code=int(failed))


def start_wandb(folder: Path, config: Config, progress: Progress) -> Any:
    wandb = importlib.import_module("wandb")
    names = {"project": config.project, "group": config.group or None, "name": folder.name}
    init = partial(wandb.init, config=vars(config), dir=str(folder), resume="allow", **names)
    try:
        return init(id=progress.wandb_id or progress.id)
    except wandb.errors.CommError:  # as when the run was deleted there: its id is never reused
        progress.wandb_id = uuid.uuid4().hex
        return init(id=progress.wandb_id)


class Run:
    """A run's folder, and all that happens beside the updates. Entering it resumes the run."""

    def __init__(self, config: Config, data: Data, agent: Agent) -> None:
        self.config = config
        self.data = data
        self.agent = agent
        self.device = data.rewards.device
        best_precision = "bf16" if has_bf16(self.device) else "fp32"
        self.progress = Progress(config.precision.replace("auto", best_precision))
        self.metrics: Metrics = {}  # the newest value of each, still on the device
        self.result: dict[str, Any] = {}
        self.status = "running"
        self.env_code = env_code(data.task)
        self.signal = 0
        self.exit_at_signal = False
        torch.manual_seed(derive_seed(config.seed, "training"))
        parent = self.load_model() if config.load_model else []
        self.identity = identify(config, data.sha256, *parent)
        self.folder = run_folder(config, self.identity)

    @property
    def step(self) -> int:
        return self.progress.step

    def __enter__(self) -> Self:
        with ExitStack() as self.cleanup:
            if not (self.folder.exists() or self.config.load_model):
                self.mention_earlier_runs()
            claim(self.folder, self.config.existing == "restart", self.cleanup)
            self.last_step = self.progress.first_step + self.config.max_timesteps
            unevaluated = self.resume()
            set_precision(self.agent, self.progress.precision)
            self.introduce()
            if not self.result:
                self.start(unevaluated)
            self.cleanup = self.cleanup.pop_all()  # until the exit
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self.cleanup:
            if self.status == "running":
                self.status = "stopped"
                self.write_status()
            if type(error) is SystemExit and self.signal:
                if self.step > self.saved_step:
                    self.save()
                say(f"Stopped after update {self.step:,}. The same command resumes.")

    def mention_earlier_runs(self) -> None:
        """Those that differ only in their length or their data, which a user may mean to extend."""
        for path in self.folder.parent.glob(f"{self.folder.name[:-10]}??????????/checkpoint.pt"):
            with suppress(Exception, Refusal):  # another run's faults do not concern this one
                status = load_record(path.with_name("status.json"))
                length = yaml.safe_load(path.with_name("config.yaml").read_bytes())["max_timesteps"]
                sha256, made = status["dataset_sha256"], status["step"]
                if (
                    identify(replace(self.config, max_timesteps=length), sha256)
                    == status["identity"]
                ):
                    same_data = sha256 == self.data.sha256
                    what = f"{made:,} updates on {'this' if same_data else 'other'} data"
                    say(f"note: this run starts afresh, though {path.parent} has made {what}.")
                    if (more := self.config.max_timesteps - made * same_data) > 0:
                        say(f"To go on from it: --load_model {path.parent} --max_timesteps {more}")

    def restore(self, path: Path) -> dict[str, Any]:
        """Give the agent and the random generator a checkpoint's state."""
        checkpoint = read_record(path)
        with blame(f"{path} does not fit these settings and data"):
            earlier = yaml.safe_load(checkpoint["config"])
            for key in ["action_low", "action_high", *SET_AT_THE_START]:
                value = earlier.get(key, getattr(self.config, key))
                message = f"it was trained with {key} {json.dumps(value)}, which cannot change"
                require(getattr(self.config, key) == value, message)
            self.agent.load_state_dict(checkpoint["agent"])
        # Another seed, or another kind of device, starts a new stream of random numbers.
        torch.manual_seed(derive_seed(self.config.seed, checkpoint["progress"]["step"]))
        if checkpoint["seed"] == self.config.seed and self.device.type in checkpoint["rng"]:
            generator = torch.cuda if self.device.type == "cuda" else torch
            generator.set_rng_state(checkpoint["rng"][self.device.type])
        return checkpoint

    def load_model(self) -> list[object]:
        """Start from another run's weights and scalers. Returns what identifies its checkpoint."""
        path = Path(self.config.load_model).expanduser()
        states, actions = self.agent.state_scaler, self.agent.action_scaler
        varying = states.radius > 0
        unit = float(self.agent.reward_unit)
        parent = self.restore(path / "checkpoint.pt" if path.is_dir() else path)["progress"]
        self.agent.reward_unit.fill_(unit)
        with blame(f"{path} does not fit this data"):
            ignored = (varying & (states.radius == 0)).nonzero()[:, 0].tolist()
            require(not ignored, f"it ignores observations {ignored}, which never varied before")
            beyond = (self.data.actions - actions.center).abs() > 1.1 * actions.radius
            share, i = beyond.float().mean(0).max(0)
            low, high = (actions.center[i] + side * actions.radius[i] for side in (-1, 1))
            message = f"its action {i} stays in [{low:g}, {high:g}], and this data's does not"
            require(share <= 0.01, f"{message}. Train a new run")
        self.progress.step = self.progress.first_step = parent["step"]
        return [parent["id"], parent["step"]]

    def resume(self) -> dict[int, Params]:
        """Take up what the folder holds. Returns the policies that await their evaluations."""
        result, checkpoint = self.folder / "result.json", self.folder / "checkpoint.pt"
        unevaluated = {}
        if result.exists():
            self.result = read_record(result)
            self.status = "finished"
            kept = {key: self.result[key] for key in ("precision", "code", "runaway_q_step")}
            self.progress = Progress(step=self.last_step, **kept)
        elif checkpoint.exists():
            saved = self.restore(checkpoint)
            self.progress = Progress(**saved["progress"])
            unevaluated = saved["unevaluated"]
        else:
            return {}
        same_code = self.progress.code[-1]["version"] == CODE
        message = f"this script's code has changed since it wrote {self.folder}"
        choice = "--existing resume goes on with that run, and --existing restart moves it aside"
        require(same_code or self.config.existing == "resume", f"{message}. {choice}")
        print("This run has finished." if self.result else f"Resuming after update {self.step:,}.")
        return unevaluated

    def describe(self, total_reward: float) -> str:
        score = normalized_score(self.data.task, total_reward)
        text = f"return {total_reward:.1f}"
        return text if score is None else f"score {score:.1f} ({text})"

    def introduce(self) -> None:
        data = self.data
        size = f"{len(data.rewards):,} transitions, {len(data.returns):,} episodes"
        print(f"Data: {size}, mean {self.describe(data.mean_return)}")
        print(f"Origin: {data.origin}")
        print(f"Device: {self.device}, precision {self.progress.precision}")
        print(f"Run folder: {self.folder}", flush=True)
        if constant := (self.agent.state_scaler.radius == 0).nonzero()[:, 0].tolist():
            say(f"note: observations {constant} never vary in the data, so the policy ignores them")
        if self.agent.reward_unit != 1:
            say(f"note: Q and the losses count rewards in units of {self.agent.reward_unit:.3g}")

    def start(self, unevaluated: dict[int, Params]) -> None:
        """Write the folder's first files, and set up wandb, the signals and the clocks."""
        if not self.progress.code or self.progress.code[-1]["version"] != CODE:
            self.progress.code.append({"version": CODE, "after_step": self.step})
        self.write_status()
        write_whole(self.folder / "scripts" / f"{CODE}.py", SOURCE)
        write_whole(self.folder / "config.yaml", config_text(self.config).encode())
        self.logger = Log(self.folder, self.config, self.progress)
        self.cleanup.callback(lambda: self.logger.close(failed=not (self.result or self.signal)))
        for step, weights in unevaluated.items():
            self.logger.evaluations[step] = Evaluation(self.frozen_policy(weights), self.config)
        for number in STOP_SIGNALS:
            self.cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))
        tune_cpu(self.cleanup)
        self.started = time.monotonic() - self.progress.wall_seconds
        self.saved_at = self.collected_at = time.monotonic()
        self.saved_step = self.step
        self.timed_from = self.logged_at = self.step, time.perf_counter()
        self.logger.write()

    def on_signal(self, number: int, frame: object) -> None:
        self.signal = number
        if self.exit_at_signal:
            self.stop()

    def stop(self) -> None:
        """Exit as the signal asked. Leaving the `with` block saves."""
        self.exit_at_signal = False
        sys.exit(128 + self.signal)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For slow work that leaves the agent alone, so that a signal need not wait for it."""
        before = self.exit_at_signal
        self.exit_at_signal = True
        if self.signal:
            self.stop()
        try:
            yield
        finally:
            self.exit_at_signal = before
        self.timed_from = self.step + 1, time.perf_counter()

    def accelerate(self, function: Callable, draw: Callable, calls: int = 0) -> Callable:
        """`function(*draw(), **options)`, with a graph of its own for each choice of options."""
        is_long = (calls or self.config.max_timesteps) >= COMPILE_FROM
        wanted = is_long if self.config.compile is None else self.config.compile
        compiled = compile_whole(function, self.agent) if wanted else function
        forms: dict[tuple, Callable[[], Metrics]] = {}

        def call_once(**options: Any) -> Metrics:
            return compiled(*draw(), **options)

        def call(**options: Any) -> Metrics:
            key = tuple(options.items())
            if key in forms:
                return forms[key]()
            forms[key] = partial(call_once, **options)
            if wanted and self.device.type == "cuda":
                forms[key] = partial(next, cuda_graph(forms[key]))
            if compiled is function:
                return forms[key]()
            say("Compiling, which takes a minute or two the first time.")
            if not self.exit_at_signal:  # a signal may end this call halfway through an update,
                if self.step > self.saved_step + 100:
                    self.save()
                self.saved_step = self.step  # and then nothing must be saved
            with self.interruptible():
                return forms[key]()

        return call

    @cached_property
    def bar(self) -> tqdm:
        bar = progress_bar(total=self.last_step, initial=self.step, unit="update")
        return self.cleanup.enter_context(bar)

    def record(self, step: int, metrics: Metrics) -> None:
        """Count an update and keep its metrics. Once a second, bring the log up to date."""
        self.bar.update()
        self.progress.step = step
        self.metrics |= metrics
        if time.monotonic() - self.collected_at > 1:
            self.collect()
            self.logger.write()

    def collect(self, leave: float = math.inf) -> None:
        """Take in the evaluations that have ended, and wait until at most `leave` have not."""
        self.collected_at = time.monotonic()
        while True:
            if results := self.logger.collect():
                self.bar.set_postfix_str(self.describe(results["eval_return"]), refresh=False)
            if len(self.logger.evaluations) <= leave or self.signal:
                return
            time.sleep(0.01)

    def read_metrics(self) -> None:
        """Where training waits for the device, and where it ends if it has blown up."""
        tensors = self.metrics | self.agent.state_dict()
        finite = torch.stack([tensor.isfinite().all() for tensor in tensors.values()]).tolist()
        if not all(finite):
            self.collect(leave=0)
            self.logger.write()
            self.status = "diverged"
            self.write_status()
            what = f"{list(tensors)[finite.index(False)]} is not finite after update {self.step:,}"
            require(False, f"{what}. The run has diverged; any earlier checkpoint stays whole")
        self.progress.latest |= {key: value.tolist() for key, value in self.metrics.items()}

    def log(self) -> None:
        """Add this step's line to the log, unless it is there."""
        progress = self.progress
        if progress.log and progress.log[-1]["step"] == self.step:
            return
        self.read_metrics()
        clocks = {"steps_per_second": self.timed_from, "overall_steps_per_second": self.logged_at}
        for name, (since_step, since) in clocks.items():  # the first leaves out rollouts and waits
            if (updates := self.step - since_step) > 0:
                progress.latest[name] = updates / (time.perf_counter() - since)
        self.timed_from = self.logged_at = self.step, time.perf_counter()
        progress.log.append({"step": self.step, **progress.latest})
        q = progress.latest.get("q_mean", -math.inf)
        if not progress.runaway_q_step and q > self.runaway_q:
            progress.runaway_q_step = self.step
            self.warn_of_runaway_q()

    @cached_property
    def runaway_q(self) -> float:
        """The most that the rewards can add up to, plus a margin as large as their sum can be."""
        rewards = self.data.rewards / self.agent.reward_unit
        best = max(float(rewards.max()), 0) + self.agent.largest_bonus
        margin = float(rewards.abs().max()) or 1
        return (best + margin) / max(1 - self.config.discount, 1e-9)

    def warn_of_runaway_q(self) -> None:
        what = "mean Q was far above what the rewards can add up to"
        meaning = "The critics have run away, and the policy is likely to be poor"
        say(f"warning: after update {self.progress.runaway_q_step:,}, {what}. {meaning}.")

    def frozen_policy(self, weights: Params | None = None) -> Policy:
        policy = copy.deepcopy(self.agent.policy()).cpu().eval()
        set_precision(policy, "fp32")
        if weights:
            policy.load_state_dict(weights)
        return policy

    def evaluate_in_background(self) -> None:
        """The results join this step's line of the log when they are ready."""
        self.log()
        if self.config.env:
            self.collect(leave=MAX_EVALUATIONS - 1)
            self.logger.evaluations[self.step] = Evaluation(self.frozen_policy(), self.config)
            self.timed_from = self.step, time.perf_counter()

    def write_policy(self, path: Path) -> None:
        size = self.data.observations.shape[1]
        write_whole(path, export(self.frozen_policy(), size, self.data.columns))

    def policy_is_due(self) -> bool:
        """At `keep_policies` evenly spaced steps, of which the run's last is one."""
        done, kept = self.step - self.progress.first_step, self.config.keep_policies
        return done * kept % self.config.max_timesteps < kept

    def keep_policy(self) -> None:
        self.read_metrics()
        self.write_policy(self.folder / "policies" / f"{self.step}.pt2")
        self.timed_from = self.step, time.perf_counter()

    def checkpoint_is_due(self) -> bool:
        return time.monotonic() - self.saved_at >= self.config.checkpoint_seconds

    def header(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "algorithm": ALGORITHM,
            "seed": self.config.seed,
            "script_sha256": hashlib.sha256(SOURCE).hexdigest(),
        }

    def facts(self) -> dict[str, Any]:
        """What the tools need to know of a run, finished or not."""
        return self.header() | {
            "env": self.config.env,
            "env_code": self.env_code,
            "dataset_sha256": self.data.sha256,
            "dataset_origin": self.data.origin,
            "columns": self.data.columns,
            "code": self.progress.code,
            "precision": self.progress.precision,
            "runaway_q_step": self.progress.runaway_q_step,
        }

    def write_status(self) -> None:
        """A killed run's still says that it is running, but its `.lock` is free."""
        status = {"status": self.status, "step": self.step, "identity": self.identity}
        write_whole(self.folder / "status.json", self.facts() | status)

    def save(self) -> None:
        self.read_metrics()
        self.logger.write()
        evaluations = self.logger.evaluations
        self.progress.wall_seconds = time.monotonic() - self.started
        generator = torch.cuda if self.device.type == "cuda" else torch
        checkpoint = self.header() | {
            "config": config_text(self.config),
            "agent": self.agent.state_dict(),
            "rng": {self.device.type: generator.get_rng_state()},
            "progress": vars(self.progress),
            "unevaluated": {step: x.policy.state_dict() for step, x in evaluations.items()},
        }
        write_whole(self.folder / "checkpoint.pt", checkpoint)
        self.write_status()
        self.saved_at = time.monotonic()
        self.saved_step = self.step

    def finish(self) -> None:
        """Wait for the evaluations. Write the policy and the result, or whichever is missing."""
        policy = self.folder / "policy.pt2"
        if not self.result:
            self.write_policy(policy)
            self.collect(leave=0)
            if self.signal:
                self.stop()
            self.save()
            self.bar.close()
            self.write_result()
        elif not policy.exists():
            self.restore(self.folder / "checkpoint.pt")
            self.write_policy(policy)
        self.status = "finished"
        self.write_status()
        if (final := self.result["final_return"]) is not None:
            print(f"Final {self.describe(final)}, the mean of the last evaluations (at most 10)")
            print(f"Data's {self.describe(self.result['dataset_return'])}")
        print(f"Policy: {policy}")
        if self.progress.runaway_q_step:
            self.warn_of_runaway_q()

    def write_result(self) -> None:
        returns = [line["eval_return"] for line in self.progress.log if "eval_return" in line]
        final = float(np.mean(returns[-10:])) if returns else None
        libraries = [sys.modules.get(name) for name in ("torch", "numpy", "gymnasium", "mujoco")]
        versions = {library.__name__: library.__version__ for library in libraries if library}
        result = self.facts() | {
            "steps": self.step,
            "final_return": final,
            "final_score": normalized_score(self.data.task, final),
            "last_evaluation": self.progress.log[-1],
            "dataset_return": self.data.mean_return,
            "dataset_score": normalized_score(self.data.task, self.data.mean_return),
            "reward_unit": float(self.agent.reward_unit),
            "versions": {"python": platform.python_version(), **versions},
            "device": torch.cuda.get_device_name() if self.device.type == "cuda" else "cpu",
            "wall_seconds": time.monotonic() - self.started,
        }
        write_whole(self.folder / "result.json", result)
        self.result = result


def main(argv: list[str]) -> None:
    train(parse_config(argv))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before training, Ctrl-C has nothing to save
    main(sys.argv[1:])
