"""What the data's own policy does in a state, and which actions are unlike it."""

import torch
from torch import Tensor, nn

from support.ranking import BATCH, Sample, descend

MODES = 5  # Gaussians in the mixture, so that the room between two habits counts as empty
RARE = 0.02  # a mode's least weight in a state, below which it vouches for no action
UNUSUAL = 3.0  # standard deviations from the nearest mode, as a root mean square over the actions
MOST_UNUSUAL = 0.2  # share of the states, beyond which a policy has left the data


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
            log_weight, mean, sd = self.modes(sample.states[rows])
            errors = ((sample.actions[rows, None] - mean) / sd).square() / 2 + sd.log()
            loss = -(log_weight - errors.sum(-1)).logsumexp(1).mean()
            descend(adam, loss, 3e-3 * (1 - step / steps))
        self.network.requires_grad_(False)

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

    def unusual(self, states: Tensor, actions: Tensor) -> float:
        """The share of the states in which the action is far from every mode."""
        log_weight, mean, sd = self.modes(states)
        typical = (log_weight.exp()[..., None] * sd).sum(1).mean(0)  # [action]
        sd = sd.maximum(typical)  # or an action that sits at its bound would allow no change
        deviations = ((actions[:, None] - mean) / sd).square().mean(-1).sqrt()
        is_near = (deviations <= UNUSUAL) & (log_weight.exp() >= RARE)
        return 1 - float(is_near.any(1).float().mean())
