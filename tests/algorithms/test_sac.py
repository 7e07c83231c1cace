"""MOPO's and MOBA's updates against the same ones written with autograd and torch.optim."""

import copy

import moba
import mopo
import pytest
import torch
from helpers import paper_agent, random_arrays, sequences
from torch.distributions import Normal, TanhTransform, TransformedDistribution


def mlp(network, x, member=...):
    for layer in network.hidden:
        x = (x @ layer.weight[member].T + layer.bias[member]).relu()
    return x @ network.output.weight[member].T + network.output.bias[member]


def draw(outputs, noise):
    mean, log_std = outputs.chunk(2, dim=-1)
    normal = Normal(mean, log_std.clamp(-5, 2).exp())
    tanh = TanhTransform(cache_size=1)
    actions = tanh(mean + normal.scale * noise)
    return actions, TransformedDistribution(normal, tanh).log_prob(actions).sum(-1)


class Plain:
    """SAC on single steps.

    `pi` and `q` take the steps' states, or with `ahead=1` their next states.
    """

    def __init__(self, agent):
        self.agent = agent = copy.deepcopy(agent).requires_grad_(True)
        config = agent.config
        rates = {
            agent.critics: config.qf_lr,
            agent.actor: config.policy_lr,
            agent.temperature: config.temperature_lr,
        }
        self.optimizers = [
            torch.optim.Adam(network.parameters(), rate) for network, rate in rates.items()
        ]

    def load(self, batch):
        self.states, self.actions = (batch.states, batch.next_states), batch.actions
        self.rewards, self.terminals, self.valid = batch.rewards, batch.terminals, ...

    def pi(self, noise, ahead=0):
        return draw(mlp(self.agent.actor.mlp, self.states[ahead]), noise)

    def q(self, critics, actions, ahead=0):
        return torch.stack(
            [
                mlp(critics.stack, torch.cat([self.states[ahead], actions], -1), i)[:, 0]
                for i in (0, 1)
            ]
        )

    def update(self, batch, noise):
        self.load(batch)
        agent, noise = self.agent, noise[:, self.valid]
        online = getattr(agent.critics, "head", agent.critics)
        with torch.no_grad():
            temperature = agent.temperature.log.exp().clamp(max=1)
            actions, log_pi = self.pi(noise[0], ahead=1)
            value = (
                self.q(agent.target_critics, actions, ahead=1).min(0).values - temperature * log_pi
            )
            target = self.rewards + 0.99 * (1 - self.terminals) * value
        critic_loss = self.descend(
            0, sum((q - target).square().mean() for q in self.q(online, self.actions))
        )
        actions, log_pi = self.pi(noise[1])
        actor_loss = self.descend(
            1, (temperature * log_pi - self.q(online, actions).min(0).values).mean()
        )
        self.descend(2, -(agent.temperature.log * (log_pi.detach() - actions.shape[-1])).mean())
        for old, new in zip(agent.target_critics.parameters(), online.parameters(), strict=True):
            old.data = 0.995 * old.data + 0.005 * new.data
        return {"critic_loss": critic_loss, "actor_loss": actor_loss, "temperature": temperature}

    def descend(self, number, loss):
        self.optimizers[number].zero_grad()
        loss.backward()
        self.optimizers[number].step()
        return loss.detach()


class PlainRecurrent(Plain):
    """The same on the valid steps of windows, whose contexts come from nn.GRUCell's own forward."""

    def load(self, batch):
        self.batch, self.valid = batch, batch.valid.bool()
        self.states, self.actions = self.pair(batch.states), batch.actions[:, 1:][self.valid]
        self.rewards, self.terminals = batch.rewards[self.valid], batch.terminals[self.valid]
        self.critic_hidden = self.hidden(self.agent.critics.gru, 1)

    def pair(self, x):
        return x[:, :-1][self.valid], x[:, 1:][self.valid]

    def hidden(self, gru, which):
        states = [self.batch.hidden[:, which]]
        for inputs in torch.cat([self.batch.states, self.batch.actions], dim=-1).unbind(1):
            states.append(gru(inputs, states[-1]))
        return self.pair(torch.stack(states[1:], dim=1))

    def pi(self, noise, ahead=0):
        actor = self.agent.actor
        context = actor.head.context[0](self.hidden(actor.gru, 0)[ahead]).tanh()
        return draw(mlp(actor.head.mlp, torch.cat([context, self.states[ahead]], -1)), noise)

    def q(self, critics, actions, ahead=0):
        hidden, layer = self.critic_hidden[ahead], critics.stack.context[0]
        hidden = hidden if actions is self.actions else hidden.detach()
        contexts = [(hidden @ layer.weight[i].T + layer.bias[i]).tanh() for i in (0, 1)]
        inputs = [torch.cat([context, self.states[ahead], actions], -1) for context in contexts]
        return torch.stack([mlp(critics.stack, inputs[i], i)[:, 0] for i in (0, 1)])


@pytest.mark.parametrize(
    ("script", "reference"), [(mopo, Plain), (moba, PlainRecurrent)], ids=["mopo", "moba"]
)
@pytest.mark.parametrize("log_temperature", [-1, 0.5])
def test_five_updates(script, reference, log_temperature):
    arrays = sequences() if script is moba else random_arrays()
    agent = paper_agent(script, arrays, policy_lr=1e-2, qf_lr=2e-2, temperature_lr=3e-2)
    agent.temperature.log.fill_(log_temperature)
    if script is moba:
        agent.history.refresh_if_due(agent, 1)
    plain = reference(agent)
    for _ in range(5):
        batch, noise, _ = agent.draw()
        expected, logged = plain.update(batch, noise), agent.update(batch, noise, ())
        torch.testing.assert_close(
            {key: logged[key] for key in expected}, expected, rtol=1e-4, atol=1e-4
        )
    for name in "actor", "critics", "target_critics", "temperature":
        ours, expected = (getattr(holder, name).state_dict() for holder in (agent, plain.agent))
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-4)
