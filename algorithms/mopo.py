"""MOPO: Soft Actor-Critic on rollouts of a learned model, with a penalty on its uncertainty.

An ensemble of Gaussian networks is fitted to the data's changes of state and rewards. Rollouts
start from the data's states and follow the policy, and each update mixes them with real rows. A
model is confidently wrong where the data hardly explores, so a leash holds the policy near a clone.

    model     sum_i mean ((mean_i - (s' - s, r))^2 / variance_i + log variance_i)
    rollout   (s' - s, r) ~ N(mean_i, variance_i), with a fresh elite i at every step
    penalty   stored reward = r - penalty_coef u,  u = max_i |sd_i(s, a)|
    target    y = r + discount (1 - terminal) (min_i Q'_i(s', a') - temperature log pi(a'|s'))
    critics   sum_i mean (Q_i(s, a) - y)^2
    actor     mean (temperature log pi(b|s) - min_i Q_i(s, b) + m d(s)),  b ~ pi(s)
    clone     mean w |mu(s) - a|^2;  v is the variance that mu leaves unexplained in each action
    leash     d(s) = sum (pi(s) - mu(s))^2 / v;  its multiplier m rises while mean d is above
              leash^2 min(1, 3 / actions), or else falls

Yu et al., "MOPO: Model-based Offline Policy Optimization" (2020).

    python algorithms/mopo.py --config configs/halfcheetah_medium.yaml

The default has no units: `normalize` standardises states, rewards and the model's targets, and
divides u by its mean on the data. Where episodes can end, only the penalty beyond the data's own
counts, and it takes no reward below 0. w is small in the worse half of the episodes. Where no
bounds say where episodes end, the model learns it.

configs/presets/paper.yaml has OfflineRL-Kit's settings, with no leash. In both forms the members
share their rows, the fit's rate decays, and a rollout ends at a prediction that is not finite.
"""

import ast
import copy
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

ALGORITHM = "mopo"  # its name in results, which a copy should change
SECTIONS = ["mopo"]  # of a config; a section named as this file comes last
IGNORED: dict[str, str | None] = {}  # settings that have no effect here
# Settings that are already in the weights, so that `load_model` cannot change them.
SET_AT_THE_START = ["normalize", "model_seed", "model_lr", "model_batch_size", "model_patience"]
SET_AT_THE_START += ["model_max_passes"]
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

    n_models: int = 7  # size of the dynamics ensemble
    n_elites: int = 0  # how many of the best members make the rollouts; 0 means seven in ten
    model_seed: int = -1  # seeds the fit; -1 means `seed`
    model_hidden_dim: int = 200  # width of the model's four hidden layers
    model_layer_norm: bool = False  # LayerNorm in them, against diverging rollouts
    model_lr: float = 4e-3  # learning rate of the fit's first pass
    model_batch_size: int = 512  # rows in a step of the fit
    model_patience: int = 3  # passes in a row that gain under 3% and so end the fit
    model_max_passes: int = 20  # passes over which its rate falls to 0
    model_cache: str = "models"  # folder of fitted and half-fitted ensembles
    min_explained: float = 0.1  # least share of the variance that the model must explain; 0 is off

    rollout_freq: int = 1000  # updates in an epoch, which begins with new rollouts
    rollout_batch_size: int = 1000  # rollouts in an epoch
    rollout_length: int = 50  # the horizon: most steps in a rollout
    retain_epochs: int = 5  # the buffer has room for this many epochs of full-length rollouts
    penalty_coef: float = 1.0  # weight of the uncertainty in the stored reward
    leash: float = 2.0  # distance from a clone of the data, in sds of the data's noise; 0 is none
    poor_episode_weight: float = 0.03  # of the worse half of the episodes, in the clone's loss

    seed: int = 0  # seeds the weights, the batches, the rollouts and the evaluation
    max_timesteps: int = 3_000_000  # number of updates
    batch_size: int = 256  # rows in an update
    real_ratio: float = 0.5  # the share of them that comes from the data, rounded down
    discount: float = 0.995  # weight of the next state's value
    tau: float = 0.025  # how far the target critics move in an update
    policy_lr: float = 1e-3  # learning rate of the actor
    policy_lr_decay: bool = True  # lower it to 0 along a cosine
    qf_lr: float = 1e-3  # learning rate of the critics
    temperature_lr: float = 1e-3  # learning rate of the entropy's weight

    hidden_dim: int = 256  # width of the two hidden layers of the actor and the critics
    n_critics: int = 2  # size of the critic ensemble
    critic_layer_norm: bool = True  # LayerNorm before the critics' ReLUs, against runaway Q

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
        check_range(self, 1, math.inf, "batch_size", "hidden_dim", "n_critics", "n_models")
        check_range(self, 1, math.inf, "model_hidden_dim", "model_batch_size", "model_patience")
        check_range(self, 1, math.inf, "model_max_passes", "rollout_freq", "rollout_batch_size")
        check_range(self, 1, math.inf, "rollout_length", "retain_epochs")
        check_range(self, 0, math.inf, "model_lr", "policy_lr", "qf_lr", "temperature_lr")
        check_range(self, 0, math.inf, "penalty_coef")
        check_range(self, 0, 1, "real_ratio", "discount", "tau", "min_explained")
        check_range(self, 0, math.inf, "leash")
        check_range(self, 1e-6, 1, "poor_episode_weight")
        check_range(self, 0, self.n_models, "n_elites")
        check_range(self, -1, 2**32 - 1, "model_seed")

    @property
    def fit_seed(self) -> int:
        return self.seed if self.model_seed < 0 else self.model_seed

    def unused(self) -> dict[str, str]:
        """Settings that can have no effect as things stand, each with the switch that says so."""
        return {} if self.leash else {"poor_episode_weight": "leash"}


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


# ------------------------------------- The model and its fit --------------------------------------

# A cached model is named by this part's code, so an edit anywhere else leaves the cache in use.

# A loss takes the parameters that it trains, and runs their network by `functional_call`. A network
# that it calls directly stays as it is, though gradients still flow through to its inputs.
Params = dict[str, Tensor]
Metrics = dict[str, Tensor]
Loss = tuple[Tensor, Metrics]
Examples = tuple[Tensor, Tensor, Tensor, Tensor]
WEIGHT_DECAY = {
    "hidden.0": 2.5e-5,
    "hidden.1": 5e-5,
    "hidden.2": 7.5e-5,
    "hidden.3": 7.5e-5,
    "output": 1e-4,
}
MIN_PASS_ROWS = 100_000  # fewer are repeated, or the fit would end before it has begun


class MLP(nn.Module):
    """Layers on the concatenated inputs.

    Only the products between hidden layers use `dtype`, since bf16 cannot tell 300 from 301.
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
        for i, (layer, norm) in enumerate(zip(self.hidden, self.norms, strict=True)):
            weight, bias = layer.parameters()
            dtype = self.dtype if i else torch.float32
            x = x.to(dtype) @ weight.T.to(dtype)  # a stack's weight.T is contiguous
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

    def __init__(
        self, state_dim: int, action_dim: int, config: Config, learn_terminals: bool
    ) -> None:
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
        self.ending = MLP([*sizes[:3], 1]) if learn_terminals else None  # a terminal's log odds

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Means and log variances [models, batch, state + 1]."""
        inputs = self.scaler(torch.cat([states, actions], dim=-1)).expand(self.n_models, -1, -1)
        run_each = torch.vmap(partial(functional_call, self.stack))
        mean, raw = run_each(dict(self.stack.named_parameters()), inputs).chunk(2, dim=-1)
        return mean, self.low + F.softplus(self.high - F.softplus(self.high - raw) - self.low)

    def terminal_chance(self, states: Tensor, actions: Tensor) -> Tensor:
        """[batch]: how likely the step is to be a terminal, where no bounds say so."""
        if self.ending is None:
            return states.new_zeros(len(states))
        return self.ending(self.scaler(torch.cat([states, actions], dim=-1)))[:, 0].sigmoid()

    def elite_error(self) -> Tensor:
        return self.errors[: self.n_elites].mean()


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
        self.rows = rows.new_zeros(config.model_batch_size)  # of one step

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
        """This pass's rows, [steps, batch]. The members share them, and differ by their start."""
        seed = derive_seed(self.config.fit_seed, "pass", int(self.model.passes))
        size = len(self.training_rows)
        order = torch.randperm(size, generator=torch.Generator().manual_seed(seed))
        wrapped = torch.arange(self.steps_per_pass * len(self.rows)) % size
        return self.training_rows[order[wrapped]].view(self.steps_per_pass, -1)

    def examples(self, rows: Tensor) -> Examples:
        """s, a, the targets (s' - s, r) in the model's units, and which of those are known."""
        states, actions = self.data.observations[rows], self.data.actions[rows]
        changes = self.data.next_observations[rows] - states
        targets = torch.cat([changes, self.data.rewards[rows][..., None]], dim=-1)
        # In a file without next states, a terminal row repeats its own state.
        moved = ~self.data.terminals[rows] | changes.any(-1)
        known = F.pad(moved[..., None].expand_as(changes), (0, 1), value=True)
        return states, actions, self.model.target_scaler(targets), known

    def draw(self) -> tuple[Examples, Tensor]:
        return self.examples(self.rows), self.data.terminals[self.rows].float()

    def loss(self, params: Params, examples: Examples, terminals: Tensor) -> Loss:
        """sum_i mean (error^2 / variance + log variance), a pull on its bounds, weight decay."""
        states, actions, targets, known = examples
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
        if (network := self.model.ending) is not None:  # the cross-entropy of the terminals
            own = {name: params[f"ending.{name}"] for name, _ in network.named_parameters()}
            inputs = self.model.scaler(torch.cat([states, actions], dim=-1))
            log_odds = functional_call(network, own, inputs)[..., 0]
            loss = loss + F.binary_cross_entropy_with_logits(log_odds, terminals)
        return loss, {}

    def step(self, examples: Examples, terminals: Tensor) -> Metrics:
        left = 1 - self.model.passes / self.config.model_max_passes
        self.adam.lr.copy_(self.config.model_lr * left)
        return self.adam.minimize(self.loss, self.model, examples, terminals)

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
        """Keep the members whose holdout error fell, and say whether the fit is over."""
        model = self.model
        errors = self.member_errors()
        require(errors.isfinite().all(), "the model's error is not finite: lower model_lr")
        gained = errors.minimum(model.errors).mean() < 0.97 * model.errors.mean()
        self.idle_passes.add_(1).mul_(~gained)  # a gain starts the count anew
        improved = errors < model.errors
        model.errors[improved] = errors[improved]
        for best, weights in zip(self.best.parameters(), model.stack.parameters(), strict=True):
            best[improved] = weights[improved]
        model.passes.add_(1)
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


# ---------------------- The model ends here, and the agent's networks begin -----------------------

MIN_LOG_STD, MAX_LOG_STD = -5, 2  # of the policy


class Clone(MLP):
    """mu(s) before its tanh, and v: the variance that it leaves unexplained in each action."""

    def __init__(self, sizes: list[int]) -> None:
        super().__init__(sizes)
        self.variance = nn.Parameter(torch.full((sizes[-1],), 0.3))  # which no gradient trains


class Actor(nn.Module):
    """The mean and log sd of a Gaussian. An action is the tanh of a draw from it."""

    def __init__(self, state_dim: int, action_dim: int, config: Config) -> None:
        super().__init__()
        hidden = [config.hidden_dim] * 2
        self.mlp = MLP([state_dim, *hidden, 2 * action_dim])
        self.clone = Clone([state_dim, *hidden, action_dim]) if config.leash else None

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.mlp(states).chunk(2, dim=-1)
        if self.clone is not None:  # the network gives an offset, in units of the clone's error
            mean = self.clone(states).detach() + self.clone.variance.detach().sqrt() * mean
        return mean, raw.clamp(MIN_LOG_STD, MAX_LOG_STD)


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

    memory_size = 0  # a recurrent policy also takes and returns a memory of this size

    def __init__(self, state_scaler: Scaler, actor: Actor, action_scaler: Scaler) -> None:
        super().__init__()
        self.state_scaler = state_scaler
        self.actor = actor
        self.action_scaler = action_scaler

    def forward(self, observations: Tensor) -> Tensor:
        mean, _ = self.actor(self.state_scaler(observations))
        return self.action_scaler.invert(mean.tanh())


# ------------------------------------------- The update -------------------------------------------


class Batch(NamedTuple):
    states: Tensor  # [batch, state], scaled
    actions: Tensor  # [batch, action], in [-1, 1]
    rewards: Tensor  # [batch]
    next_states: Tensor  # [batch, state]
    terminals: Tensor  # [batch]


class Buffer(nn.Module):
    """The newest entries from the rollouts, in a ring."""

    def __init__(self, example: Batch, config: Config) -> None:
        super().__init__()
        self.capacity = config.retain_epochs * config.rollout_batch_size * config.rollout_length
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
        self.size.copy_(self.added.clamp(max=self.capacity))

    def draw(self, n: int) -> Tensor:
        """Slots of random entries. As randint's limit, the size would freeze in a CUDA graph."""
        ages = torch.randint(2**62, (n,), device=self.size.device) % self.size
        return (self.added - 1 - ages) % self.capacity

    def forward(self, slots: Tensor) -> Batch:
        return Batch(*(column[slots] for column in self.columns))


def polyak(target: nn.Module, online: nn.Module, tau: Tensor) -> None:
    for old, new in zip(target.parameters(), online.parameters(), strict=True):
        old.add_(tau * (new - old))


def rewards_can_teach(data: Data) -> bool:
    """Equal rewards do so only if they are not 0 and an episode can end."""
    low, high = data.rewards.aminmax()
    return bool(low < high or (high != 0 and data.terminals.any()))


def episode_weights(data: Data, poor_weight: float) -> Tensor:
    """w [rows]: less where the row's episode returns less than the median row's."""
    episodes = (data.ends.cumsum(0) - data.ends.long()).cpu()
    returns = episodes.bincount(data.rewards.double().cpu())[episodes]
    is_poor = (returns < returns.median()) & rewards_can_teach(data)
    return torch.where(is_poor, poor_weight, 1.0).to(data.rewards.device)


class Leash(nn.Module):
    """Trains the actor's clone, and steers the multiplier that keeps the actor near it."""

    def __init__(self, config: Config, data: Data, clone: Clone) -> None:
        super().__init__()
        self.clone, self.adam = clone, Adam(clone, config.policy_lr)
        self.weights = episode_weights(data, config.poor_episode_weight)
        # With more actions, there are more directions in which the model can be wrong.
        self.length = constant(config.leash * min(1, math.sqrt(3 / data.actions.shape[1])))
        self.log_lambda = nn.Buffer(torch.tensor(0.0))

    def clone_loss(self, params: Params, states: Tensor, actions: Tensor, w: Tensor) -> Loss:
        """mean w |mu(s) - a|^2"""
        clone = functional_call(self.clone, params, states).tanh()
        errors = (w[:, None] * (clone - actions).square()).mean(0) / w.mean()  # [action]
        return errors.mean(), {"errors": errors}

    def distance(self, states: Tensor, mean: Tensor) -> Tensor:
        """d(s) = sum (tanh mean - mu(s))^2 / v"""
        return ((mean.tanh() - self.clone(states).tanh()).square() / self.clone.variance).sum(-1)

    def update(self, logged: tuple[Tensor, ...], distance: Tensor) -> Metrics:
        errors = self.adam.minimize(self.clone_loss, self.clone, *logged)["errors"]
        self.clone.variance.add_(0.01 * (errors + 1e-6 - self.clone.variance))
        excess = 2 * (distance / self.length).log()
        self.log_lambda.copy_((self.log_lambda + 0.01 * excess.clamp(-1, 1)).clamp(-12, 8))
        return {"leash_lambda": self.log_lambda.exp()}


class Agent(nn.Module):
    """The networks, their optimisers and the update. Its state_dict is what a checkpoint keeps."""

    def __init__(self, config: Config, data: Data) -> None:
        super().__init__()
        torch.manual_seed(config.seed)
        self.data = data
        self.device = data.rewards.device
        self.config = config
        self.discount, self.tau = constant(config.discount), constant(config.tau)
        self.penalty_coef, self.u_unit = constant(config.penalty_coef), constant(1)
        state_dim, action_dim = data.observations.shape[1], data.actions.shape[1]

        self.state_scaler, self.action_scaler = make_scalers(config, data)
        self.reward_unit = nn.Buffer(torch.tensor(reward_unit(data, always=config.normalize)))
        self.largest_bonus = action_dim * math.log(2)  # the most entropy in a Bellman target

        sizes = [state_dim + action_dim, config.hidden_dim, config.hidden_dim, 1]
        self.actor = Actor(state_dim, action_dim, config)
        members = [MLP(sizes, config.critic_layer_norm) for _ in range(config.n_critics)]
        self.critics = Critics(members)
        self.target_critics = copy.deepcopy(self.critics)
        self.temperature = LogScalar(0.0)
        self.actor_adam = Adam(self.actor, config.policy_lr)
        self.critic_adam = Adam(self.critics, config.qf_lr)
        self.temperature_adam = Adam(self.temperature, config.temperature_lr)
        clone = self.actor.clone
        self.leash = None if clone is None else Leash(config, data, clone)
        learn_terminals = stated_bounds(config, data) is None and bool(data.terminals.any())
        self.model = Dynamics(state_dim, action_dim, config, learn_terminals)
        self.buffer = Buffer(self.batch(torch.tensor([0], device=self.device)), config)
        self.requires_grad_(False).to(self.device)  # gradients come from torch.func.grad

    def policy(self) -> Policy:
        return Policy(self.state_scaler, self.actor, self.action_scaler)

    def draw(self) -> tuple[Batch, Tensor, tuple[Tensor, ...]]:
        """Real and imagined entries in one batch, two noises, and rows for the clone."""
        size, action_dim = self.config.batch_size, self.data.actions.shape[1]
        real = int(self.config.real_ratio * size)
        noise = torch.randn(2, size, action_dim, device=self.device)
        rows = torch.randint(len(self.data.rewards), (real,), device=self.device)
        pairs = zip(self.batch(rows), self.buffer(self.buffer.draw(size - real)), strict=True)
        return Batch(*map(torch.cat, pairs)), noise, self.draw_for_clone()

    def draw_for_clone(self) -> tuple[Tensor, ...]:
        if self.leash is None:
            return ()
        rows = torch.randint(len(self.data.rewards), (256,), device=self.device)
        states, actions = self.data.observations[rows], self.data.actions[rows]
        return self.state_scaler(states), self.action_scaler(actions), self.leash.weights[rows]

    def batch(self, rows: Tensor) -> Batch:
        return Batch(
            states=self.state_scaler(self.data.observations[rows]),
            actions=self.action_scaler(self.data.actions[rows]),
            rewards=self.data.rewards[rows] / self.reward_unit,
            next_states=self.state_scaler(self.data.next_observations[rows]),
            terminals=self.data.terminals[rows].float(),
        )

    def bellman_target(self, batch: Batch, noise: Tensor, temperature: Tensor) -> Tensor:
        """y = r + discount (1 - terminal) (min_i Q'_i(s', a') - temperature log pi(a'|s'))"""
        next_actions, log_pi = sample(self.actor(batch.next_states), noise)
        next_q = self.target_critics(batch.next_states, next_actions).amin(0)
        next_value = next_q - temperature * log_pi
        return batch.rewards + self.discount * (1 - batch.terminals) * next_value

    def critic_loss(self, params: Params, batch: Batch, target: Tensor) -> Loss:
        """sum_i mean (Q_i(s, a) - y)^2"""
        q = functional_call(self.critics, params, (batch.states, batch.actions))  # [critics, batch]
        loss = (q - target).square().sum(0).mean()
        return loss, {"critic_loss": loss, "q_mean": q.mean()}

    def actor_loss(self, params: Params, batch: Batch, noise: Tensor, temperature: Tensor) -> Loss:
        """mean (temperature log pi(b|s) - min_i Q_i(s, b))"""
        gaussian = functional_call(self.actor, params, batch.states)
        actions, log_pi = sample(gaussian, noise)
        loss = (temperature * log_pi - self.critics(batch.states, actions).amin(0)).mean()
        metrics = {"actor_loss": loss, "entropy": -log_pi.mean()}
        if self.leash is not None:
            distance = self.leash.distance(batch.states, gaussian[0]).mean()
            loss = loss + self.leash.log_lambda.exp() * distance
            metrics["distance"] = distance.sqrt()
        return loss, metrics

    def temperature_loss(self, params: Params, entropy: Tensor) -> Loss:
        """Raises the temperature while the entropy is below minus the number of actions."""
        return params["log"] * (entropy + self.data.actions.shape[1]), {}

    def update(self, batch: Batch, noise: Tensor, logged: tuple[Tensor, ...]) -> Metrics:
        temperature = self.temperature.log.exp().clamp(max=1)
        target = self.bellman_target(batch, noise[0], temperature)
        metrics = self.critic_adam.minimize(self.critic_loss, self.critics, batch, target)
        metrics |= self.actor_adam.minimize(
            self.actor_loss, self.actor, batch, noise[1], temperature
        )
        if self.leash is not None:
            metrics |= self.leash.update(logged, metrics["distance"])
        self.temperature_adam.minimize(self.temperature_loss, self.temperature, metrics["entropy"])
        polyak(self.target_critics, self.critics, self.tau)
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


def empty_steps(x: Tensor, steps: int) -> Tensor:
    """Zeros [rollouts, steps, ...] to fill in place. Copies would fragment gigabytes of memory."""
    return x.new_zeros(len(x), steps, *x.shape[1:])


class Rollouts:
    """An epoch's rollouts, side by side. One that has ended stands still, so shapes stay fixed."""

    def __init__(self, agent: Agent, bounds: Tensor) -> None:
        self.agent = agent
        self.config = agent.config
        self.bounds = bounds
        self.is_limited = self.config.normalize and bool(agent.data.terminals.any())
        n = self.config.rollout_batch_size
        self.states = bounds.new_zeros(n, bounds.shape[1])  # in the data's units
        self.alive = bounds.new_ones(n, dtype=torch.bool)

    def measure_u(self) -> None:
        """With `normalize`, the unit of u is its mean on the data."""
        agent, data = self.agent, self.agent.data
        if self.config.normalize:
            rows = torch.linspace(0, len(data.rewards) - 1, 2000, dtype=torch.float64).long()
            log_variance = agent.model(data.observations[rows], data.actions[rows])[1]
            agent.u_unit.copy_(uncertainty(log_variance.exp()).mean())

    def limit(self, penalty: Tensor, rewards: Tensor) -> Tensor:
        """An episode that has ended earns 0, so a reward pushed below 0 would pay for a fall."""
        if not self.is_limited:
            return penalty
        excess = (penalty - self.agent.penalty_coef).clamp(min=0)  # over what the data itself gets
        return excess.minimum(rewards.clamp(min=0))

    def reset(self) -> None:
        data = self.agent.data
        rows = torch.randint(len(data.rewards), self.alive.shape, device=self.alive.device)
        self.states.copy_(data.observations[rows])
        self.alive.fill_(True)

    def draw(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A step's random numbers: the elites, and noise for the action, prediction and end."""
        n, state_dim = self.states.shape
        device = self.states.device
        return (
            torch.randint(self.agent.model.n_elites, (n,), device=device),
            torch.randn(n, self.agent.data.actions.shape[1], device=device),
            torch.randn(n, state_dim + 1, device=device),
            torch.rand(n, device=device),
        )

    def step(
        self, elites: Tensor, action_noise: Tensor, noise: Tensor, terminal_noise: Tensor
    ) -> Metrics:
        """Advance in place. Each result has a row a rollout, which counts where it is `valid`."""
        agent, model = self.agent, self.agent.model
        states = agent.state_scaler(self.states)
        actions = sample(agent.actor(states), action_noise)[0]

        inputs = self.states, agent.action_scaler.invert(actions)  # in the data's units
        mean, log_variance = model(*inputs)
        variance = log_variance.exp()
        chosen = elites, torch.arange(len(states), device=states.device)
        prediction = model.target_scaler.invert(mean[chosen] + variance[chosen].sqrt() * noise)
        next_states = self.states + prediction[:, :-1]
        rewards = prediction[:, -1] / agent.reward_unit
        healthy = ((self.bounds[0] < next_states) & (next_states < self.bounds[1])).all(1)
        healthy = healthy & (terminal_noise >= model.terminal_chance(*inputs))
        valid = self.alive & next_states.isfinite().all(1) & rewards.isfinite()

        u = uncertainty(variance) / agent.u_unit
        penalty = self.limit(agent.penalty_coef * u, rewards)
        valid = valid & penalty.isfinite()
        rewards = rewards - penalty

        self.states.copy_(next_states.where(valid[:, None], self.states))
        self.alive.copy_(valid & healthy)
        batch = Batch(states, actions, rewards, agent.state_scaler(self.states), ~healthy)
        results = batch._asdict()
        return results | {"valid": valid, "u": u, "penalty": penalty}

    def generate(self, step: Callable[[], Metrics]) -> tuple[Batch, Metrics]:
        """New entries for the buffer, and their metrics. `step` is `self.step` with its noise."""
        self.reset()
        columns: Metrics = {}
        length = self.config.rollout_length
        for t in range(self.config.rollout_length):
            results = step()
            columns = columns or {key: empty_steps(value, length) for key, value in results.items()}
            for key, value in results.items():
                columns[key][:, t] = value
            if not self.alive.any():
                break
        valid = columns["valid"]  # [rollouts, steps]
        require(valid.any(), "no prediction is finite: the policy or the model has diverged")

        logged = "u", "penalty", "rewards"
        metrics = {f"rollout_{key}": columns[key][valid].mean() for key in logged}
        metrics["rollout_steps"] = valid.sum() / len(valid)
        return Batch(*(columns[key][valid] for key in Batch._fields)), metrics


# --------------------------------------- The model's cache ----------------------------------------


def cache_entry(config: Config, data_sha256: str, precision: str, learn_terminals: bool) -> Path:
    """Named by all that the fit depends on, so that runs which differ otherwise share one."""
    settings = {key: x for key, x in vars(config).items() if key.startswith("model_")}
    settings |= {"model_seed": config.fit_seed, "n_models": config.n_models}
    settings |= {"normalize": config.normalize, "learn_ends": learn_terminals}
    folder = Path(settings.pop("model_cache")).expanduser()
    fit_code = code_digest(re.split(rb"(?m)^# -+ The model (?:and its|ends here).*", SOURCE)[1])
    return folder / f"dynamics-{digest([data_sha256, precision, settings, fit_code])[:20]}.pt"


def load_fit(fit: Fit, path: Path) -> tuple[int, bool]:
    """Give `fit` the entry's state. Returns its step, and whether it is done."""
    if not path.exists():
        return 0, False
    with blame("delete this entry of the model_cache to fit it anew"):
        entry = read_record(path, "dynamics")
        (fit.model if entry["done"] else fit).load_state_dict(entry["state"])
    print("Found the model fitted." if entry["done"] else "Resuming the model's fit.")
    return entry["step"], entry["done"]


def continue_fit(run: "Run", fit: Fit, path: Path) -> None:
    """Go on to the fit's end. Between passes, save it by the clock."""
    step, done = load_fit(fit, path)
    most = run.config.model_max_passes * fit.steps_per_pass
    fit_step, saved_at = run.accelerate(fit.step, fit.draw, calls=most), time.monotonic()
    with progress_bar(total=most, initial=step, desc="fitting the model", unit="step") as bar:
        while not done:
            for rows in fit.batches()[step % fit.steps_per_pass :]:
                fit.rows.copy_(rows)  # in place, so that a CUDA graph sees them
                fit_step()
                step += 1
                bar.update()
            done = fit.end_pass()
            bar.set_postfix_str(f"holdout error {fit.model.errors.mean():.3g}", refresh=False)
            if done or time.monotonic() - saved_at >= run.config.checkpoint_seconds:
                state, saved_at = (fit.result() if done else fit).state_dict(), time.monotonic()
                entry = {"algorithm": "dynamics", "step": step, "done": done, "state": state}
                write_whole(path, HEADER | entry)


def fit_model(run: "Run") -> None:
    """Give the agent its model: from the cache, or by starting or resuming the fit."""
    config, model = run.config, run.agent.model
    path = cache_entry(config, run.data.sha256, run.progress.precision, model.ending is not None)
    print(f"Model: {path}", flush=True)
    fit = Fit(config, run.data, model)
    if not load_fit(fit, path)[1]:  # a fitted model needs no lock, so its cache may be read-only
        print("Fitting it, or waiting for the job that does.", flush=True)
        with blame("cannot write to the model_cache"):
            locked = lock(Path(f"{path}.lock"), wait=True)
        with locked:
            continue_fit(run, fit, path)
    model.load_state_dict(fit.model.state_dict())
    shares = fit.explained()
    texts = [f"{share:.0%}".replace("nan%", "constant") for share in shares.tolist()]
    print(f"The elites' holdout error is {model.elite_error():.3g} after {model.passes} passes.")
    print(f"They explain this much of the variance of each change: {', '.join(texts[:-1])}")
    print(f"And of the reward: {texts[-1]}", flush=True)
    for what, share in ("changes of state", shares[:-1].nanmean()), ("rewards", shares[-1]):
        message = f"the model predicts the {what} little better than their mean does"
        remedy = "Check the data's columns and order, or, if it is that noisy, set min_explained 0"
        require(not share < config.min_explained, f"{message} ({share:.0%} explained). {remedy}")


# -------------------------------------------- Training --------------------------------------------


def train(config: Config) -> None:
    data = load_data(config)
    require(len(data.rewards) >= 5, "too few rows: the model needs at least 5")
    agent = Agent(config, data)
    rollouts = Rollouts(agent, healthy_bounds(config, data))
    with Run(config, agent) as run:  # finds its folder, and resumes from a checkpoint there
        if run.progress.step == 0:  # otherwise the checkpoint has the model
            fit_model(run)
        rollouts.measure_u()
        rollout_step = run.accelerate(rollouts.step, rollouts.draw)
        update = run.accelerate(agent.update, agent.draw)
        for step in range(run.progress.step + 1, run.last_step + 1):
            if (step - 1) % config.rollout_freq == 0:
                with torch.random.fork_rng([agent.device] if run.on_gpu else []):
                    torch.manual_seed(derive_seed(config.seed, "rollouts", step))
                    batch, metrics = rollouts.generate(rollout_step)
                agent.buffer.add(batch)
                run.metrics |= metrics | {"model_error": agent.model.elite_error()}
                run.restart_clock()
            if config.policy_lr_decay:  # over this run's own updates, also after load_model
                angle = math.pi * (step - 1 - run.progress.first_step) / config.max_timesteps
                agent.actor_adam.lr.fill_(config.policy_lr * (1 + math.cos(angle)) / 2)
                if agent.leash is not None:
                    agent.leash.adam.lr.copy_(agent.actor_adam.lr)
            run.record(step, update())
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
