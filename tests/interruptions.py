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
    accelerate = runner.script.Run.accelerate

    def spy(run, function, draw, **options):
        fast = accelerate(run, function, draw, **options)

        def update(**options):
            if run.progress.step + 1 == step:
                action(run.agent)
            return fast(**options)

        return update if function.__self__ is run.agent else fast

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner.script.Run, "accelerate", spy)
        yield


@contextmanager
def saving_every_fourth_update(runner):
    def save_if_due(run):
        if run.progress.step % 4 == 0:
            run.save()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner.script.Run, "save_if_due", save_if_due)
        yield


def cut_short(runner, step=7, **settings):
    with (
        saving_every_fourth_update(runner),
        before_update(runner, step, kill),
        pytest.raises(Killed),
    ):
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
