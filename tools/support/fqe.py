"""Fitted Q evaluation (Le et al., 2019) of many policies at once, from logged transitions.

    target    y_p = r + discount (1 - terminal) Q'_p(s', pi_p(s'))
    critics   sum_p mean (Q_p(s, a) - y_p)^2

Networks, scalers and the optimiser are those of td3_bc.py. States and actions are standardised.
"""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from tqdm import tqdm

from support.policies import Exported
from support.shipped import ROOT, import_script

script: Any = import_script(ROOT / "algorithms/td3_bc.py")

CRITICS = 2  # for each policy
WIDTH, BATCH = 64, 256
PIECE = 1000  # an episode's steps that stay together, and along which a memory runs
PROBES = 5000  # states over which the estimate is averaged


@dataclass
class Sample:
    """Pieces of the data's episodes, in standard units."""

    data: Any
    rows: Tensor  # of the data
    starts: Tensor  # [rows]: a piece begins here
    probes: Tensor  # positions among `rows`

    def __post_init__(self) -> None:
        data, rows = self.data, self.rows
        scale_states, self.scale_actions = script.make_scalers(script.Config(), data)
        self.unit = script.reward_size(data)
        self.states = scale_states(data.observations[rows])
        self.next_states = scale_states(data.next_observations[rows])
        self.actions = self.scale_actions(data.actions[rows])
        self.rewards = data.rewards[rows] / self.unit
        self.goes_on = (~data.terminals[rows]).float()


def draw_sample(data: Any, most_rows: int) -> Sample:
    everything = torch.arange(len(data.rewards), device=data.rewards.device)
    first = ~data.has_next_action.roll(1)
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


def fit_behaviour(sample: Sample, steps: int) -> Any:
    """A Gaussian over the data's actions. Returns a function from states to its mean and sd."""
    device = sample.states.device
    network = script.MLP([sample.states.shape[1], 128, 128, 2 * sample.actions.shape[1]]).to(device)
    adam = script.Adam(network, 3e-3).requires_grad_(False).to(device)
    network.requires_grad_(False)

    def gaussian(params: dict[str, Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = functional_call(network, params, states).chunk(2, dim=-1)
        return mean, 0.02 + nn.functional.softplus(raw)

    def loss(params: dict[str, Tensor], rows: Tensor) -> tuple[Tensor, dict]:
        mean, sd = gaussian(params, sample.states[rows])
        return (((sample.actions[rows] - mean) / sd).square() / 2 + sd.log()).mean(), {}

    for step in range(steps):
        adam.lr.fill_(3e-3 * (1 - step / steps))
        adam.minimize(loss, network, torch.randint(len(sample.rows), (BATCH,), device=device))
    return partial(gaussian, dict(network.named_parameters()))


class Evaluator(nn.Module):
    """Critics for each policy, which all see the same batches."""

    def __init__(self, sample: Sample, next_actions: Tensor, discount: float) -> None:
        super().__init__()
        self.data, self.device = sample, sample.states.device
        self.next_actions = nn.Buffer(next_actions)  # [rows, policies, action]
        self.discount = nn.Buffer(torch.tensor(discount))
        # Q is learned as a difference from the value of earning the mean reward until the mean end.
        self.base = nn.Buffer(sample.rewards.mean() / (1 - discount * sample.goes_on.mean()))
        self.lowest = nn.Buffer(sample.rewards.min().clamp(max=0) / (1 - discount))
        self.highest = nn.Buffer(sample.rewards.max().clamp(min=0) / (1 - discount))
        self.scale = nn.Buffer(0.1 / (1 - self.discount))
        sizes = [sample.states.shape[1] + sample.actions.shape[1], WIDTH, WIDTH, 1]
        starts = [script.MLP(sizes, layer_norm=True) for _ in range(CRITICS)]
        members = [copy.deepcopy(x) for _ in range(next_actions.shape[1]) for x in starts]
        self.critics = script.stack_members(members)
        self.targets = copy.deepcopy(self.critics)
        self.adam = script.Adam(self.critics, 0.0)
        self.tau = nn.Buffer(torch.tensor(0.0))
        self.requires_grad_(False).to(self.device)

    def q(self, params: dict[str, Tensor], states: Tensor, actions: Tensor) -> Tensor:
        """[policies x critics, batch], at actions [batch, action] or [batch, policies, action]."""

        def one(member: dict[str, Tensor], actions: Tensor) -> Tensor:
            return functional_call(self.critics, member, (states, actions))[:, 0]

        if actions.ndim == 2:
            return self.base + self.scale * torch.vmap(one, (0, None))(params, actions)
        own = actions.float().repeat_interleave(CRITICS, dim=1)
        return self.base + self.scale * torch.vmap(one, (0, 1))(params, own)

    def loss(self, params: dict[str, Tensor], rows: Tensor, target: Tensor) -> tuple[Tensor, dict]:
        q = self.q(params, self.data.states[rows], self.data.actions[rows])
        return (q - target).square().mean(1).sum(), {}

    def update(self, rows: Tensor) -> dict:
        data, targets = self.data, dict(self.targets.named_parameters())
        next_q = self.q(targets, data.next_states[rows], self.next_actions[rows])
        next_q = next_q.clamp(self.lowest, self.highest)
        target = data.rewards[rows] + self.discount * data.goes_on[rows] * next_q
        self.adam.minimize(self.loss, self.critics, rows, target)
        script.polyak(self.targets, self.critics, self.tau)
        return {}

    def values(self, actions: Tensor) -> Tensor:
        """[policies, critics]: the mean Q over the probes, at [probes, policies, action]."""
        params = dict(self.targets.named_parameters())
        parts = zip(
            self.data.states[self.data.probes].split(BATCH), actions.split(BATCH), strict=True
        )
        q = torch.cat([self.q(params, *part) for part in parts], dim=1)
        return q.mean(1).view(-1, CRITICS)


def estimate(
    sample: Sample, actions: Tensor, next_actions: Tensor, discount: float, steps: int
) -> Tensor:
    """[policies, critics], in the rewards' units, from actions [rows, policies, action]."""
    evaluator = Evaluator(sample, next_actions, discount)
    device = evaluator.device
    script.set_precision(evaluator, "bf16" if script.has_bf16(device) else "fp32")
    update = evaluator.update
    if steps * actions.shape[1] >= 50_000:  # enough work to repay a compile
        update = script.compile_whole(update, evaluator)
    readings = []
    for step in tqdm(
        range(steps), "fitting the critics", leave=False, disable=False, mininterval=2
    ):
        evaluator.adam.lr.fill_(3e-3 * min(1, 2 * (1 - step / steps)))
        # The targets pass on rewards from eight times as far ahead as the discount reaches.
        evaluator.tau.fill_(min(1, 8 / (1 - discount) / steps))
        update(torch.randint(len(sample.rows), (BATCH,), device=device))
        if (steps - 1 - step) % max(1, steps // 50) == 0 and step >= 0.8 * (steps - 1):
            readings.append(evaluator.values(actions))
    return sample.unit * torch.stack(readings).mean(0).cpu()
