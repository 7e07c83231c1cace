"""Plays policies in a model of the data, to see a failure that comes later than a critic looks."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from tqdm import tqdm

from support.policies import Exported
from support.ranking import BATCH, PIECE, Sample, descend

EPISODES = 32  # for each policy
EXTRA = 32  # rows in a batch that are from near an episode's start, and as many terminals
MOST_UNEXPLAINED = 0.2  # by a model whose mean steps can stand for the real ones
SHORTEST = 20  # steps; rows that are shuffled, or cut by many gaps, give no episodes to play


def network(*sizes: int) -> nn.Module:
    layers = [(nn.Linear(n_in, n_out), nn.SiLU()) for n_in, n_out in pairwise(sizes)]
    return nn.Sequential(*(layer for pair in layers for layer in pair))[:-1]


def draw(rows: Tensor, count: int) -> Tensor:
    return rows[torch.randint(len(rows), (count,))]


class Model:
    """The mean change of state and reward, and the chance of a terminal, in the sample's units."""

    def __init__(self, sample: Sample, steps: int) -> None:
        inputs = torch.cat([sample.states, sample.actions], dim=1)
        changes = sample.next_states - sample.states
        targets = torch.cat([changes, sample.rewards[:, None]], dim=1)
        self.center, self.radius = targets.mean(0), targets.std(0) + 1e-6
        targets = (targets - self.center) / self.radius
        moved = changes.any(1) | (sample.goes_on > 0)  # a terminal row may lack its next state
        known = F.pad(moved[:, None].expand_as(changes), (0, 1), value=True)
        every = torch.arange(len(inputs), device=inputs.device)
        early, ended = every[sample.ages < 20], every[sample.goes_on == 0]
        # What the extra terminals add to the log odds. Data without any has no endings.
        self.bias = math.log1p(EXTRA / BATCH * len(every) / len(ended)) if len(ended) else math.inf

        self.dynamics = network(inputs.shape[1], 256, 256, 256, targets.shape[1])
        self.ending = network(inputs.shape[1], 64, 64, 1)
        both = nn.ModuleList([self.dynamics, self.ending]).to(inputs.device)
        adam = torch.optim.Adam(both.parameters(), fused=True)
        for step in tqdm(range(steps), "fitting a model", leave=False, mininterval=2):
            usual = draw(every, BATCH)
            rows = torch.cat([usual, draw(early, EXTRA)])
            predicted = self.dynamics(inputs[rows])
            errors = F.huber_loss(predicted, targets[rows], reduction="none", delta=0.1)
            loss = (errors * known[rows]).mean()
            if len(ended):
                rows = torch.cat([usual, draw(ended, EXTRA)])
                log_odds = self.ending(inputs[rows])[:, 0]
                loss = loss + F.binary_cross_entropy_with_logits(log_odds, 1 - sample.goes_on[rows])
            descend(adam, loss, 3e-3 * (1 - step / steps))
        both.requires_grad_(False)
        errors = (self.dynamics(inputs[sample.probes]) - targets[sample.probes]).square()
        self.unexplained = float((errors * known[sample.probes]).mean())  # share of the variance

    def __call__(self, inputs: Tensor) -> Tensor:
        """[batch, state + 2]: the change, the reward, and the chance of going on."""
        goes_on = (self.bias - self.ending(inputs)).sigmoid()
        return torch.cat([self.center + self.radius * self.dynamics(inputs), goes_on], dim=1)


class Rehearsal:
    """Episodes from logged starts, each for as long as the logged one could last.

    One that leaves the data's range is over, and pays the data's highest costs until its end.
    """

    def __init__(self, sample: Sample, steps: int) -> None:
        self.sample = sample
        is_first, is_early = sample.ages == 0, sample.ages < PIECE
        episodes, first = is_first.cumsum(0)[is_early] - 1, is_first.nonzero()[:, 0]
        returns, lengths = episodes.bincount(sample.rewards[is_early]), episodes.bincount()
        was_cut = sample.goes_on[first + lengths - 1] > 0
        time_limit = lengths.max() if was_cut[lengths.argmax()] else PIECE
        ranks = (torch.arange(EPISODES) + 0.5) / EPISODES * len(first)
        chosen = returns.argsort()[ranks.long()]  # from the worst logged episode to the best
        self.starts = sample.states[first[chosen]]
        self.lengths = lengths.where(was_cut, time_limit)[chosen]
        self.is_sound = bool(self.lengths.median() >= SHORTEST)
        if self.is_sound:
            self.model = Model(sample, steps)
            self.is_sound = self.model.unexplained <= MOST_UNEXPLAINED
        self.own = sample.unit * float(returns[chosen].mean())  # the data's own policy's
        self.worst = sample.rewards.quantile(0.05).clamp(max=0)
        low, high = torch.cat([sample.states, sample.next_states]).aminmax(dim=0)
        self.limits = low - (high - low) / 10 - 1e-3, high + (high - low) / 10 + 1e-3

    @torch.no_grad()
    def __call__(self, policy: Exported) -> float:
        """The mean return in the rewards' units."""
        sample, states = self.sample, self.starts
        alive, total = states.new_ones(len(states)), states.new_zeros(len(states))
        memory = [torch.zeros(len(states), policy.memory_size)] if policy.memory_size else []
        for t in range(int(self.lengths.max())):
            outputs = policy.module((sample.mean + sample.std * states).cpu(), *memory)
            actions, *memory = outputs if memory else [outputs]
            actions = sample.scale_actions(actions.to(states.device))
            step = self.model(torch.cat([states, actions], dim=1))
            reached = states + step[:, :-2]
            states = reached.clamp(*self.limits)
            total += alive * step[:, -2]
            alive *= step[:, -1] * (t + 1 < self.lengths)
            has_left = (states != reached).any(1)
            total += alive * has_left * (self.lengths - t - 1) * self.worst
            alive *= ~has_left
            if alive.max() < 0.01:
                break
        return sample.unit * float(total.mean())
