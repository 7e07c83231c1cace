"""Calls that go straight to a compiled graph give what checked calls would, or are refused."""

import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import everything_on, harness, make_agent, quick_for_one, random_arrays


@pytest.fixture(autouse=True)
def graphs_run_as_traced(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch._inductor, "compile", lambda traced, example, options: traced)


@pytest.fixture
def fast(script):
    agent = make_agent(script, random_arrays())
    return lambda function: script.compile_whole(function, agent)


@quick_for_one
def test_replayed_updates_are_the_plain_ones(script):
    plain = make_agent(script, random_arrays())
    agent = copy.deepcopy(plain)
    update = script.compile_whole(agent.update, agent)
    for _ in range(5):
        draws = plain.draw()
        expected = plain.update(*draws, **everything_on(plain))
        torch.testing.assert_close(update(*draws, **everything_on(plain)), expected)
    torch.testing.assert_close(agent.state_dict(), plain.state_dict())


@harness
def test_few_calls_are_checked(script):
    checked = []
    compiled = torch.compile(lambda x: {"y": x + 1}, backend=script.inductor, options={"any": 1})
    call = script.replayed(lambda x: checked.append(int(x)) or compiled(x))
    assert [int(call(torch.tensor(i))["y"]) for i in range(250)] == list(range(1, 251))
    assert checked == [0, 1, 102, 203]


@harness
def test_options_shapes_and_numbers_have_graphs_of_their_own(fast):
    call = fast(lambda x, n, flip: {"y": (-x if flip else x).reshape(len(x)).sum() * n})
    for _ in range(4):
        for size, n, flip in (2, 1, False), (2, 1, True), (3, 1, False), (2, 5, False):
            assert call(torch.ones(size), n, flip=flip)["y"] == size * n * (-1 if flip else 1)


@harness
def test_a_change_in_place_is_seen_and_results_are_not_overwritten(fast):
    weight = torch.tensor(1.0)
    call = fast(lambda x: {"y": weight * x, "x": x, "weight": weight})
    results = []
    for i in range(5):
        weight.fill_(i)
        results.append(call(torch.tensor(10.0 + i)))
        assert results[-1]["weight"] == i
    assert [(x["x"], x["y"]) for x in results] == [(10 + i, i * (10 + i)) for i in range(5)]


@harness
@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_value_that_is_replaced_between_calls_stops_the_run(script, fast, kind):
    settings = SimpleNamespace(weight=kind(1.0))
    call = fast(lambda x: {"y": settings.weight * x})
    assert [call(torch.tensor(3.0))["y"] for _ in range(5)] == [3] * 5
    settings.weight = kind(2.0)
    with pytest.raises(script.Refusal, match="change that in place"):
        [call(torch.tensor(3.0)) for _ in range(101)]


@harness
@pytest.mark.parametrize("period", [2, 10, 100])
def test_a_value_that_changes_in_one_call_of_every_few_stops_the_run(script, fast, period):
    settings = SimpleNamespace(sync=False)
    call = fast(lambda x: {"y": -x if settings.sync else x + 1})
    x = torch.tensor(3.0)
    with pytest.raises(script.Refusal, match="change that in place"):
        for step in range(1, 101 * period + 1):
            settings.sync = step % period == 0
            call(x)


@harness
def test_an_update_that_replaces_its_state_is_refused_at_its_second_call(script, fast):
    def update(x):
        state.total = state.total + x
        return {"total": state.total}

    state = torch.nn.Module()
    state.total = torch.tensor(0.0)
    call = fast(update)
    call(torch.tensor(1.0))
    with pytest.raises(script.Refusal, match="change that in place"):
        call(torch.tensor(1.0))


@harness
def test_pytorchs_switch_for_debugging_still_works(fast, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    call = fast(lambda x: {"y": x.item()})
    assert [call(torch.tensor(i))["y"] for i in range(3)] == [0, 1, 2]
