"""Fitted Q evaluation (Le et al., 2019) of many policies at once, from logged transitions.

    target    y_p = r + discount (1 - terminal) Q'_p(s', pi_p(s'))
    critics   sum_p mean (Q_p(s, a) - y_p)^2

States and actions are standardised. The policies share a critic's hidden layers, so that its errors
are alike for all of them, and mostly cancel in a comparison.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from support.policies import Exported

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
    ages: Tensor  # [rows]: steps since the episode began
    probes: Tensor  # positions among `rows`

    def __post_init__(self) -> None:
        data, rows = self.data, self.rows
        mean, std = data.observations.mean(0), data.observations.std(0, correction=0)
        self.mean, self.std = mean, std * (std > 2e-7 * mean.abs())
        scale_states = scaler(self.mean, self.std)
        self.starts = self.ages % PIECE == 0  # of the pieces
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
    piece = (age % PIECE == 0).cumsum(0) - 1
    chosen = torch.rand(int(piece[-1]) + 1, device=piece.device) < most_rows / len(piece)
    chosen[0] = True  # so that the sample has an episode's start
    rows = everything[chosen[piece]]
    return Sample(data, rows, age[rows], torch.randperm(len(rows), device=rows.device)[:PROBES])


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


def descend(adam: torch.optim.Adam, loss: Tensor, rate: float) -> None:
    adam.param_groups[0]["lr"] = rate
    adam.zero_grad()
    loss.backward()
    adam.step()


class Critic(nn.Module):
    """Hidden layers with layer norm, and an output for each policy."""

    def __init__(self, inputs: int, policies: int) -> None:
        super().__init__()
        first, second = (
            [nn.Linear(size, WIDTH), nn.LayerNorm(WIDTH), nn.ReLU(inplace=True)]
            for size in (inputs, WIDTH)
        )
        self.hidden = nn.Sequential(*first, *second)
        self.weight = nn.Parameter((torch.randn(WIDTH) / WIDTH).repeat(policies, 1))
        self.bias = nn.Parameter(torch.zeros(policies))

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """[batch, policies], at actions [batch, 1 or policies, action]."""
        inputs = torch.cat([states[:, None].expand(-1, actions.shape[1], -1), actions.float()], -1)
        return torch.einsum("bpw,pw->bp", self.hidden(inputs), self.weight) + self.bias


def estimate(
    sample: Sample, actions: Tensor, next_actions: Tensor, discount: float, steps: int
) -> Tensor:
    """[policies] by a new critic, in the rewards' units, from actions [rows, policies, action]."""
    device, readings = sample.rows.device, []
    critic = Critic(sample.states.shape[1] + actions.shape[2], actions.shape[1]).to(device)
    slow = copy.deepcopy(critic).requires_grad_(False)
    adam = torch.optim.Adam(critic.parameters(), fused=True)
    # Q is learned as a difference from the value of earning the mean reward until the mean end.
    horizon = 1 / (1 - discount * sample.goes_on.mean())
    base, scale = sample.rewards.mean() * horizon, 0.1 * horizon
    lowest = sample.rewards.min().clamp(max=0) / (1 - discount)
    highest = sample.rewards.max().clamp(min=0) / (1 - discount)
    # The targets pass on rewards from eight times as far ahead as the discount reaches.
    tau = min(1, 8 / (1 - discount) / steps)
    for step in tqdm(range(steps), "fitting a critic", leave=False, mininterval=2):
        rows = torch.randint(len(sample.rows), (BATCH,), device=device)
        next_q = base + scale * slow(sample.next_states[rows], next_actions[rows])
        next_q = next_q.clamp(lowest, highest)
        target = sample.rewards[rows, None] + discount * sample.goes_on[rows, None] * next_q
        q = base + scale * critic(sample.states[rows], sample.actions[rows, None])
        descend(adam, (q - target).square().mean(0).sum(), 3e-3 * min(1, 2 * (1 - step / steps)))
        for old, new in zip(slow.parameters(), critic.parameters(), strict=True):
            old.lerp_(new.detach(), tau)
        if (steps - 1 - step) % max(1, steps // 50) == 0 and step >= 0.8 * (steps - 1):
            states = sample.states[sample.probes].split(BATCH)
            values = torch.cat(list(map(slow, states, actions.split(BATCH))))
            readings.append(base + scale * values.mean(0))
    return sample.unit * torch.stack(readings).mean(0).cpu()
