"""Makes the updates of several runs as one, by `torch.vmap` over all that their agents hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

TURN = 250  # updates that are made in one go; all that a run's loop does is at multiples of it
MAY_DIFFER = {"seed", "name", "env", "dataset", "checkpoints_path", "max_timesteps"}
Slot = tuple[dict[str, Any], str]  # where a tensor is kept


def slots(holders: list[dict[str, Any]]) -> list[Slot]:
    return [(holder, key) for holder in holders for key in holder if torch.is_tensor(holder[key])]


def tensors(places: list[Slot]) -> list[Tensor]:
    return [holder[key] for holder, key in places]


def stack(column: tuple[Tensor, ...]) -> Tensor:
    """In the largest one's layout. Shorter data is padded with rows that its run never draws."""
    largest = max(column, key=Tensor.numel)
    shape, strides = (len(column), *largest.shape), (largest.numel(), *largest.stride())
    stacked = largest.new_empty_strided(shape, strides).zero_()
    torch._foreach_copy_(parts(stacked, column), column)
    return stacked


def parts(stacked: Tensor, column: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Where each tensor lies in their stack."""
    return tuple(
        whole if whole.shape == own.shape else whole[tuple(map(slice, own.shape))]
        for whole, own in zip(stacked.unbind(), column, strict=True)
    )


class Member:
    """One run of the batch."""

    def __init__(self, script: Any, run: Any) -> None:
        self.agent = agent = run.agent
        self.fixed = slots([vars(agent.data), vars(agent.config)])
        self.state = slots(
            [x for part in agent.modules() for x in (part._parameters, part._buffers)]
        )
        self.options: list[dict[str, Any]] = []  # of the updates that it waits for
        self.metrics: dict[str, Tensor] = {}
        self.draw = graphed(script, self.draw_a_turn, run.device)
        settings = vars(run.config) | {
            key: bool(vars(run.config)[key]) for key in script.AS_TENSORS
        }
        self.kind = {key: value for key, value in settings.items() if key not in MAY_DIFFER}
        self.kind["data"] = [tensor.shape[1:] for tensor in tensors(self.fixed)]

    def draw_a_turn(self) -> list[Tensor]:
        draws = [self.agent.draw() for _ in range(TURN)]
        return [torch.stack(column) for column in zip(*draws, strict=True)]

    def ask(self, options: list[dict[str, Any]]) -> None:
        self.options = options
        self.draws = self.draw()


def graphed(script: Any, call: Callable, device: torch.device) -> Callable:
    return partial(next, script.cuda_graph(call)) if device.type == "cuda" else call


class BatchedUpdate:
    def __init__(self, script: Any) -> None:
        self.script = script
        self.members: list[Member] = []
        self.forms: dict[tuple, Callable] = {}

    def join(self, run: Any) -> Member:
        require, config = self.script.require, run.config
        require(not hasattr(run.agent, "model"), "only model-free scripts can be batched")
        periods = {key: x for key, x in vars(config).items() if key.endswith("_freq")}
        periods.pop("policy_freq", None)  # which sets an update's options, and reads nothing
        periods |= {"max_timesteps": config.max_timesteps, "step": run.step}
        periods["max_timesteps / keep_policies"] = config.max_timesteps / (
            config.keep_policies or 1
        )
        for key, period in periods.items():
            require(period % TURN == 0, f"{key} must be a multiple of {TURN} in a batched run")
        member = Member(self.script, run)
        first = self.members[0] if self.members else member
        unlike = [key for key, value in first.kind.items() if member.kind[key] != value]
        require(not unlike, f"batched runs must not differ in {', '.join(unlike)}")
        self.members.append(member)
        return member

    def waiting(self) -> int:
        return sum(bool(member.options) for member in self.members)

    def prepare(self, options: dict[str, Any]) -> Callable:
        """The first agent's update, traced with each of its tensors replaced by all the runs'."""
        first = self.members[0]
        places = first.fixed + first.state

        def update(held: list[Tensor], draws: list[Tensor]) -> dict[str, Tensor]:
            own = tensors(places)
            for (holder, key), tensor in zip(places, held, strict=True):
                holder[key] = tensor
            metrics = first.agent.update(*draws, **options)
            for (holder, key), tensor in zip(places, own, strict=True):
                holder[key] = tensor
            return metrics

        inputs = self.fixed + self.state, self.draws
        traced = make_fx(lambda a, b: torch.vmap(update)(a, b), tracing_mode="fake")(*inputs)
        config = first.agent.config
        updates = sum(member.agent.config.max_timesteps for member in self.members)
        is_long = updates >= self.script.COMPILE_FROM
        wanted = is_long if config.compile is None else config.compile
        if wanted:
            traced = self.script.compile_whole(traced, first.agent)
        return graphed(self.script, partial(traced, *inputs), first.agent.device)

    def make_updates(self) -> None:
        """A turn's updates. A run that has ended keeps its place, and is no longer read."""
        members = self.members
        asked, *others = (member.options for member in members if member.options)
        self.script.require(all(x == asked for x in others), "the runs ask for unlike updates")
        state = list(zip(*(tensors(member.state) for member in members), strict=True))
        draws = [torch.stack(x, dim=1) for x in zip(*(x.draws for x in members), strict=True)]
        if not self.forms:
            self.fixed = list(map(stack, zip(*(tensors(x.fixed) for x in members), strict=True)))
            self.state = list(map(stack, state))
            self.draws = [column[0].clone() for column in draws]
        for stacked, column in zip(self.state, state, strict=True):
            torch._foreach_copy_(parts(stacked, column), column)  # a resample may be new

        metrics: dict[str, Tensor] = {}
        for step, options in enumerate(asked):
            for current, by_step in zip(self.draws, draws, strict=True):
                current.copy_(by_step[step])
            if (key := tuple(options.items())) not in self.forms:
                self.forms[key] = self.prepare(options)
            metrics |= self.forms[key]()

        for stacked, column in zip(self.state, state, strict=True):
            torch._foreach_copy_(column, parts(stacked, column))
        for place, member in enumerate(members):
            member.metrics = {name: values[place] for name, values in metrics.items()}
            member.options = []
