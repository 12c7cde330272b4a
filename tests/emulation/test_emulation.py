import copy
import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import triton
from torch.utils.checkpoint import checkpoint

import xpu_core
import xpu_core_kernels
from support.kernels import add
from xpu_core import ConfigError, MissingComponentError

XPU = torch.device("xpu", 0)
#: From before any activation.
OLDER = torch.ones(8)


@pytest.fixture
def emulated():
    with xpu_core.activate(target="pvc", emulate_xpu=True) as runtime:
        yield runtime


def test_a_program_finds_the_target_with_its_properties(emulated):
    assert (torch.xpu.is_available(), torch.xpu.device_count(), torch.xpu.current_device()) == (True, 1, 0)
    assert (torch.accelerator.current_accelerator().type, torch.device(0)) == ("xpu", XPU)
    assert triton.runtime.driver.active.get_active_torch_device() == XPU
    properties = torch.xpu.get_device_properties(XPU)
    assert (properties.gpu_subslice_count, properties.gpu_eu_count, properties.total_memory) == (64, 512, 64 << 30)
    assert torch.xpu.get_device_capability()["has_subgroup_2d_block_io"]
    with xpu_core.activate(target="dg2"):
        assert "A770" in torch.xpu.get_device_name(0)
        assert not torch.xpu.get_device_properties().has_fp64
    assert "Max" in torch.xpu.get_device_name("xpu")


@pytest.mark.parametrize("name", ["pvc", "dg2", "arl-h", "lnl", "bmg", "ptl"])
def test_the_product_that_is_shown_is_one_of_the_target(name):
    assert xpu_core.describe_target(xpu_core.describe_product(name)[0]).name == name


def test_tensors_know_where_they_are(emulated):
    host, there = torch.ones(4), torch.ones(4, device="xpu")
    with torch.device("xpu"):
        by_default, named = torch.zeros(2), torch.zeros(2, device="cpu")
    on_xpu = [there, there[1:] * 2, host.xpu(), host.to(0), host.to(there), host.type_as(there), there.new_zeros(1)]
    on_xpu += [
        by_default,
        torch.zeros_like(host, device=XPU),
        copy.deepcopy(there),
        there.to(torch.int8),
        *there.max(0),
    ]
    on_host = [host, host + 1, named, there.cpu(), there.to("cpu"), torch.from_numpy(numpy.ones(2)), host.pin_memory()]
    assert [(x.device, x.is_xpu, x.is_cpu) for x in on_xpu] == [(XPU, True, False)] * len(on_xpu)
    assert [(x.device.type, x.is_xpu) for x in on_host] == [("cpu", False)] * len(on_host)
    assert torch.empty(1, device="meta").is_meta
    assert there.to("xpu") is there
    host.to("xpu").zero_(), there.cpu().zero_()
    assert host.all() & there.all()


@pytest.mark.parametrize(
    "tensors",
    [
        lambda host, there: (host, there, there),
        lambda host, there: (host, host, host),
        lambda host, there: (there, there, torch.from_numpy(numpy.ones(8, "float32"))),
        lambda host, there: (host[0], there, there),
        lambda host, there: (triton.reinterpret(host.int(), triton.language.float32), there, there),
        lambda host, there: (OLDER, there, there),
    ],
)
def test_a_kernel_is_refused_a_host_tensor(emulated, tensors):
    with pytest.raises(xpu_core.ArgumentError, match=r"Argument \w+ of kernel add: the tensor is on cpu"):
        add[(1,)](*tensors(torch.ones(8), torch.ones(8, device="xpu")), 8, 8)


def test_a_kernel_takes_pinned_memory(emulated):
    there = torch.ones(8, device="xpu")
    add[(1,)](torch.arange(8.0).pin_memory(), there, there, 8, 8)
    assert there.cpu().numpy().tolist() == [1, 2, 3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(2, dtype=torch.float64, device="xpu"),
        lambda: torch.tensor(numpy.ones(2), device="xpu"),
        lambda: torch.from_numpy(numpy.ones(2)).to("xpu"),
        lambda: torch.ones(2, device="xpu").double(),
        lambda: torch.ones(2, device="xpu").sum(dtype=torch.float64),
        lambda: torch.ones(2, dtype=torch.complex128, device="xpu"),
    ],
)
def test_float64_is_refused_where_the_chip_lacks_it(emulated, use):
    assert use().is_xpu
    with xpu_core.activate(target="dg2"), pytest.raises(RuntimeError, match=r"fp64.*A770"):
        use()


def test_float64_on_the_host_is_taken_beside_such_a_chip():
    with xpu_core.activate(target="dg2", emulate_xpu=True):
        host = torch.full((2,), 1.5, dtype=torch.float64)
        there = (host.to("xpu", torch.float32) * host.sum()).copy_(host)
        assert (repr(there), there.cpu().double().sum()) == ("tensor([1.5000, 1.5000], device='xpu:0')", 3)


def test_a_librarys_operator_takes_the_kernel_of_its_device(emulated):
    library = torch.library.Library("emulated", "DEF")
    for name, keys in {"both": "CPU XPU", "general": "CPU CompositeExplicitAutograd", "host": "CPU"}.items():
        library.define(f"{name}(Tensor x) -> Tensor")
        for key in keys.split():
            library.impl(name, lambda x, key=key: x + torch.full((1,), len(key) * (key != "CPU"), device=x.device), key)
    ops, host, there = torch.ops.emulated, torch.zeros(1), torch.zeros(1, device="xpu")
    found = [ops.both(there), ops.general(there), ops.both(host), torch.inference_mode()(ops.both.default)(there)]
    assert [(x.item(), x.device.type) for x in found] == [(3, "xpu"), (25, "xpu"), (0, "cpu"), (3, "xpu")]
    with pytest.raises(NotImplementedError, match="'XPU' backend"):
        ops.host(there)
    library._destroy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_has_the_gradient_of_its_own_dropout(emulated, dtype):
    query, key = torch.randn(2, 1, 2, 8, 8, device="xpu", dtype=dtype)
    value = torch.eye(8, device="xpu", dtype=dtype).repeat(1, 2, 1, 1).requires_grad_()
    mask = torch.ones(8, 8, dtype=torch.bool, device="xpu").tril()
    weights = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout_p=0.5)
    torch.rand(3)
    weights.backward(gradient := torch.randn_like(weights))
    assert 0 < weights.count_nonzero() < 2 * mask.sum()
    torch.testing.assert_close(value.grad, weights.mT @ gradient, atol=8 * torch.finfo(dtype).eps, rtol=0)


def test_a_product_may_have_a_wider_result(emulated):
    x = torch.full((2, 257), 1, device="xpu", dtype=torch.bfloat16)
    assert torch.mm(x, x.T, out_dtype=torch.float32).unique().tolist() == [257]


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = torch.empty(x.shape, device="xpu")
        add[(1,)](x, x, out, x.numel(), 128)
        return out

    @staticmethod
    def backward(ctx, gradient):
        assert gradient.device == XPU
        return Double.forward(ctx, gradient.contiguous())


def test_a_model_trains_with_kernels_in_both_directions(emulated):
    plain = torch.nn.Linear(8, 8)
    model, x = copy.deepcopy(plain).to("xpu"), torch.randn(4, 8)
    on_host, on_gpu = (
        (plain, lambda y: (2 * y).softmax(1)),
        (model, lambda y: xpu_core_kernels.softmax(Double.apply(y))),
    )
    for module, finish in (on_host, on_gpu):
        hidden = checkpoint(module, x.to(module.weight.device), use_reentrant=False)
        finish(hidden)[:, 0].sum().backward()
        torch.optim.AdamW(module.parameters()).step()
    assert (model.weight.grad.device, plain.weight.grad.device.type) == (XPU, "cpu")
    torch.testing.assert_close(model.weight.cpu(), plain.weight)
    assert {kernel.target for kernel in emulated.report().kernels} == {"pvc"}


def test_a_compiled_function_may_name_the_device(emulated):
    def function(x):
        return (x + torch.ones(8, device="xpu") + 0 * torch.randperm(8, device=XPU)).sin().to(XPU)

    x = torch.randn(8, device="xpu", requires_grad=True)
    compiled = torch.compile(function, fullgraph=True)
    compiled(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        result = compiled(x)
    result.sum().backward()
    assert result.device == x.grad.device == XPU
    torch.testing.assert_close(x.grad, (x + 1).cos())
    assert {kernel.origin for kernel in emulated.report().kernels} == {"inductor"}
    with pytest.raises(TypeError, match="xpu:0"):
        result.detach().numpy()


def test_compiled_code_follows_autocast_and_may_return_to_the_host(emulated):
    def function(x):
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ x
        return exact, x @ x, (x @ x).softmax(0), (2 * x).cpu()

    with torch.autocast("xpu", torch.float16):
        results = torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(2, 2, device="xpu"))
    assert [x.dtype.itemsize for x in results] == [4, 2, 4, 4]
    assert results[-1].numpy().sum() == 8


def test_a_model_can_be_exported(emulated):
    model, x = torch.nn.Linear(2, 2).to("xpu"), torch.ones(2, device="xpu")
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_autocast_generators_events_files_and_threads(emulated):
    x = torch.randn(4, 4, device="xpu", generator=torch.Generator("xpu").manual_seed(1))
    with torch.autocast("xpu", torch.float16):
        assert (x @ x).dtype == torch.float16
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16
    assert (x @ x).dtype == torch.float32
    start, end = torch.xpu.Event(enable_timing=True), torch.xpu.Event(enable_timing=True)
    start.record()
    with torch.xpu.device(0), torch.xpu.stream(torch.xpu.Stream()):
        torch.save(x, file := io.BytesIO())
    x.record_stream(torch.xpu.current_stream())
    end.record()
    torch.xpu.synchronize()
    assert start.elapsed_time(end) > 0
    for place in ("xpu", "cpu"):
        assert torch.load(io.BytesIO(file.getvalue()), map_location=place).device.type == place
    with ThreadPoolExecutor() as threads:
        assert threads.submit(lambda: torch.ones(1, device="xpu").device).result() == XPU


@pytest.mark.parametrize(
    "use",
    [
        lambda: torch.ones(1, device="xpu:1"),
        lambda: torch.xpu.set_device(1),
        lambda: torch.xpu.memory_snapshot(),
        lambda: torch.xpu.XPUGraph(),
    ],
)
def test_what_is_not_emulated_says_so(emulated, use):
    with pytest.raises(MissingComponentError, match="emulate_xpu"):
        use()


def test_closing_leaves_pytorch_as_it_was():
    def state():
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        kernels = torch._C._dispatch_dump("aten::mm")
        return dict(vars(torch.xpu)), dict(vars(torch.accelerator)), torch.Generator, modes, kernels, dict(os.environ)

    before = state()
    with xpu_core.activate(target="pvc", emulate_xpu=True):
        x = torch.ones(1, device="xpu")
        with pytest.raises(ConfigError, match="cannot be turned off"):
            xpu_core.activate(emulate_xpu=False)
    assert state() == before
    assert x.is_cpu


def test_it_is_refused_without_a_target_and_beside_a_stand_in_for_a_real_gpu(monkeypatch):
    with pytest.raises(ConfigError, match="Name a target"):
        xpu_core.activate(emulate_xpu=True)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    with pytest.raises(ConfigError, match="real Intel GPU"):
        xpu_core.activate(target="pvc", emulate_xpu=True)


def test_without_the_plugin_the_error_says_what_to_install():
    with pytest.raises(MissingComponentError, match=r"pip install|disable_plugins"):
        xpu_core.activate(target="pvc", emulate_xpu=True, disable_plugins=["cpu"])
