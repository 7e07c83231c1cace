"""MOBA: a recurrent policy on long rollouts of many models, with a penalty that adapts by step.

Each rollout stays with one member of the ensemble, so a policy that reads its history can tell
which dynamics it is in. MOPO's penalty is then relaxed by the policy's confidence, epsilon, and by
the models' disagreement, omega.

    model     sum_i mean ((mean_i - (s' - s, r))^2 / variance_i + log variance_i)
    rollout   (s' - s, r) ~ N(mean_i, variance_i), with one elite i from start to end
    context   h_t = GRU([s_t, a_(t-1)], h_(t-1)),  z_t = tanh(W h_t + b); the critics have their own
    epsilon   1 - the entropy of pi(s, z), rescaled to [0, 1]
    omega     min(rho, 1),  rho = variance of the elites' means / mean of their variances
    penalty   stored reward = r - penalty_coef (1 - epsilon omega) u,  u = max_i |sd_i(s, a)|
    target    y = r + discount (1 - terminal) (min_i Q'_i(z', s', a') - temperature log pi(a'))
    critics   sum_i mean (Q_i(z, s, a) - y)^2
    actor     mean (temperature log pi(b|z, s) - min_i Q_i(z, s, b)),  b ~ pi(z, s)

"MOBA: Model-Based Offline Reinforcement Learning with Adaptive Contextual Penalties", on top of
MOPO (Yu et al., 2020) and of the context of MAPLE (Chen et al., 2021).

    python algorithms/moba.py --config configs/halfcheetah_medium.yaml

Departures from the paper: omega is capped at 1, so that lambda = 1 - epsilon omega stays in [0, 1];
the penalty has a coefficient; updates see windows of a rollout, not all of it; and states, rewards
and targets are clipped. The paper's formula and its prose read omega in opposite ways, and the
setting `penalty` offers both. For data in any units, `normalize` standardises states, rewards and
the model's targets, and keeps one noisy output from spoiling the fit. The benchmarks' configs
switch it off. Where no bounds say where episodes end, the model learns it.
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

ALGORITHM = "moba"
SECTIONS = ["moba"]  # of a config; a section named as this file comes last
IGNORED: dict[str, str | None] = {}  # settings that pass with a notice
# Settings that are already in the weights, so that `load_model` cannot change them.
SET_AT_THE_START = ["normalize", "model_seed", "model_lr", "model_batch_size", "model_patience"]
SET_AT_THE_START += ["model_max_passes"]
# Settings that the update reads as tensors, so that another value needs no new compile.
AS_TENSORS = ["discount", "tau", "penalty_coef", "context_noise", "max_uncertainty"]
COMPILE_FROM = 3000  # updates; fewer are over sooner without compiling


@dataclass
class Config:
    env: str = ""  # Gymnasium environment; empty trains on `dataset` without evaluating
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # arguments of gym.make
    env_package: str = "offline_tasks"  # module to import when `env` is not registered
    dataset: str = ""  # HDF5 file in D4RL's layout; empty means the environment's own
    action_low: list[float] = field(default_factory=list)  # unless the environment's or the data's
    action_high: list[float] = field(default_factory=list)  # likewise; one number, or one an action
    normalize: bool = True  # standardise states, rewards and u, so that units make no difference
    healthy_low: list[float] = field(default_factory=list)  # a rollout goes on above these
    healthy_high: list[float] = field(default_factory=list)  # and below these; or the task's own

    n_models: int = 50  # size of the dynamics ensemble
    n_elites: int = 0  # how many of the best members make the rollouts; 0 means seven in ten
    model_seed: int = -1  # seeds the fit; -1 means `seed`
    model_hidden_dim: int = 200  # width of the model's four hidden layers
    model_layer_norm: bool = False  # LayerNorm in them, against diverging rollouts
    model_lr: float = 1e-3  # learning rate of the fit
    model_batch_size: int = 256  # rows for each member in a step of the fit
    model_patience: int = 5  # passes in which no member improves, before the fit stops
    model_max_passes: int = 100  # passes after which it stops in any case
    model_cache: str = "models"  # folder of fitted and half-fitted ensembles
    min_explained: float = 0.1  # least share of the variance that the model must explain; 0 is off

    rollout_freq: int = 1000  # updates in an epoch, which begins with new rollouts
    rollout_batch_size: int = 2000  # rollouts in an epoch
    rollout_length: int = 100  # the horizon: most steps in a rollout
    retain_epochs: int = 5  # the buffer keeps the rollouts of this many epochs
    penalty_coef: float = 1.0  # weight of the uncertainty in the stored reward

    penalty: str = "paper"  # lambda's form: paper, coverage (1 - omega for omega) or fixed (1)
    fix_epsilon: bool = False  # ablation: 1 in the place of epsilon
    fix_omega: bool = False  # ablation: 1 in the place of omega, or of coverage's 1 - omega
    penalty_context: str = "learned"  # the context that epsilon sees: learned, noisy or random
    context_noise: float = 0.5  # sd of the noise in a noisy context
    max_uncertainty: float = 20.0  # cap on u

    gru_dim: int = 128  # size of each GRU's hidden state
    context_dim: int = 16  # size of the context z
    window_length: int = 10  # steps in a training window
    history_refresh_epochs: int = 4  # epochs between runs of the GRUs over the data

    seed: int = 0  # seeds the weights, the batches, the rollouts and the evaluation
    max_timesteps: int = 1_000_000  # number of updates
    batch_size: int = 256  # windows in an update
    real_ratio: float = 0.05  # the share of them that comes from the data, rounded down
    discount: float = 0.99  # weight of the next state's value
    tau: float = 0.005  # how far the target critics move in an update
    policy_lr: float = 3e-4  # learning rate of the actor and its GRU
    policy_lr_decay: bool = True  # lower it to 0 along a cosine
    qf_lr: float = 3e-4  # learning rate of the critics and their GRU
    temperature_lr: float = 1e-4  # learning rate of the entropy's weight

    hidden_dim: int = 256  # width of the two hidden layers of the actor and the critics
    n_critics: int = 2  # size of the critic ensemble
    critic_layer_norm: bool = False  # LayerNorm before the critics' ReLUs, against runaway Q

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
        for key in "batch_size", "hidden_dim", "n_critics", "n_models", "model_hidden_dim":
            require(getattr(self, key) >= 1, f"{key} must be at least 1")
        for key in "model_batch_size", "model_patience", "model_max_passes":
            require(getattr(self, key) >= 1, f"{key} must be at least 1")
        for key in "rollout_freq", "rollout_batch_size", "rollout_length", "retain_epochs":
            require(getattr(self, key) >= 1, f"{key} must be at least 1")
        for key in "model_lr", "policy_lr", "qf_lr", "temperature_lr":
            require(0 < getattr(self, key) < math.inf, f"{key} must be finite and above 0")
        for key in "real_ratio", "discount", "tau", "min_explained":
            require(0 <= getattr(self, key) <= 1, f"{key} must be between 0 and 1")
        require(0 <= self.penalty_coef < math.inf, "penalty_coef must be finite and at least 0")
        require(0 <= self.n_elites <= self.n_models, "n_elites must be between 0 and n_models")
        require(-1 <= self.model_seed < 2**32, "model_seed must be between -1 and 4294967295")
        for key in "gru_dim", "context_dim", "window_length", "history_refresh_epochs":
            require(getattr(self, key) >= 1, f"{key} must be at least 1")
        for key in "context_noise", "max_uncertainty":
            require(0 <= getattr(self, key) < math.inf, f"{key} must be finite and at least 0")
        require(self.discount < 1, "discount must be below 1, which bounds the targets")
        known = self.penalty in ("paper", "coverage", "fixed")
        require(known, "penalty must be paper, coverage or fixed")
        known = self.penalty_context in ("learned", "noisy", "random")
        require(known, "penalty_context must be learned, noisy or random")

    @property
    def fit_seed(self) -> int:
        return self.seed if self.model_seed < 0 else self.model_seed

    def unused(self) -> dict[str, str]:
        """Settings that can have no effect as things stand, each with the switch that says so."""
        unused = {}
        if self.penalty_context != "noisy":
            unused["context_noise"] = "penalty_context"
        context = ["penalty_context", "context_noise"]
        if self.fix_epsilon:
            unused |= dict.fromkeys(context, "fix_epsilon")
        if self.penalty == "fixed":
            unused |= dict.fromkeys([*context, "fix_epsilon", "fix_omega"], "penalty")
        return unused


# --------------------------------------- Networks and data ----------------------------------------

MIN_LOG_STD, MAX_LOG_STD = -5, 2  # of the policy


class MLP(nn.Module):
    """Layers on the concatenated inputs.

    Only the hidden products use `dtype`, since bf16 cannot tell 300 from 301.
    """

    def __init__(
        self, sizes: list[int], layer_norm: bool = False, activation: Any = F.relu
    ) -> None:
        super().__init__()
        norm = nn.LayerNorm if layer_norm else nn.Identity
        self.hidden = nn.ModuleList(nn.Linear(n_in, n_out) for n_in, n_out in pairwise(sizes[:-1]))
        self.norms = nn.ModuleList(norm(size) for size in sizes[1:-1])
        self.output = nn.Linear(sizes[-2], sizes[-1])
        self.activation = activation
        self.dtype = torch.float32

    def forward(self, *inputs: Tensor) -> Tensor:
        x = torch.cat(inputs, dim=-1)
        for layer, norm in zip(self.hidden, self.norms, strict=True):
            weight, bias = layer.parameters()
            x = x.to(self.dtype) @ weight.T.to(self.dtype)  # a stack's weight.T is contiguous
            x = self.activation(norm(x.float() + bias))
        return self.output(x)


def stack_members(members: list[MLP]) -> MLP:
    """One network that holds the parameters of all on a leading axis, for torch.vmap."""
    for name, stacked in stack_module_state(list(members))[0].items():
        if stacked.ndim == 3:  # laid out as its gradient will be, so that Adam reads both in order
            stacked = stacked.mT.contiguous().mT
        members[0].get_parameter(name).data = stacked
    return members[0]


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


class Dynamics(nn.Module):
    """An ensemble of Gaussians over the change of state and the reward, in `target_scaler`'s units.

    The fit sorts the members by their holdout errors, so the elites are the first `n_elites`.
    """

    def __init__(self, state_dim: int, action_dim: int, config: Config, learn_ends: bool) -> None:
        super().__init__()
        inputs, outputs = state_dim + action_dim, state_dim + 1
        sizes = [inputs, *[config.model_hidden_dim] * 4, 2 * outputs]
        self.n_models = config.n_models
        self.n_elites = config.n_elites or round(0.7 * config.n_models)
        self.scaler = Scaler(torch.zeros(inputs), torch.ones(inputs))
        self.target_scaler = Scaler(torch.zeros(outputs), torch.ones(outputs))
        members = [MLP(sizes, config.model_layer_norm, F.silu) for _ in range(config.n_models)]
        self.stack = stack_members(members)
        self.high = nn.Parameter(torch.full((outputs,), 0.5))  # the log variance's bounds
        self.low = nn.Parameter(torch.full((outputs,), -10.0))
        self.errors = nn.Buffer(torch.zeros(config.n_models))
        self.passes = nn.Buffer(torch.tensor(0))
        self.ending = MLP([*sizes[:3], 1]) if learn_ends else None  # the log odds of a terminal

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Means and log variances [models, batch, state + 1], for one batch or one a member."""
        inputs = self.scaler(torch.cat([states, actions], dim=-1)).expand(self.n_models, -1, -1)
        run_each = torch.vmap(partial(functional_call, self.stack))
        mean, raw = run_each(dict(self.stack.named_parameters()), inputs).chunk(2, dim=-1)
        return mean, self.low + F.softplus(self.high - F.softplus(self.high - raw) - self.low)

    def end_chance(self, states: Tensor, actions: Tensor) -> Tensor:
        """[batch]: how likely the step is to be a terminal, where no bounds say so."""
        if self.ending is None:
            return states.new_zeros(len(states))
        return self.ending(self.scaler(torch.cat([states, actions], dim=-1)))[:, 0].sigmoid()

    def elite_error(self) -> Tensor:
        return self.errors[: self.n_elites].mean()


class GRU(nn.GRUCell):
    """h_t = GRU([s_t, a_(t-1)], h_(t-1)) along a sequence. nn.GRU does not compile."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__(input_size, hidden_size)
        self.dtype = torch.float32  # of the product with the hidden state, which itself stays fp32

    def unroll(self, hidden: Tensor, states: Tensor, previous_actions: Tensor) -> Tensor:
        """[batch, steps, hidden], from the hidden state before the first step, [batch, hidden]."""
        inputs = torch.cat([states, previous_actions], dim=-1)
        outputs = []
        for step in F.linear(inputs, self.weight_ih, self.bias_ih).unbind(1):
            weight = self.weight_hh.to(self.dtype)  # anew, so that the gradients add up in fp32
            recurrent = F.linear(hidden.to(self.dtype), weight).float() + self.bias_hh
            x, h = step.chunk(3, dim=-1), recurrent.chunk(3, dim=-1)
            reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
            hidden = keep * hidden + (1 - keep) * (x[2] + reset * h[2]).tanh()
            outputs.append(hidden)
        return torch.stack(outputs, dim=1)


class Actor(nn.Module):
    """The mean and log sd of a Gaussian. An action is the tanh of a draw from it."""

    def __init__(self, state_dim: int, action_dim: int, config: Config) -> None:
        super().__init__()
        hidden = [config.hidden_dim] * 2
        self.context = nn.Sequential(nn.Linear(config.gru_dim, config.context_dim), nn.Tanh())
        self.mlp = MLP([config.context_dim + state_dim, *hidden, 2 * action_dim])

    def forward(self, hidden: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        return self.gaussian(self.context(hidden), states)

    def gaussian(self, context: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.mlp(context, states).chunk(2, dim=-1)
        return mean, raw.clamp(MIN_LOG_STD, MAX_LOG_STD)


class Critic(MLP):
    """Q(z, s, a), with a context layer of its own on the critics' GRU."""

    def __init__(self, sizes: list[int], config: Config) -> None:
        super().__init__([config.context_dim + sizes[0], *sizes[1:]], config.critic_layer_norm)
        self.context = nn.Sequential(nn.Linear(config.gru_dim, config.context_dim), nn.Tanh())

    def forward(self, *inputs: Tensor) -> Tensor:
        hidden, states, actions = inputs
        context = self.context(hidden.contiguous())  # a slice would take one small product a row
        return super().forward(context, states, actions)


class Recurrent(nn.Module):
    """A GRU and the head that reads it, which one loss trains together."""

    def __init__(self, gru: GRU, head: nn.Module) -> None:
        super().__init__()
        self.gru = gru
        self.head: Any = head

    def forward(self, hidden: Tensor, states: Tensor, previous: Tensor, *actions: Tensor) -> Any:
        return self.head(self.gru.unroll(hidden, states, previous), states, *actions)


def sample(gaussian: tuple[Tensor, Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
    """Actions and their log densities, from standard normal noise."""
    mean, log_std = gaussian
    z = mean + log_std.exp() * noise
    log_normal = -noise.square() / 2 - log_std - math.log(2 * math.pi) / 2
    log_tanh_slope = 2 * (math.log(2) - z - F.softplus(-2 * z))
    return z.tanh(), (log_normal - log_tanh_slope).sum(-1)


class LogScalar(nn.Module):
    """A positive number, trained as its logarithm."""

    def __init__(self, log: float) -> None:
        super().__init__()
        self.log = nn.Parameter(torch.tensor(log))


class Critics(nn.Module):
    """Independently initialised critics, evaluated as one."""

    def __init__(self, members: list[MLP]) -> None:
        super().__init__()
        self.stack = stack_members(members)

    def forward(self, *inputs: Tensor) -> Tensor:
        run_each = torch.vmap(lambda member: functional_call(self.stack, member, inputs))
        return run_each(dict(self.stack.named_parameters())).squeeze(-1)  # [critics, ...]


class Policy(nn.Module):
    """What is evaluated and exported: raw observations in, the environment's actions out."""

    def __init__(self, state_scaler: Scaler, actor: Recurrent, action_scaler: Scaler) -> None:
        super().__init__()
        self.state_scaler = state_scaler
        self.actor = actor
        self.action_scaler = action_scaler
        self.memory_size = actor.gru.hidden_size + len(action_scaler.center)

    def forward(self, observations: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The memory is the GRU's state and the previous action: zero at an episode's start."""
        states = self.state_scaler(observations)
        size = self.actor.gru.hidden_size
        hidden, previous = memory[:, :size], memory[:, size:]
        hidden = self.actor.gru.unroll(hidden, states[:, None], previous[:, None])[:, 0]
        actions = self.actor.head(hidden, states)[0].tanh()
        return self.action_scaler.invert(actions), torch.cat([hidden, actions], dim=-1)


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


# ---------------------------------------- The model's fit -----------------------------------------

# A loss takes the parameters that it trains, and runs their network by `functional_call`. A network
# that it calls directly stays as it is, though gradients still flow through to its inputs.
Params = dict[str, Tensor]
Metrics = dict[str, Tensor]
Loss = tuple[Tensor, Metrics]
WEIGHT_DECAY = {
    "hidden.0": 2.5e-5,
    "hidden.1": 5e-5,
    "hidden.2": 7.5e-5,
    "hidden.3": 7.5e-5,
    "output": 1e-4,
}
MIN_PASS_ROWS = 25_000  # fewer are repeated, or the fit's patience would end before it has begun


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


def standardiser(x: Tensor, size: Tensor) -> Scaler:
    """For the columns of `x`. One is constant if it varies only as float32 rounds its `size`."""
    std = x.std(0, correction=0)
    return Scaler(x.mean(0), std * (std > 2e-7 * size.abs().amax(0)))


class Fit(nn.Module):
    """Trains a copy of the model. Its random numbers follow from its seed and the pass alone."""

    def __init__(self, config: Config, data: Data, model: Dynamics) -> None:
        super().__init__()
        self.config = config
        self.data = data
        device = data.rewards.device
        generator = torch.Generator().manual_seed(derive_seed(config.fit_seed, "model"))

        rows = torch.randperm(len(data.rewards), generator=generator).int().to(device)
        held = min(len(rows) // 5, 1000)
        self.holdout, self.training_rows = rows[:held], rows[held:]
        self.steps_per_pass = math.ceil(
            max(len(rows) - held, MIN_PASS_ROWS) / config.model_batch_size
        )
        self.rows = rows.new_zeros(config.n_models, config.model_batch_size)  # of one step
        self.order = rows.new_empty(self.steps_per_pass, *self.rows.shape)  # of one pass

        self.model = copy.deepcopy(model)
        self.set_units(self.training_rows[:1_000_000])
        layers = [self.model.stack.get_submodule(layer) for layer in WEIGHT_DECAY]
        if ending := self.model.ending:
            layers += [*ending.hidden, ending.output]
        for layer in layers:
            weight, bias = layer.parameters()  # [..., out, in]
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(noise / (2 * math.sqrt(weight.shape[-1])))
            bias.zero_()
        self.model.errors.fill_(math.inf)
        self.best = copy.deepcopy(self.model.stack)
        self.adam = Adam(self.model, config.model_lr)
        self.idle_passes = nn.Buffer(torch.tensor(0))
        self.requires_grad_(False).to(device)

    def set_units(self, rows: Tensor) -> None:
        """Inputs are standardised, and with `normalize` so are the targets."""
        states, actions, targets, _ = self.examples(rows)
        inputs = torch.cat([states, actions], dim=1)
        self.model.scaler = standardiser(inputs, size=inputs)
        standard = standardiser(targets, size=torch.cat([states, targets[:, -1:]], dim=1))
        self.varies = standard.radius > 0
        if self.config.normalize:
            self.model.target_scaler = standard
        else:
            self.model.target_scaler.radius[-1] = reward_unit(self.data)

    def batches(self) -> Tensor:
        """This pass's rows, [steps, models, batch]: each member's bootstrap sample, reshuffled."""
        device, rows = self.rows.device, len(self.training_rows)
        wrapped = torch.arange(self.order[:, 0].numel(), device=device) % rows
        generator = torch.Generator(device)
        for member in range(self.config.n_models):
            generator.manual_seed(derive_seed(self.config.fit_seed, "sample", member))
            sample = torch.randint(rows, (rows,), generator=generator, device=device)
            generator.manual_seed(derive_seed(self.config.fit_seed, member, int(self.model.passes)))
            shuffled = sample[torch.randperm(rows, generator=generator, device=device)[wrapped]]
            self.order[:, member] = self.training_rows[shuffled].view(self.steps_per_pass, -1)
        return self.order

    def examples(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """s, a, the targets (s' - s, r) in the model's units, and which of those are known."""
        states, actions = self.data.observations[rows], self.data.actions[rows]
        changes = self.data.next_observations[rows] - states
        targets = torch.cat([changes, self.data.rewards[rows][..., None]], dim=-1)
        # In a file without next states, a terminal row repeats its own state.
        moved = ~self.data.terminals[rows] | changes.any(-1)
        known = F.pad(moved[..., None].expand_as(changes), (0, 1), value=True)
        return states, actions, self.model.target_scaler(targets), known

    def loss(self, params: Params, rows: Tensor) -> Loss:
        """sum_i mean (error^2 / variance + log variance), a pull on its bounds, weight decay."""
        states, actions, targets, known = self.examples(rows)  # [models, batch, ...]
        mean, log_variance = functional_call(self.model, params, (states, actions))
        errors = (mean - targets).square() * (-log_variance).exp() + log_variance
        if self.config.normalize:  # beta-NLL, or a reward that jumps would be put down to noise
            std = (log_variance / 2).exp().detach()
            errors = errors * std / std.mean()
        bounds = 0.01 * (params["high"] - params["low"]).sum()
        decay = sum(
            rate / 2 * params[f"stack.{layer}.weight"].square().sum()
            for layer, rate in WEIGHT_DECAY.items()
        )
        loss = (errors * known).mean((1, 2)).sum() + bounds + decay
        return loss + self.ending_loss(params, rows), {}

    def ending_loss(self, params: Params, rows: Tensor) -> Tensor | float:
        """The cross-entropy of the terminals, where the model learns them."""
        if self.model.ending is None:
            return 0.0
        own = {name: params[f"ending.{name}"] for name, _ in self.model.ending.named_parameters()}
        inputs = torch.cat([self.data.observations[rows], self.data.actions[rows]], dim=-1)
        log_odds = functional_call(self.model.ending, own, self.model.scaler(inputs))[..., 0]
        return F.binary_cross_entropy_with_logits(log_odds, self.data.terminals[rows].float())

    def step(self, rows: Tensor) -> Metrics:
        return self.adam.minimize(self.loss, self.model, rows)

    def holdout_errors(self) -> Tensor:
        """Mean squared errors, [models, outputs]."""
        states, actions, targets, known = self.examples(self.holdout)
        return ((self.model(states, actions)[0] - targets).square() * known).mean(1)

    def member_errors(self) -> Tensor:
        """[models]. In a plain mean, one noisy output would hide that the others still improve."""
        errors = self.holdout_errors()
        return (errors + 1e-4).log().mean(1).exp() if self.config.normalize else errors.mean(1)

    def explained(self) -> Tensor:
        """The share of each output's variance that the elites explain; NaN for a constant one."""
        _, _, targets, known = self.examples(self.holdout)
        mean = (targets * known).sum(0) / known.sum(0)
        variance = ((targets - mean).square() * known).mean(0)
        shares = 1 - self.holdout_errors()[: self.model.n_elites].mean(0) / variance
        return shares.clamp(min=0).where(self.varies & (variance > 0), math.nan)

    def end_pass(self) -> bool:
        """Keep the members whose holdout error fell by over 1%, and say whether the fit is over."""
        model = self.model
        errors = self.member_errors()
        require(errors.isfinite().all(), "the model's error is not finite: lower model_lr")
        improved = errors < 0.99 * model.errors
        model.errors[improved] = errors[improved]
        for best, weights in zip(self.best.parameters(), model.stack.parameters(), strict=True):
            best[improved] = weights[improved]
        model.passes.add_(1)
        self.idle_passes.add_(1).mul_(~improved.any())  # any improvement starts the count anew
        stalled = self.idle_passes >= self.config.model_patience
        return bool(stalled or model.passes >= self.config.model_max_passes)

    def result(self) -> Dynamics:
        """The model with each member's best weights, and the best member first."""
        model = self.model
        errors, order = model.errors.sort(stable=True)
        model.errors.copy_(errors)
        for best, weights in zip(self.best.parameters(), model.stack.parameters(), strict=True):
            weights.copy_(best[order])
        return model


# ------------------------------------------- The update -------------------------------------------


class Batch(NamedTuple):
    """Windows of consecutive steps. Those after an episode's or a rollout's end are padding."""

    hidden: Tensor  # [batch, 2, gru]: the actor's and the critics' GRU before the window
    states: Tensor  # [batch, steps + 1, state], scaled; the last is the state after the window
    actions: Tensor  # [batch, steps + 1, action], in [-1, 1]; the first is from before the window
    rewards: Tensor  # [batch, steps]
    terminals: Tensor  # [batch, steps]
    valid: Tensor  # [batch, steps]: 0 for padding, which must still be finite

    def mean(self, x: Tensor) -> Tensor:
        """Over the valid steps."""
        return (x * self.valid).sum() / self.valid.sum()


class History(nn.Module):
    """Both GRUs' states before the data's rows. A checkpoint keeps only their weights.

    Large data has them for every `stride`-th row only, and windows and rollouts start at those.
    """

    MAX_ROWS = 2_000_000  # 2 GB at the default gru_dim

    def __init__(self, config: Config, data: Data, grus: list[GRU]) -> None:
        super().__init__()
        self.grus = nn.ModuleList(copy.deepcopy(grus))
        self.period = -1
        self.interval = config.history_refresh_epochs * config.rollout_freq
        self.stride = math.ceil(len(data.rewards) / self.MAX_ROWS)
        jumps = (data.next_observations != data.observations.roll(-1, 0)).any(1)
        self.ends = nn.Buffer(data.ends | jumps, persistent=False)  # shuffled rows have no history
        with blame("no room for the data's hidden states; lower gru_dim"):
            hidden = data.rewards.new_zeros(len(self.ends[:: self.stride]), 2, config.gru_dim)
        self.hidden = nn.Buffer(hidden, persistent=False)

    def draw(self, n: int) -> Tensor:
        return self.stride * torch.randint(len(self.hidden), (n,), device=self.hidden.device)

    def forward(self, rows: Tensor) -> Tensor:
        return self.hidden[rows // self.stride]

    def refresh_if_due(self, agent: "Agent", step: int) -> None:
        period, offset = divmod(step - 1, self.interval)
        if period == self.period:
            return
        self.period = period
        if offset == 0:  # otherwise the run has just resumed, and the stored weights hold
            for gru, network in zip(self.grus, (agent.actor, agent.critics), strict=True):
                gru.load_state_dict(network.gru.state_dict())
        self.hidden.zero_()
        starts = self.ends.roll(1).nonzero()[:, 0]
        lengths, order = starts.diff(append=starts.new_tensor([len(self.ends)])).sort(stable=True)
        for rows, left in zip(
            starts[order].split(10_000), lengths.cpu().split(10_000), strict=True
        ):
            hidden = self.hidden.new_zeros(len(rows), *self.hidden.shape[1:])
            for t in range(left[-1]):  # episodes side by side, and no step waits for the device
                running = int((left > t).sum())  # the longest come last
                rows, hidden = rows[-running:], hidden[-running:]
                stored = (rows % self.stride == 0)[:, None, None]
                self.hidden.index_add_(0, rows // self.stride, hidden * stored)
                states = agent.state_scaler(agent.data.observations[rows])
                hidden = advance(self.grus, hidden, states, agent.previous_actions(rows))
                rows = rows + 1


def advance(grus: Iterable[Any], hidden: Tensor, states: Tensor, previous: Tensor) -> Tensor:
    """One step of both GRUs, from and to [batch, 2, gru], after the actions `previous`."""
    inputs = states[:, None], previous[:, None]
    return torch.cat([gru.unroll(hidden[:, i], *inputs) for i, gru in enumerate(grus)], dim=1)


class Buffer(nn.Module):
    """The newest entries from the rollouts, in a ring."""

    def __init__(self, example: Batch, config: Config) -> None:
        super().__init__()
        windows = math.ceil(config.rollout_length / config.window_length)
        self.capacity = config.retain_epochs * config.rollout_batch_size * windows
        self.counts = nn.Buffer(torch.zeros(config.retain_epochs, dtype=torch.long))  # by epoch
        with blame("no room for the rollouts; lower rollout_batch_size or retain_epochs"):
            columns = [column.new_zeros(self.capacity, *column.shape[1:]) for column in example]
        self.columns = nn.ParameterList(columns)
        self.added = nn.Buffer(torch.tensor(0))
        self.size = nn.Buffer(torch.tensor(0))

    def add(self, batch: Batch) -> None:
        offsets = torch.arange(len(batch.rewards), device=self.added.device)
        slots = (self.added + offsets) % self.capacity
        for column, new in zip(self.columns, batch, strict=True):
            column[slots] = new.float()
        self.added.add_(len(slots))
        self.counts.copy_(F.pad(self.counts[1:], (0, 1), value=len(slots)))
        self.size.copy_(self.counts.sum())  # older windows' hidden states are stale

    def draw(self, n: int) -> Tensor:
        """Slots of random entries. As randint's limit, the size would freeze in a CUDA graph."""
        ages = torch.randint(2**62, (n,), device=self.size.device) % self.size
        return (self.added - 1 - ages) % self.capacity

    def forward(self, slots: Tensor) -> Batch:
        return Batch(*(column[slots] for column in self.columns))


def polyak(target: nn.Module, online: nn.Module, tau: float) -> None:
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.add_(tau * (new - old))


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
        unit = reward_size(data) if config.normalize else reward_unit(data)
        self.reward_unit = nn.Buffer(torch.tensor(unit))
        self.largest_bonus = action_dim * math.log(2)  # the most entropy in a Bellman target

        sizes = [state_dim + action_dim, config.hidden_dim, config.hidden_dim, 1]
        grus = [GRU(state_dim + action_dim, config.gru_dim) for _ in range(2)]
        self.actor = Recurrent(grus[0], Actor(state_dim, action_dim, config))
        members: list[MLP] = [Critic(sizes, config) for _ in range(config.n_critics)]
        self.critics = Recurrent(grus[1], Critics(members))
        self.target_critics = copy.deepcopy(self.critics.head)  # they read the online GRU
        self.history = History(config, data, grus)
        self.data_reward_range = nn.Buffer(torch.stack(data.rewards.aminmax()), persistent=False)
        self.temperature = LogScalar(0.0)
        self.actor_adam = Adam(self.actor, config.policy_lr)
        self.critic_adam = Adam(self.critics, config.qf_lr)
        self.temperature_adam = Adam(self.temperature, config.temperature_lr)
        learn_ends = stated_bounds(config, data) is None and bool(data.terminals.any())
        self.model = Dynamics(state_dim, action_dim, config, learn_ends)
        self.buffer = Buffer(self.batch(torch.tensor([0], device=self.device)), config)
        self.requires_grad_(False).to(self.device)  # gradients come from torch.func.grad

    def policy(self) -> Policy:
        return Policy(self.state_scaler, self.actor, self.action_scaler)

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        """An update's random numbers: the data's rows, the buffer's slots, and two noises."""
        size, action_dim = self.config.batch_size, self.data.actions.shape[1]
        real = int(self.config.real_ratio * size)
        noise = torch.randn(2, size, self.config.window_length, action_dim, device=self.device)
        return self.history.draw(real), self.buffer.draw(size - real), noise

    def previous_actions(self, rows: Tensor) -> Tensor:
        return self.action_scaler(self.data.actions[rows - 1]) * ~self.history.ends[rows - 1, None]

    def batch(self, first: Tensor) -> Batch:
        """The data's windows that start at the rows `first`."""
        data = self.data
        steps = torch.arange(self.config.window_length, device=first.device)
        rows = (first[:, None] + steps).clamp(max=len(data.rewards) - 1)
        states = [data.observations[first, None], data.next_observations[rows]]
        actions = [self.previous_actions(first)[:, None], self.action_scaler(data.actions[rows])]
        ends = self.history.ends[rows].float()
        return Batch(
            hidden=self.history(first),
            states=self.state_scaler(torch.cat(states, dim=1)),
            actions=torch.cat(actions, dim=1),
            rewards=data.rewards[rows] / self.reward_unit,
            terminals=data.terminals[rows].float(),
            valid=(ends.cumsum(1) == ends).float(),  # no end lies before the step
        )

    def reward_range(self) -> tuple[Tensor, Tensor]:
        """What the model may promise: the data's range, widened by its own width on each side."""
        low, high = self.data_reward_range / self.reward_unit
        return low - (high - low), high + (high - low)

    def bellman_target(
        self, batch: Batch, critic_hidden: Tensor, noise: Tensor, temperature: Tensor
    ) -> Tensor:
        """y = r + discount (1 - terminal) (min_i Q'_i(z', s', a') - temperature log pi(a'))"""
        discount = self.config.discount
        next_states = batch.states[:, 1:]
        actor_hidden = self.actor.gru.unroll(batch.hidden[:, 0], batch.states, batch.actions)
        next_actions, log_pi = sample(self.actor.head(actor_hidden[:, 1:], next_states), noise)
        next_q = self.target_critics(critic_hidden[:, 1:], next_states, next_actions).amin(0)
        target = batch.rewards + discount * (1 - batch.terminals) * (next_q - temperature * log_pi)
        low, high = self.reward_range()
        low = low - self.config.penalty_coef * self.config.max_uncertainty
        # An episode that has ended earns 0 from there on, so the range must hold 0.
        return target.clamp(low.clamp(max=0) / (1 - discount), high.clamp(min=0) / (1 - discount))

    def critic_loss(self, params: Params, batch: Batch, target: Tensor) -> Loss:
        """sum_i mean (Q_i(z, s, a) - y)^2"""
        history = batch.hidden[:, 1], batch.states[:, :-1], batch.actions[:, :-1]
        q = functional_call(self.critics, params, (*history, batch.actions[:, 1:]))
        loss = batch.mean((q - target).square().sum(0))  # q is [critics, batch, steps]
        return loss, {"critic_loss": loss, "q_mean": batch.mean(q.mean(0))}

    def actor_loss(
        self, params: Params, batch: Batch, hidden: Tensor, noise: Tensor, temperature: Tensor
    ) -> Loss:
        """mean (temperature log pi(b|z, s) - min_i Q_i(z, s, b)); `hidden` is the critics'."""
        history = batch.hidden[:, 0], batch.states[:, :-1], batch.actions[:, :-1]
        actions, log_pi = sample(functional_call(self.actor, params, history), noise)
        q = self.critics.head(hidden[:, :-1], batch.states[:, :-1], actions)
        loss = batch.mean(temperature * log_pi - q.amin(0))
        return loss, {"actor_loss": loss, "entropy": -batch.mean(log_pi)}

    def temperature_loss(self, params: Params, entropy: Tensor) -> Loss:
        """Raises the temperature while the entropy is below minus the number of actions."""
        return params["log"] * (entropy + self.data.actions.shape[1]), {}

    def update(self, rows: Tensor, slots: Tensor, noise: Tensor) -> Metrics:
        pairs = zip(self.batch(rows), self.buffer(slots), strict=True)  # real, and imagined
        batch = Batch(*(torch.cat(pair) for pair in pairs))
        temperature = self.temperature.log.exp().clamp(max=1)
        hidden = self.critics.gru.unroll(batch.hidden[:, 1], batch.states, batch.actions)
        target = self.bellman_target(batch, hidden, noise[0], temperature)
        metrics = self.critic_adam.minimize(self.critic_loss, self.critics, batch, target)
        metrics |= self.actor_adam.minimize(
            self.actor_loss, self.actor, batch, hidden, noise[1], temperature
        )
        self.temperature_adam.minimize(self.temperature_loss, self.temperature, metrics["entropy"])
        polyak(self.target_critics, self.critics.head, self.config.tau)
        return metrics | {"temperature": temperature}


# -------------------------------------------- Rollouts --------------------------------------------


def stated_bounds(config: Config, data: Data) -> Any:
    """The settings' bounds on a state, or else the task's, or else None."""
    size = data.observations.shape[1]
    if config.healthy_low or config.healthy_high:
        return config.healthy_low or [-math.inf] * size, config.healthy_high or [math.inf] * size
    return getattr(data.task, "healthy_bounds", None)


def healthy_bounds(config: Config, data: Data) -> Tensor:
    """[2, state]: a rollout goes on while its state lies strictly between these."""
    size = data.observations.shape[1]
    if (bounds := stated_bounds(config, data)) is None:
        bounds = [-math.inf] * size, [math.inf] * size
    for name, bound in zip(("healthy_low", "healthy_high"), bounds, strict=True):
        message = f"{name} has {np.size(bound)} numbers, but an observation has {size}"
        require(np.size(bound) == size, message)
    low, high = data.observations.new_tensor(np.array([np.ravel(bound) for bound in bounds]))
    message = "healthy_low must be below healthy_high, but not so in entry"
    require((low < high).all(), f"{message} {(low < high).int().argmin()}")
    inside = ((low < data.observations) & (data.observations < high)).all(1).float().mean()
    message = f"only {inside:.0%} of the data's states lie between healthy_low and healthy_high"
    require(inside >= 0.5, message)
    return torch.stack([low, high])


def uncertainty(variance: Tensor) -> Tensor:
    """u [batch]: the largest norm of any member's sds, from variances [models, batch, outputs]."""
    return variance.sum(-1).sqrt().amax(0)


def adaptive_weight(config: Config, log_std: Tensor, mean: Tensor, variance: Tensor) -> Metrics:
    """lambda and its parts, from the policy's log sd and the elites' [elites, batch, outputs]."""
    epsilon = (MAX_LOG_STD - log_std.mean(-1)) / (MAX_LOG_STD - MIN_LOG_STD)
    rho = mean.var(0, correction=0).sum(-1) / (variance.mean(0).sum(-1) + 1e-8)
    omega = rho.clamp(max=1)
    one = torch.ones_like(omega)
    confidence = one if config.fix_epsilon else epsilon
    coverage = one if config.fix_omega else omega if config.penalty == "paper" else 1 - omega
    weight = one if config.penalty == "fixed" else 1 - confidence * coverage
    weight = weight.nan_to_num(1).clamp(0, 1)
    return {"epsilon": epsilon, "rho": rho, "omega": omega, "lambda": weight}


def room_for(x: Tensor, steps: int) -> Tensor:
    """Zeros [rollouts, steps, ...] to fill in place. Copies would fragment gigabytes of memory."""
    return x.new_zeros(len(x), steps, *x.shape[1:])


class Rollouts:
    """An epoch's rollouts, side by side. One that has ended stands still, so shapes stay fixed."""

    def __init__(self, agent: Agent, bounds: Tensor) -> None:
        self.agent = agent
        self.config = agent.config
        self.bounds = bounds
        n = self.config.rollout_batch_size
        self.states = bounds.new_zeros(n, bounds.shape[1])  # in the data's units
        self.alive = bounds.new_ones(n, dtype=torch.bool)
        self.elites = bounds.new_zeros(n, dtype=torch.long)
        self.hidden = bounds.new_zeros(n, 2, self.config.gru_dim)
        self.actions = bounds.new_zeros(n, agent.data.actions.shape[1])  # the previous ones

        # Limits against runaway states, but for an entry that a task leaves open, as NeoRL's x.
        low, high = agent.data.observations.aminmax(dim=0)
        margin = 0.05 * (high - low)
        free = bounds.isinf().all(0) & bounds.isfinite().any()
        far_below, far_above = agent.state_scaler.invert(bounds.new_tensor([[-100], [100]]))
        self.floor = (low - margin).minimum(far_below).masked_fill(free, -math.inf)
        self.ceiling = (high + margin).maximum(far_above).masked_fill(free, math.inf)

    def reset(self) -> None:
        history = self.agent.history
        rows = history.draw(len(self.alive))
        self.states.copy_(self.agent.data.observations[rows])
        self.alive.fill_(True)
        self.elites.random_(self.agent.model.n_elites)
        self.hidden.copy_(history(rows))
        self.actions.copy_(self.agent.previous_actions(rows))

    def draw(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A step's noise: for the context that epsilon sees, the action, prediction and end."""
        n, state_dim = self.states.shape
        device = self.states.device
        return (
            torch.randn(n, self.config.context_dim, device=device),
            torch.randn(n, self.agent.data.actions.shape[1], device=device),
            torch.randn(n, state_dim + 1, device=device),
            torch.rand(n, device=device),
        )

    def step(
        self, context_noise: Tensor, action_noise: Tensor, noise: Tensor, luck: Tensor
    ) -> Metrics:
        """Advance in place. Each result has a row a rollout, which counts where it is `valid`."""
        agent, model, config = self.agent, self.agent.model, self.config
        states = agent.state_scaler(self.states)
        actor = agent.actor.head
        hidden = advance((agent.actor.gru, agent.critics.gru), self.hidden, states, self.actions)
        context = actor.context(hidden[:, 0])
        gaussian = actor.gaussian(context, states)
        actions = sample(gaussian, action_noise)[0]

        inputs = self.states, agent.action_scaler.invert(actions)  # in the data's units
        mean, log_variance = model(*inputs)
        variance = log_variance.exp()
        chosen = self.elites, torch.arange(len(states), device=states.device)
        prediction = model.target_scaler.invert(mean[chosen] + variance[chosen].sqrt() * noise)
        next_states = self.states + prediction[:, :-1]
        rewards = prediction[:, -1] / agent.reward_unit
        healthy = ((self.bounds[0] < next_states) & (next_states < self.bounds[1])).all(1)
        healthy = healthy & (luck >= model.end_chance(*inputs))
        valid = self.alive & next_states.isfinite().all(1) & rewards.isfinite()

        if config.penalty_context == "noisy":
            gaussian = actor.gaussian(context + config.context_noise * context_noise, states)
        elif config.penalty_context == "random":  # erf makes normal noise uniform in [-1, 1]
            gaussian = actor.gaussian((context_noise / math.sqrt(2)).erf(), states)
        elites = slice(model.n_elites)
        terms = adaptive_weight(config, gaussian[1], mean[elites], variance[elites])
        u = uncertainty(variance).clamp(max=config.max_uncertainty)
        penalty = config.penalty_coef * terms["lambda"] * u
        valid = valid & penalty.isfinite() & terms["rho"].isfinite()
        rewards = rewards.clamp(*agent.reward_range()) - penalty  # a later clip would erase it

        next_states = next_states.clamp(self.floor, self.ceiling)
        self.hidden.copy_(hidden.where(valid[:, None, None], self.hidden))
        self.actions.copy_(actions.where(valid[:, None], self.actions))
        self.states.copy_(next_states.where(valid[:, None], self.states))
        self.alive.copy_(valid & healthy)
        results = terms | {"rewards": rewards.where(valid, 0), "terminals": ~healthy}
        return results | {"valid": valid, "u": u, "penalty": penalty}

    def generate(self, step: Callable[[], Metrics]) -> tuple[Batch, Metrics]:
        """New entries for the buffer, and their metrics. `step` is `self.step` with its noise."""
        self.reset()
        columns: Metrics = {}
        size = self.config.window_length
        length = size * math.ceil(self.config.rollout_length / size)  # whole windows
        hidden = room_for(self.hidden, length // size)
        states, actions = room_for(self.states, length + 1), room_for(self.actions, length + 1)
        states[:, 0], actions[:, 0] = self.states, self.actions
        for t in range(self.config.rollout_length):
            if t % size == 0:
                if not self.alive.any():  # once a window, since it waits for the device
                    break
                hidden[:, t // size] = self.hidden
            results = step()
            columns = columns or {key: room_for(value, length) for key, value in results.items()}
            for key, value in results.items():
                columns[key][:, t] = value
            states[:, t + 1], actions[:, t + 1] = self.states, self.actions
        valid = columns["valid"]  # [rollouts, steps]
        require(valid.any(), "no prediction is finite: the policy or the model has diverged")

        logged = "u", "penalty", "rewards", "epsilon", "rho", "omega", "lambda"
        metrics = {f"rollout_{key}": columns[key][valid].double().mean() for key in logged}
        metrics["rollout_steps"] = valid.sum() / len(valid)
        for key in "epsilon", "omega", "penalty":
            means = columns[key].where(valid, 0).sum(0) / valid.sum(0)
            metrics[f"{key}_by_step"] = means[valid.any(0)]

        def cut(x: Tensor, overlap: int = 0) -> Tensor:
            """[rollouts, steps + overlap, ...] to [rollouts, windows, size + overlap, ...]"""
            return x.float().unfold(1, size + overlap, size).movedim(-1, 2)

        windows = Batch(
            hidden=hidden,
            states=cut(self.agent.state_scaler(states), overlap=1),
            actions=cut(actions, overlap=1),
            rewards=cut(columns["rewards"]),
            terminals=cut(columns["terminals"]),
            valid=cut(valid),
        )
        return Batch(*(column[valid[:, ::size]] for column in windows)), metrics


# --------------------------------------- The model's cache ----------------------------------------


def fit_code() -> str:
    """A digest of `Fit`, and of all that it uses in this file but the settings."""
    definitions: dict[str, list[ast.stmt]] = {}
    for node in ast.parse(SOURCE).body:
        head = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
        definitions.setdefault(getattr(head, "name", getattr(head, "id", "")), []).append(node)
    names = ["Fit"]
    for name in names:  # which grows on the way
        nodes = [node for definition in definitions[name] for node in ast.walk(definition)]
        used = {node.id for node in nodes if isinstance(node, ast.Name)} & definitions.keys()
        names.extend(sorted(used - {"Config", "Data", *names}))
    return code_digest([node for name in names for node in definitions[name]])


def cache_entry(config: Config, data_sha256: str, precision: str, learn_ends: bool) -> Path:
    """Named by all that the fit depends on, so that runs which differ otherwise share one."""
    settings = {key: x for key, x in vars(config).items() if key.startswith("model_")}
    settings |= {"model_seed": config.fit_seed, "n_models": config.n_models}
    settings |= {"normalize": config.normalize, "learn_ends": learn_ends}
    folder = Path(settings.pop("model_cache")).expanduser()
    identity = digest([data_sha256, precision, settings, fit_code()])
    return folder / f"dynamics-{identity[:20]}.pt"


def load_fit(fit: Fit, path: Path) -> tuple[int, bool]:
    """Give `fit` the entry's state. Returns its step, and whether it is done."""
    if not path.exists():
        return 0, False
    before = copy.deepcopy(fit.state_dict())
    try:
        entry = read_record(path, "dynamics")
        with blame(f"{path} does not fit this model"):
            (fit.model if entry["done"] else fit).load_state_dict(entry["state"])
            return entry["step"], entry["done"]
    except Refusal as refusal:
        reason = str(refusal).removeprefix("error: ")
        with blame(reason):
            kept = path.replace(path.with_suffix(".unreadable"))
        say(f"note: {reason}\nIt is now {kept}, and the model is fitted anew.")
        fit.load_state_dict(before)
        return 0, False


def continue_fit(run: "Run", fit: Fit, path: Path, step: int) -> None:
    """Go on from `step` to the fit's end, saving to the cache by the clock and on a signal."""

    def save(done: bool) -> None:
        state = (fit.result() if done else fit).state_dict()
        entry = {"algorithm": "dynamics", "step": step, "done": done, "state": state}
        write_whole(path, run.header() | entry)

    most = run.config.model_max_passes * fit.steps_per_pass
    fit_step = run.accelerate(fit.step, lambda: (fit.rows,), calls=most)
    saved_at = time.monotonic()
    done = False
    with progress_bar(total=most, initial=step, desc="fitting the model", unit="step") as bar:
        while not done:
            for rows in fit.batches()[step % fit.steps_per_pass :]:
                if run.signal or time.monotonic() - saved_at >= run.config.checkpoint_seconds:
                    save(done=False)
                    saved_at = time.monotonic()
                if run.signal:
                    run.stop()
                fit.rows.copy_(rows)
                fit_step()
                step += 1
                bar.update()
            done = fit.end_pass()
            error = f"holdout error {fit.model.errors.mean():.3g}"
            bar.set_postfix_str(f"pass {fit.model.passes}, {error}", refresh=False)
        bar.total = step
    save(done=True)


def fit_model(run: "Run") -> None:
    """Give the agent its model: from the cache, or by starting or resuming the fit."""
    config, model = run.config, run.agent.model
    path = cache_entry(config, run.data.sha256, run.progress.precision, model.ending is not None)
    print(f"Model: {path}", flush=True)
    fit = Fit(config, run.data, model)
    step, done = load_fit(fit, path)
    with ExitStack() as stack:
        if not done:  # a fitted model needs no lock, so its cache may be read-only
            with blame(f"cannot write to the model_cache {path.parent}"), run.interruptible():
                path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(hold(Path(f"{path}.lock"), wait_for="the job that fits it"))
            step, done = load_fit(fit, path)  # another job may have gone on meanwhile
        if step:
            print("Found the model fitted." if done else f"Resuming the fit after step {step:,}.")
        elif any(path.parent.glob(f"dynamics-{'?' * 16}.pt")):
            say(f"note: {path.parent} has models of an older format; see tools/upgrade.py")
        if not done:
            continue_fit(run, fit, path, step)
    model.load_state_dict(fit.model.state_dict())
    print(f"The elites' holdout error is {model.elite_error():.3g} after {model.passes} passes.")
    require_a_useful_model(fit.explained(), config.min_explained)


def require_a_useful_model(shares: Tensor, least: float) -> None:
    """`shares` are those of `Fit.explained`."""
    texts = [f"{share:.0%}".replace("nan%", "constant") for share in shares.tolist()]
    print(f"They explain this much of the variance of each change: {', '.join(texts[:-1])}")
    print(f"And of the reward: {texts[-1]}", flush=True)
    for what, share in ("changes of state", shares[:-1].nanmean()), ("rewards", shares[-1]):
        message = f"the model predicts the {what} little better than their mean does"
        remedy = "Check the data's columns and order, or, if it is that noisy, set min_explained 0"
        require(not share < least, f"{message} ({share:.0%} explained). {remedy}")


# -------------------------------------------- Training --------------------------------------------


@contextmanager
def own_random_numbers(run: "Run", *purpose: object) -> Iterator[None]:
    """They follow from the seed and the purpose, and leave the updates' own stream alone."""
    with torch.random.fork_rng([run.device] if run.device.type == "cuda" else []):
        torch.manual_seed(derive_seed(run.config.seed, *purpose))
        yield


def train(config: Config) -> None:
    data = load_data(config)
    require(len(data.rewards) >= 5, "too few rows: the model needs at least 5")
    agent = Agent(config, data)
    rollouts = Rollouts(agent, healthy_bounds(config, data))
    if agent.history.ends.float().mean() > 0.5:
        say("note: most rows do not lead on to the next row, so the data has little history")
    with Run(config, data, agent) as run:  # finds its folder, and resumes from a checkpoint there
        if run.step == 0:  # otherwise the checkpoint has the model
            fit_model(run)
        rollout_step = run.accelerate(rollouts.step, rollouts.draw)
        update = run.accelerate(agent.update, agent.draw)
        for step in range(run.step + 1, run.last_step + 1):
            agent.history.refresh_if_due(agent, step)
            if (step - 1) % config.rollout_freq == 0:
                with run.interruptible(), own_random_numbers(run, "rollouts", step):
                    batch, metrics = rollouts.generate(rollout_step)
                agent.buffer.add(batch)
                run.metrics |= metrics | {"model_error": agent.model.elite_error()}
            if config.policy_lr_decay:  # over this run's own updates, also after load_model
                angle = math.pi * (step - 1 - run.progress.first_step) / config.max_timesteps
                agent.actor_adam.lr.fill_(config.policy_lr * (1 + math.cos(angle)) / 2)
            run.record(step, update())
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
