"""Fitted Q evaluation (Le et al., 2019) of many policies at once, from logged transitions.

    target    y_p = r + discount (1 - terminal) Q'_p(s', pi_p(s'))
    critics   sum_p mean (Q_p(s, a) - y_p)^2

States and actions are standardised.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from support.policies import Exported

CRITICS = 2  # for each policy
WIDTH, BATCH = 64, 256
PIECE = 1000  # an episode's steps that stay together, and along which a memory runs
PROBES = 5000  # states over which the estimate is averaged


def scaler(center: Tensor, radius: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda x: ((x - center) / radius).where(radius > 0, 0)


def is_followed(data: Any) -> Tensor:
    """[rows]: the next row is the same episode's next step."""
    return ~data.ends & (data.next_observations == data.observations.roll(-1, 0)).all(1)


@dataclass
class Sample:
    """Pieces of the data's episodes, in standard units."""

    data: Any
    rows: Tensor  # of the data
    starts: Tensor  # [rows]: a piece begins here
    probes: Tensor  # positions among `rows`

    def __post_init__(self) -> None:
        data, rows = self.data, self.rows
        mean, std = data.observations.mean(0), data.observations.std(0, correction=0)
        scale_states = scaler(mean, std * (std > 2e-7 * mean.abs()))
        low, high = data.action_low, data.action_high
        self.scale_actions = scaler((high + low) / 2, (high - low) / 2)
        self.unit = float(data.rewards[data.rewards != 0].abs().mean().nan_to_num(1))
        self.states = scale_states(data.observations[rows])
        self.next_states = scale_states(data.next_observations[rows])
        self.actions = self.scale_actions(data.actions[rows])
        self.rewards = data.rewards[rows] / self.unit
        self.goes_on = (~data.terminals[rows]).float()


def draw_sample(data: Any, most_rows: int) -> Sample:
    everything = torch.arange(len(data.rewards), device=data.rewards.device)
    first = ~is_followed(data).roll(1)
    age = everything - (everything * first).cummax(0).values
    starts = age % PIECE == 0
    piece = starts.cumsum(0) - 1
    chosen = torch.rand(int(piece[-1]) + 1, device=piece.device) < most_rows / len(piece)
    rows = everything[chosen[piece]]
    return Sample(data, rows, starts[rows], torch.randperm(len(rows), device=rows.device)[:PROBES])


def policy_actions(policy: Exported, sample: Sample) -> tuple[Tensor, Tensor]:
    """At the sample's probes, and at all its next states. A memory follows the data's actions."""
    data, rows = sample.data, sample.rows
    states, following = data.observations[rows].cpu(), data.next_observations[rows].cpu()
    if not policy.memory_size:
        now = policy.module(states[sample.probes.cpu()])
        then = torch.cat([policy.module(part) for part in following.split(4096)])
    else:
        center, radius = policy.scaler("action")
        taken = ((data.actions[rows].cpu() - center) / radius).nan_to_num(0, 0, 0)
        now, then = torch.empty_like(taken), torch.empty_like(taken)
        last = sample.starts.roll(-1).cpu()
        at = sample.starts.nonzero()[:, 0].cpu()
        memory = torch.zeros(len(at), policy.memory_size)
        while len(at):
            now[at], memory = policy.module(states[at], memory)
            memory[:, -len(center) :] = taken[at]
            then[at] = policy.module(following[at], memory)[0]
            at, memory = at[~last[at]] + 1, memory[~last[at]]
        now = now[sample.probes.cpu()]
    return sample.scale_actions(now.to(rows.device)), sample.scale_actions(then.to(rows.device))


def fit_behaviour(sample: Sample, steps: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A Gaussian over the data's actions. Returns a function from states to its mean and sd."""
    layers = nn.Linear(sample.states.shape[1], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    network = nn.Sequential(*layers, nn.Linear(128, 2 * sample.actions.shape[1]))
    adam = torch.optim.Adam(network.to(sample.rows.device).parameters(), fused=True)

    def gaussian(states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = network(states).chunk(2, dim=-1)
        return mean, 0.02 + nn.functional.softplus(raw)

    for step in range(steps):
        rows = torch.randint(len(sample.rows), (BATCH,), device=sample.rows.device)
        mean, sd = gaussian(sample.states[rows])
        loss = (((sample.actions[rows] - mean) / sd).square() / 2 + sd.log()).mean()
        descend(adam, loss, 3e-3 * (1 - step / steps))
    network.requires_grad_(False)
    return gaussian


def descend(adam: torch.optim.Adam, loss: Tensor, rate: float) -> None:
    adam.param_groups[0]["lr"] = rate
    adam.zero_grad()
    loss.backward()
    adam.step()


class Critics(nn.Module):
    """CRITICS for each policy, with layer norm. Every policy's start from the same weights."""

    def __init__(self, inputs: int, policies: int) -> None:
        super().__init__()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for n_in, n_out in pairwise([inputs, WIDTH, WIDTH, 1]):
            for parameters, rows in (self.weights, n_in), (self.biases, 1):
                start = (2 * torch.rand(CRITICS, rows, n_out) - 1) / n_in**0.5
                parameters.append(start.repeat(policies, 1, 1))

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """[policies x critics, batch], at actions [batch, action] or [batch, policies, action]."""
        members = len(self.weights[0])
        if actions.ndim == 3:
            actions = actions.float().transpose(0, 1).repeat_interleave(CRITICS, dim=0)
        x = torch.cat([part.expand(members, -1, -1) for part in (states, actions)], dim=-1)
        for i, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            x = bias.baddbmm(nn.functional.layer_norm(x, [WIDTH]).relu() if i else x, weight)
        return x[..., 0]


def estimate(
    sample: Sample, actions: Tensor, next_actions: Tensor, discount: float, steps: int
) -> Tensor:
    """[policies, critics], in the rewards' units, from actions [rows, policies, action]."""
    device, readings = sample.rows.device, []
    critics = Critics(sample.states.shape[1] + actions.shape[2], actions.shape[1]).to(device)
    targets = copy.deepcopy(critics).requires_grad_(False)
    adam = torch.optim.Adam(critics.parameters(), fused=True)
    # Q is learned as a difference from the value of earning the mean reward until the mean end.
    base = sample.rewards.mean() / (1 - discount * sample.goes_on.mean())
    scale = 0.1 / (1 - discount)
    lowest = sample.rewards.min().clamp(max=0) / (1 - discount)
    highest = sample.rewards.max().clamp(min=0) / (1 - discount)
    # The targets pass on rewards from eight times as far ahead as the discount reaches.
    tau = min(1, 8 / (1 - discount) / steps)
    for step in tqdm(range(steps), "fitting the critics", leave=False, mininterval=2):
        rows = torch.randint(len(sample.rows), (BATCH,), device=device)
        next_q = base + scale * targets(sample.next_states[rows], next_actions[rows])
        next_q = next_q.clamp(lowest, highest)
        target = sample.rewards[rows] + discount * sample.goes_on[rows] * next_q
        q = base + scale * critics(sample.states[rows], sample.actions[rows])
        descend(adam, (q - target).square().mean(1).sum(), 3e-3 * min(1, 2 * (1 - step / steps)))
        for old, new in zip(targets.parameters(), critics.parameters(), strict=True):
            old.lerp_(new.detach(), tau)
        if (steps - 1 - step) % max(1, steps // 50) == 0 and step >= 0.8 * (steps - 1):
            parts = zip(
                sample.states[sample.probes].split(BATCH), actions.split(BATCH), strict=True
            )
            readings.append(base + scale * torch.cat([targets(*x) for x in parts], dim=1).mean(1))
    return sample.unit * torch.stack(readings).mean(0).view(-1, CRITICS).cpu()
