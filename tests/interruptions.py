"""Ways to stop a run at a chosen point."""

import time
from contextlib import contextmanager
from itertools import count

import pytest


class Killed(BaseException):
    pass


def kill(agent):
    raise Killed


@contextmanager
def before_update(runner, step, action):
    """Call `action(agent)` as update `step` begins."""
    steps = runner.script.Run.steps

    def spy(run):
        for current in steps(run):
            if current == step:
                action(run.agent)
            yield current

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner.script.Run, "steps", spy)
        yield


def cut_short(runner, step=7, **settings):
    with before_update(runner, step, kill), pytest.raises(Killed):
        runner.train(**settings)
    return runner.folders()[0]


def exit_code(runner, **settings):
    with pytest.raises(SystemExit) as stop:
        runner.train(**settings)
    return stop.value.code


@contextmanager
def before_call(owner, method, number, action):
    """Call `action(instance)` as the `number`th call of a method begins."""
    original, calls = getattr(owner, method), count(1)

    def spy(instance, *args):
        if next(calls) == number:
            action(instance)
        return original(instance, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, spy)
        yield


def wait_for(process, condition):
    deadline = time.monotonic() + 600
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)
