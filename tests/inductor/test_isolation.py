"""Outside our backend, Inductor is as it was; and no cache serves what was made under other settings."""

import signal
import threading

import pytest
import torch
import triton
from torch._dynamo.utils import counters
from torch._inductor import async_compile, config
from torch._inductor.codegen import triton as triton_codegen
from torch._inductor.runtime import hints, triton_heuristics
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import xpu_core
from inductor.helpers import Launches, ours, python, wave
from xpu_core_kernels import Softmax, softmax


def state():
    owners = [async_compile.AsyncCompile, hints.DeviceProperties, torch._TorchCompileInductorWrapper]
    owners += [triton_heuristics, triton_heuristics.CachingAutotuner, triton_codegen, torch.utils._triton]
    names = [{name: id(value) for name, value in vars(owner).items() if name[:10] != "__warningr"} for owner in owners]
    settings = [config.get_config_copy(), torch.compiler.config.get_config_copy()]
    return names, settings, dict(triton.backends.backends), torch.utils._triton.has_triton(), xpu_core.active()


@pytest.fixture
def stock_graphs(monkeypatch):
    """The graphs that reach Inductor with its own settings. They run eagerly, which saves a C++ build."""
    from torch._inductor import compile_fx

    graphs, real = [], compile_fx.compile_fx

    def spy(graph, inputs, inner_compile=None, config_patches=None, **kwargs):
        if inner_compile is not None:
            return real(graph, inputs, inner_compile=inner_compile, config_patches=config_patches, **kwargs)
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(compile_fx, "compile_fx", spy)
    return graphs


def test_nothing_is_left_changed():
    before, x = state(), torch.randn(50, requires_grad=True)
    ours(wave)(x).sum().backward()
    assert state() == before
    with xpu_core.activate(device="cpu"):
        outer = state()
        assert outer[1] == before[1]
        with xpu_core.activate(policy="spill"):
            torch.compile(wave)(x).sum().backward()
        assert state() == outer
    assert state() == before


def test_nothing_is_left_changed_by_a_failed_build():
    class Refusing:
        @xpu_core.hookimpl
        def xpu_launch(self):
            raise xpu_core.LaunchError("not today")

    before = state()
    with xpu_core.activate(device="cpu", plugins=[Refusing()]), pytest.raises(Exception, match="not today"):
        ours(wave)(torch.randn(50))
    assert state() == before


def test_the_cpp_backend_works_after_ours():
    x = torch.randn(50)
    _, (code,) = run_and_get_code(ours(wave), x)
    assert "triton_poi" in code
    assert "grf" not in code.lower()
    result, (code,) = run_and_get_code(torch.compile(wave, options={"cpp.vec_isa_ok": False}), x)
    assert "cpp_fused" in code
    assert_close(result, wave(x))


def test_plain_compile_follows_the_activation(stock_graphs):
    compiled, x = torch.compile(wave), torch.randn(50)
    counters.clear()
    compiled(x)
    for _ in range(2):
        seen = Launches()
        with xpu_core.activate(device="cpu", plugins=[seen]) as runtime:
            assert_close(compiled(x), wave(x))
        compiled(x)
        assert (seen.named("triton"), len(runtime.report().kernels)) == (1, 1)
    assert (len(stock_graphs), counters["stats"]["unique_graphs"]) == (1, 2)


def test_plain_compile_is_stock_with_the_plugin_off(stock_graphs):
    with xpu_core.activate(device="cpu", disable_plugins=["inductor"]) as runtime:
        torch.compile(wave)(torch.randn(50))
        assert (len(stock_graphs), len(runtime.report().kernels)) == (1, 0)
        ours(wave)(torch.randn(50))
        assert (len(stock_graphs), len(runtime.report().kernels)) == (1, 1)


def test_equal_activations_share_one_compilation(no_cpp):
    compiled, x = ours(wave), torch.randn(50)
    counters.clear()
    for _ in range(12):
        with xpu_core.activate(device="cpu") as runtime:
            compiled(x)
        assert len(runtime.report().kernels) == 1
    assert counters["stats"]["unique_graphs"] == 1


def test_caches_hit_under_the_same_settings_only(no_cpp, monkeypatch):
    x = torch.randn(51)

    def run(**settings):
        counters.clear()
        with xpu_core.activate(device="cpu", **settings) as runtime:
            assert_close(ours(wave)(x), wave(x))
        (kernel,) = runtime.report().kernels
        return kernel.target, kernel.decided_by, bool(counters["inductor"]["fxgraph_cache_miss"])

    assert run() == ("cpu", "none", True)
    assert run(target="pvc") == ("pvc", "fit", True)
    assert run(target="dg2") == ("dg2", "fit", True)
    assert run(target="pvc", policy="spill") == ("pvc", "spill", True)
    torch.compiler.reset()
    assert run(target="pvc") == ("pvc", "fit", False)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    with monkeypatch.context() as patch:
        patch.setattr("xpu_core._runtime.runtime.triton_code", lambda: "another Triton")
        assert run(target="pvc") == ("pvc", "fit", True)


def test_activation_imports_no_torch_and_still_routes_it():
    script = """
import sys, xpu_core
with xpu_core.activate(device="cpu") as runtime:
    assert "torch" not in sys.modules
    import torch
    assert "torch._dynamo" not in sys.modules
    assert torch.compile(lambda x: x * 3 + 1)(torch.ones(9)).tolist() == [4] * 9
assert not [finder for finder in [*sys.meta_path, torch.__loader__] if "xpu_core_inductor" in repr(finder)]
print(*(kernel.origin for kernel in runtime.report().kernels))
"""
    done = python("-c", script, CXX="/no/compiler")
    assert (done.stdout, done.stderr) == ("inductor\n", "")


@pytest.mark.parametrize(("owner", "name"), [(triton_heuristics, "cached_autotune"), (triton_codegen, "async_compile")])
def test_a_torch_that_does_not_fit_is_named(owner, name, monkeypatch):
    before = state()
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        with pytest.raises(Exception, match=rf"does not fit torch .*: it has no {owner.__name__}\.{name}"):
            ours(wave)(torch.randn(50))
    assert state() == before


def test_a_first_activation_with_the_same_settings_keeps_the_graph(no_cpp):
    """The fused ops activate xpu-core when they first run, which may be inside a compiled graph."""
    compiled, x = ours(wave), torch.randn(50)
    counters.clear()
    compiled(x)
    runtime = xpu_core.ensure_active("cpu")
    with runtime:
        compiled(x)
    assert (counters["stats"]["unique_graphs"], len(runtime.report().kernels)) == (1, 1)


def test_ctrl_c_during_a_build_leaves_a_working_process(no_cpp, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    class Interrupting:
        @xpu_core.hookimpl
        def xpu_select_grf(self):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before, x = state(), torch.randn(52)
    with xpu_core.activate(device="cpu", target="pvc", plugins=[Interrupting()]), pytest.raises(KeyboardInterrupt):
        ours(wave)(x)
    assert state() == before
    assert_close(ours(wave)(x), wave(x))


@pytest.mark.parametrize("backend", ["inductor", "xpu_core"])
def test_a_graph_over_fused_ops_is_compiled_once_and_by_us_with_no_activation(stock_graphs, backend):
    compiled, x = torch.compile(lambda x: wave(softmax(x)), backend=backend, fullgraph=True), torch.randn(3, 50)
    counters.clear()
    for _ in range(3):
        assert_close(compiled(x), wave(x.softmax(-1)))
    with xpu_core.active() as runtime:
        assert {kernel.origin for kernel in runtime.report().kernels} == {"inductor", "user"}
    assert (len(stock_graphs), counters["stats"]["unique_graphs"]) == (0, 1)


def test_a_fused_op_that_activates_makes_no_earlier_graph_compile_again(stock_graphs):
    compiled, x = torch.compile(wave), torch.randn(3, 50)
    counters.clear()
    compiled(softmax(compiled(x)))
    with xpu_core.active():
        assert counters["stats"]["unique_graphs"] == 1
        with xpu_core.activate() as runtime:
            compiled(x)
    assert (len(stock_graphs), len(runtime.report().kernels)) == (1, 1)


@pytest.mark.parametrize("strict", [False, True])
def test_exporting_a_fused_op_activates_nothing(strict):
    if strict and torch.__version__ < "2.10":
        pytest.skip("a strict export does not say that it is one")
    program = torch.export.export(Softmax(), (torch.randn(3, 50),), strict=strict)
    assert ("xpu_core_kernels" in str(program.graph), xpu_core.active()) == (True, None)
