import copy
import gc
import io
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


@pytest.fixture
def emulated():
    with xpu_core.activate(target="pvc", emulate_xpu=True) as runtime:
        yield runtime


def test_a_program_finds_the_target_with_its_properties(emulated):
    assert (torch.xpu.is_available(), torch.xpu.device_count(), torch.xpu.current_device()) == (True, 1, 0)
    assert torch.accelerator.current_accelerator().type == "xpu"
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
    "use",
    [
        lambda host, there: host + there,
        lambda host, there: torch.cat([there.sin(), 2 * host]),
        lambda host, there: torch.nn.Linear(8, 8)(there),
        lambda host, there: torch.add(there, there, out=host),
        lambda host, there: there.numpy(),
        lambda host, there: add[(1,)](host, there, there, 8, 8),
    ],
)
def test_what_a_gpu_refuses_is_refused(emulated, use):
    with pytest.raises((RuntimeError, TypeError), match="xpu:0"):
        use(torch.ones(8), torch.ones(8, device="xpu"))


def test_what_a_gpu_takes_from_the_host_is_taken(emulated):
    host, there = torch.arange(8.0), torch.zeros(8, device="xpu")
    there.copy_(host).mul_(host.max())
    there[torch.tensor([0])] = there.view_as(host)[host == 1]
    add[(1,)](host.pin_memory(), there, there, 8, 8)
    assert there.cpu().numpy().tolist() == [7, 8, 16, 24, 32, 40, 48, 56]


def test_memory_is_that_of_the_gpus_tensors(emulated):
    gc.collect()
    before = torch.xpu.memory_allocated()
    tensors = [*torch.ones(2, 128, device="xpu"), torch.ones(64)]
    assert torch.xpu.memory_allocated() - before == 2 * tensors[0].nbytes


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
    for module, double in ((plain, lambda y: 2 * y), (model, Double.apply)):
        hidden = checkpoint(module, x.to(module.weight.device), use_reentrant=False)
        xpu_core_kernels.softmax(double(hidden))[:, 0].sum().backward()
        torch.optim.AdamW(module.parameters()).step()
    assert (model.weight.grad.device, plain.weight.grad.device.type) == (XPU, "cpu")
    torch.testing.assert_close(model.weight.cpu(), plain.weight)
    assert {kernel.target for kernel in emulated.report().kernels} == {"pvc"}


def test_a_compiled_function_may_name_the_device(emulated):
    def function(x):
        return (x + torch.ones(8, device="xpu") + 0 * torch.randperm(8, device=XPU)).sin().to(XPU)

    x = torch.randn(8, device="xpu", requires_grad=True)
    result = torch.compile(function, fullgraph=True)(x)
    result.sum().backward()
    assert result.device == x.grad.device == XPU
    torch.testing.assert_close(x.grad, (x + 1).cos())
    assert {kernel.origin for kernel in emulated.report().kernels} == {"inductor"}


def test_autocast_generators_events_files_and_threads(emulated):
    x = torch.randn(4, 4, device="xpu", generator=torch.Generator("xpu").manual_seed(1))
    with torch.autocast("xpu", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
    assert (x @ x).dtype == torch.float32
    start, end = torch.xpu.Event(enable_timing=True), torch.xpu.Event(enable_timing=True)
    start.record()
    with torch.xpu.device(0), torch.xpu.stream(torch.xpu.Stream()):
        torch.save(x, file := io.BytesIO())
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
        lambda: torch.xpu.max_memory_allocated(),
        lambda: torch.xpu.XPUGraph(),
    ],
)
def test_what_is_not_emulated_says_so(emulated, use):
    with pytest.raises(MissingComponentError, match="emulate_xpu"):
        use()


def test_closing_leaves_pytorch_as_it_was():
    before = dict(vars(torch.xpu)), dict(vars(torch.accelerator)), torch.Generator
    with xpu_core.activate(target="pvc", emulate_xpu=True):
        x = torch.ones(1, device="xpu")
        with pytest.raises(ConfigError, match="cannot be turned off"):
            xpu_core.activate(emulate_xpu=False)
    assert (vars(torch.xpu), vars(torch.accelerator), torch.Generator) == before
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
