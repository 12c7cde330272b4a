"""The bytes that tensors take and keep, on the emulated GPU and on a real one."""

import copy
import gc

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

MIB = 1 << 20


@pytest.fixture
def used(gpu):
    """Gives the MiB that are allocated beyond those at the start of the test."""
    weight = torch.ones(8, 8, device=gpu, requires_grad=True)
    functional.linear(weight, weight, weight[0]).sum().backward()  # cuBLAS keeps workspaces from its first use
    del weight
    module = torch.get_device_module(gpu)
    gc.collect()
    module.empty_cache()
    module.reset_peak_memory_stats()
    start = module.memory_allocated()
    return lambda of=module.memory_allocated: (of() - start) / MIB


def mebibyte(gpu, dtype=torch.float32):
    return torch.ones(MIB // dtype.itemsize, device=gpu, dtype=dtype, requires_grad=True)


def test_a_storage_counts_once_until_its_last_view_is_gone(gpu, used):
    tensors = [*torch.ones(2, MIB // 8, device=gpu), torch.ones(MIB), torch.ones(1, device=gpu)]
    assert used() == 1 + 512 / MIB
    del tensors[1:]
    assert used() == 1
    tensors += [copy.deepcopy(tensors[0]), tensors[0].cpu()]
    assert used() == 2
    tensors.clear()
    assert used() == 0


def test_the_peak_stays_until_it_is_reset(gpu, used):
    module = torch.get_device_module(gpu)
    x = mebibyte(gpu).detach()
    x = x + x * 2
    assert (used(), used(module.max_memory_allocated)) == (1, 3)
    assert used(lambda: module.memory_stats()["allocated_bytes.all.peak"]) == 3
    module.reset_peak_memory_stats()
    assert used(module.max_memory_allocated) == 1


def test_a_storage_that_is_resized_counts_with_its_new_size(gpu, used):
    x, out = mebibyte(gpu).detach(), torch.empty(0, device=gpu)
    torch.neg(x, out=out)
    assert used() == 2
    x.untyped_storage().resize_(0)
    assert used() == 1
    x.untyped_storage().resize_(MIB)
    assert used() == 2


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        pytest.param(lambda x: x.sin().sin().sin(), 3, id="saved for backward"),
        pytest.param(lambda x: checkpoint(lambda y: y.sin().sin().sin(), x, use_reentrant=False), 1, id="checkpoint"),
        pytest.param(lambda x: offloaded(x), 1, id="offloaded"),
        pytest.param(lambda x: functional.dropout(x, 0.5), 1.25, id="dropout"),
        pytest.param(lambda x: functional.rms_norm(x.view(-1, 4096), [4096]), 1, id="rms_norm"),
        pytest.param(lambda x: attention(x, dropout_p=0.1), 1, id="attention with dropout"),
        pytest.param(lambda x: attention(x.half(), is_causal=True), 1, id="attention in float16"),
        pytest.param(lambda x: sdpa_kernel(SDPBackend.MATH)(attention)(x), 3 + 8, id="attention that is not fused"),
    ],
)
def test_what_a_forward_pass_keeps(gpu, used, function, kept):
    x = mebibyte(gpu)
    result = function(x)
    assert used() - 1 == pytest.approx(kept, abs=0.02)
    result.sum().backward()
    del result
    assert (used(), x.grad.device) == (2, gpu)


def offloaded(x):
    with torch.autograd.graph.save_on_cpu():
        return x.sin().sin().sin()


def attention(x, **options):
    return functional.scaled_dot_product_attention(*[x.view(1, 8, 512, 64)] * 3, **options)


def test_autocast_converts_a_weight_once(gpu, used):
    matrix = torch.ones(512, 512, device=gpu, requires_grad=True)
    x = torch.ones(1, 512, device=gpu, dtype=torch.float16, requires_grad=True)
    with torch.autocast(gpu.type):
        result = x @ matrix @ matrix @ matrix
    assert used() == pytest.approx(1.5, abs=0.02)
    del result
    assert used() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(("options", "temporary"), [({}, 4), ({"fused": True}, 0), ({"foreach": False}, 3)])
def test_what_adamw_takes(gpu, used, options, temporary):
    weights = [mebibyte(gpu) for _ in range(4)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(weights, **options).step()
    assert used(torch.get_device_module(gpu).max_memory_allocated) == pytest.approx(16 + temporary, abs=0.02)
