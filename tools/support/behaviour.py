"""What the data's own policy does in a state, and which actions are unlike it."""

import torch
from torch import Tensor, nn

from support.ranking import BATCH, Sample, descend

MODES = 5  # Gaussians in the mixture, so that the room between two habits counts as empty
RARE = 0.01  # an action is unusual if it is less likely than all but this share of the logged ones
MOST_UNUSUAL = 1 / 3  # share of the states, beyond which a policy has left the data


def log_density(actions: Tensor, log_weight: Tensor, mean: Tensor, sd: Tensor) -> Tensor:
    errors = ((actions[:, None] - mean) / sd).square() / 2 + sd.log()
    return (log_weight - errors.sum(-1)).logsumexp(1)


class Behaviour:
    """A mixture of Gaussians over the logged actions, in the sample's units."""

    def __init__(self, sample: Sample, steps: int = 2000) -> None:
        size, device = sample.actions.shape[1], sample.rows.device
        layers = nn.Linear(sample.states.shape[1], 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        self.network = nn.Sequential(*layers, nn.Linear(128, MODES * (1 + 2 * size))).to(device)
        self.starts = sample.actions[torch.randint(len(sample.rows), (MODES,))] / 2
        adam = torch.optim.Adam(self.network.parameters(), fused=True)
        for step in range(steps):
            rows = torch.randint(len(sample.rows), (BATCH,), device=device)
            loss = -log_density(sample.actions[rows], *self.modes(sample.states[rows])).mean()
            descend(adam, loss, 3e-3 * (1 - step / steps))
        self.network.requires_grad_(False)
        log_weight, mean, sd = self.modes(sample.states[sample.probes])
        typical = (log_weight.exp()[..., None] * sd).sum(1).median(0).values  # [action]
        self.at_probes = log_weight, mean, sd.maximum(typical)  # an action at its bound has no sd
        self.least = log_density(sample.actions[sample.probes], *self.at_probes).quantile(RARE)

    def modes(self, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Log weights [batch, modes], and means and sds [batch, modes, action]."""
        outputs = self.network(states).view(len(states), MODES, -1)
        mean, raw = outputs[..., 1:].chunk(2, dim=-1)
        sd = 0.02 + nn.functional.softplus(raw - 1)
        return outputs[..., 0].log_softmax(1), self.starts + mean, sd

    def draw(self, states: Tensor) -> Tensor:
        log_weight, mean, sd = self.modes(states)
        chosen = torch.arange(len(states)), log_weight.exp().multinomial(1)[:, 0]
        return torch.normal(mean[chosen], sd[chosen]).clamp(-1, 1)

    def unusual(self, actions: Tensor) -> float:
        """The share of the sample's probes at which the action is unlike the logged ones."""
        inward = actions.clamp(-0.9, 0.9)  # Gaussians thin out at a bound, even on uniform play
        own, near = (log_density(x, *self.at_probes) for x in (actions, inward))
        return float((own.maximum(near) < self.least).float().mean())
