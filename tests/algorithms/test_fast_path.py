"""The compiled update and its CUDA graph do what the plain one does."""

import copy
import shutil
from types import SimpleNamespace

import graph_on_cpu
import pytest
import torch
from helpers import (
    SCRIPTS,
    assert_same_run,
    checkpoint,
    everything_on,
    harness,
    having,
    make_agent,
    needs_gpu,
    no_export,
    quick_for_one,
    random_arrays,
    result,
    untimed_metrics,
    write_hdf5,
)
from torch._dynamo.utils import counters


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def extras(script):
    """Settings that switch on the parts of the update that are off by default."""
    settings = having(script, critic_layer_norm=True, bootstrap=True, bootstrap_resample_freq=5)
    settings |= having(script, model_layer_norm=True, penalty_context="noisy")
    settings |= having(script, healthy_low=[], healthy_high=[])  # so that the model learns the ends
    if script.ALGORITHM.endswith("cql"):
        settings |= {"cql_lagrange": True, "cql_max_target_backup": True}
        settings |= {"backup_entropy": True} if script.ALGORITHM == "cql" else {}
    return settings


@quick_for_one
def test_the_update_is_one_graph(script, extras):
    eager = make_agent(script, random_arrays(), **extras)
    traced, graphs = copy.deepcopy(eager), []
    update = torch.compile(
        traced.update, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph
    )
    for _ in range(2):
        draws = eager.draw()
        expected = eager.update(*draws, **everything_on(eager))
        torch.testing.assert_close(update(*draws, **everything_on(eager)), expected)
    assert len(graphs) == 1


@no_export
def test_a_replayed_graph_gives_the_same_bits(runner, extras, tmp_path, monkeypatch):
    """Python runs once, and what it did is replayed on the same tensors, as on a GPU."""
    settings = extras | {"max_timesteps": 24} | having(runner.script, model_batch_size=4096)
    plain = runner.train(
        checkpoints_path=tmp_path / "plain",
        **settings,
        **having(runner.script, model_cache=tmp_path),
    )
    graphs, accelerate = [], runner.script.Run.accelerate

    def as_on_a_gpu(run, *arguments, **options):
        return accelerate(SimpleNamespace(config=run.config, on_gpu=True), *arguments, **options)

    def new_graph():
        graphs.append(graph_on_cpu.Graph())
        return graphs[-1]

    monkeypatch.setattr(runner.script.Run, "accelerate", as_on_a_gpu)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", new_graph)
    monkeypatch.setattr(torch.cuda, "graph", graph_on_cpu.Record)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    assert_same_run(runner.train(compile=True, **settings), plain)
    assert len(graphs) == {"td3_bc": 2, "cql": 1}.get(runner.script.SECTIONS[0], 3)


@pytest.fixture
def compiles(monkeypatch):
    """The options and the traced code of each graph, which then runs as it is."""
    found, compile_ = [], torch.compile

    def spy(function, options, **rest):
        def backend(graph, inputs):
            found.append((options, graph.code, [getattr(x, "shape", x) for x in inputs]))
            return graph

        torch.compiler.reset()
        return compile_(function, backend=backend, **rest)

    monkeypatch.setattr(torch, "compile", spy)
    return found


@harness
@no_export
def test_only_a_long_run_compiles_by_default_and_only_gcc_gets_its_flag(
    runner, compiles, monkeypatch
):
    monkeypatch.setattr(runner.script, "COMPILE_FROM", 3)
    runner.settings |= {"compile": "null", "policy_freq": 9}
    runner.train(max_timesteps=2)
    assert not compiles
    monkeypatch.setattr(shutil, "which", lambda name: name)
    for length, compiler in enumerate(["g++-12", "clang++"], 3):
        monkeypatch.setenv("CXX", compiler)
        runner.train(max_timesteps=length)
    assert ["-fno-dse" in str(options) for options, *_ in compiles] == [True, False]


@quick_for_one
@no_export
def test_other_coefficients_and_other_data_give_the_same_update(runner, arrays, compiles):
    runner.settings |= {"compile": True, "max_timesteps": 1} | having(runner.script, policy_freq=1)
    runner.train()
    first = compiles[-1]
    others = having(runner.script, discount=0.9, qf_lr=0.01, alpha=3, cql_alpha=2, penalty_coef=3)
    write_hdf5(runner.dataset, {key: column[:-7] for key, column in arrays.items()})
    runner.train(**others, **having(runner.script, leash=1, max_alpha=7))
    assert compiles[-1] is not first
    assert compiles[-1] == first


@harness
def test_a_gpu_that_is_present_and_unusable_stops_the_run(runner, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "cannot use device cuda; pass --device cpu" in runner.refuse(device="auto")


def test_a_gpu_needs_no_c_compiler_for_plain_products(script):
    """PyTorch reads the switch as it is imported."""
    source = script.SOURCE.decode()
    assert source.index('"TORCH_DISABLE_NATIVE_JIT", "1"') < source.index("import torch\n")


@harness
def test_without_a_compiler_it_says_so_and_runs_uncompiled(runner, monkeypatch, capsys, tmp_path):
    plain = runner.train(checkpoints_path=tmp_path / "plain")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_same_run(runner.train(compile=True), plain)
    assert capsys.readouterr().err.count("no C++ compiler") == 1


@harness
@no_export
def test_pytorch_2_11_compiles_nothing_for_a_cpu(runner, compiles, monkeypatch, capsys):
    """Its C++ loop fusion can move a weight's update ahead of the gradients that read it."""
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0+cu130"))
    runner.train(compile=True)
    assert not compiles
    assert capsys.readouterr().err.count("wrong gradients") == 1


@pytest.mark.slow
def test_compiled_equals_eager_and_a_new_seed_compiles_nothing(runner, tmp_path, extras):
    eager = runner.train(
        checkpoints_path=tmp_path / "eager", **extras, **having(runner.script, model_cache=tmp_path)
    )
    counters.clear()
    compiled = runner.train(compile=True, keep_policies=3, **extras)
    graphs = counters["stats"]["unique_graphs"]
    # With and without the update's delayed part; or the fit, the rollouts and the update.
    assert 1 <= graphs <= 3
    torch.testing.assert_close(
        checkpoint(compiled)["agent"], checkpoint(eager)["agent"], atol=1e-4, rtol=1e-3
    )
    logs = untimed_metrics(compiled), untimed_metrics(eager)
    torch.testing.assert_close(*logs, atol=1e-4, rtol=1e-3)
    runner.train(compile=True, seed=1, **extras)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "changes"),
    [*((name, {}) for name in SCRIPTS), ("td3_bc", {"critic_layer_norm": True})],
    indirect=["script"],
)
def test_compiled_gradients_are_the_eager_ones_in_bf16_at_full_width(runner, tmp_path, changes):
    """Small layers get other kernels. GCC 12 and 13 get the last case wrong without -fno-dse."""
    settings = {"precision": "bf16", "hidden_dim": 256, "batch_size": 256} | changes
    settings |= {"max_timesteps": 2} | having(
        runner.script, model_hidden_dim=200, gru_dim=128, context_dim=16
    )
    eager = checkpoint(runner.train(checkpoints_path=tmp_path / "eager", **settings))["agent"]
    compiled = checkpoint(runner.train(compile=True, **settings))["agent"]
    gradients = [key for key in eager if "adam.means" in key]  # Adam's first averages
    assert len(gradients) >= 12
    for key in gradients:
        assert (compiled[key] - eager[key]).norm() <= 0.2 * eager[key].norm() + 1e-6, key


@needs_gpu
@pytest.mark.gpu
@pytest.mark.slow
def test_graph_replay_equals_eager(runner, tmp_path, extras):
    """Equal weights need fresh rows and noise in each replay, and a bootstrap redraw that the graph
    sees."""
    settings = extras | {"device": "cuda"}
    eager = runner.train(
        checkpoints_path=tmp_path / "eager",
        **settings,
        **having(runner.script, model_cache=tmp_path),
    )
    replayed = runner.train(compile=True, **settings)
    torch.testing.assert_close(
        checkpoint(replayed)["agent"], checkpoint(eager)["agent"], atol=1e-4, rtol=1e-3
    )


@needs_gpu
@pytest.mark.gpu
@pytest.mark.slow
def test_a_gpu_run_continues_on_a_gpu_and_on_a_cpu(runner):
    settings = {"device": "cuda", "compile": True, "precision": "auto"} | having(
        runner.script, policy_lr_decay=False
    )
    whole, half = runner.train(max_timesteps=24, **settings), runner.train(**settings)
    continued = runner.train(load_model=half, **settings)
    torch.testing.assert_close(
        checkpoint(continued)["agent"], checkpoint(whole)["agent"], atol=1e-4, rtol=1e-3
    )
    assert result(runner.train(load_model=half))["steps"] == 24
