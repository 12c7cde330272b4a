"""A call that is like an earlier one skips checks and planning, and nothing else does."""

import contextlib
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import xpu_core
import xpu_core_kernels
from ops.helpers import BF16, DEVICE, HEADS, OPS, arguments, assert_identical, check, randn, results
from xpu_core_kernels import InputError, InputTypeError, fused_add_rms_norm, layer_norm, rms_norm, softmax
from xpu_core_kernels._lib.device import Device, device_of


def warm(function, *args):
    device_of(args[0]).shortcuts.clear()
    return results(function, args)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("op", [op for op in OPS if op not in HEADS])
def test_a_second_call_plans_nothing_and_gives_the_same_as_a_first(op, mode, monkeypatch):
    def run(*args):
        if mode is contextlib.nullcontext:
            return results(getattr(xpu_core_kernels, op), args)
        with mode():
            return getattr(xpu_core_kernels, op)(*args)

    earlier, args = arguments(op), arguments(op)
    device_of(args[0]).shortcuts.clear()
    expected = run(*args)
    device_of(args[0]).shortcuts.clear()
    run(*earlier)
    planned, launch = [], Device.launch
    monkeypatch.setattr(Device, "launch", lambda *given: (planned.append(given[1].__name__), launch(*given)))
    assert_identical(run(*args), expected)
    assert set(planned) <= {"gated_norm_backward"}  # PyTorch adds up its partial sums


CHANGES = {
    "dtype": lambda x, w: (x.detach().to(BF16).requires_grad_(), w),
    "weight's dtype": lambda x, w: (x, w.detach().to(BF16).requires_grad_()),
    "strides": lambda x, w: (randn(6, 128, grad=False)[:, :64].requires_grad_(), w),
    "columns apart": lambda x, w: (x, randn(128, grad=False)[::2].requires_grad_()),
    "address": lambda x, w: (randn(385, grad=False)[1:].view(6, 64).requires_grad_(), w),
    "frozen": lambda x, w: (x, w.detach()),
    "no weight": lambda x, w: (x, None),
    "negated view": lambda x, w: (x.detach()._neg_view(), w),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_inputs_of_the_same_shape_get_their_own(change):
    warm(rms_norm, *arguments("rms_norm"))
    for _ in range(2):
        check("rms_norm", *CHANGES[change](*arguments("rms_norm")))


def test_so_do_other_options_and_another_absent_tensor():
    x, weight = arguments("rms_norm")
    warm(layer_norm, x, weight, None)
    check("layer_norm", x, None, weight)
    check("layer_norm", x, weight, None, eps=0.5)


def test_one_tensor_as_two_arguments_is_not_remembered_as_one():
    x, residual, weight = arguments("fused_add_rms_norm")
    warm(fused_add_rms_norm, x, x, weight)
    check("fused_add_rms_norm", x, residual, weight)


def test_autocast_is_noticed():
    logits, target = arguments("cross_entropy", dtype=BF16)
    warm(xpu_core_kernels.cross_entropy, logits, target)
    check("cross_entropy", logits, target, context=lambda: torch.autocast(DEVICE, BF16))


def test_bad_input_is_still_refused():
    x, weight = arguments("rms_norm")
    warm(rms_norm, x, weight)
    with pytest.raises(InputError, match="shape"):
        rms_norm(x, randn(63))
    with pytest.raises(InputError, match="meta"):
        rms_norm(x, weight.to("meta"))
    with pytest.raises(InputTypeError, match="sparse"):
        rms_norm(x.to_sparse(), weight)
    with pytest.raises(InputTypeError, match="list"):
        rms_norm(x, weight, [1e-6])


def test_a_dispatch_mode_still_sees_the_operator():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    x, seen = randn(6, 64), []
    warm(softmax, x)
    with Seen():
        results(softmax, [x])
    assert [name.split(".")[1] for name in seen if name.startswith("xpu_core")] == ["softmax", "softmax_backward"]


def test_a_checkpoint_may_take_it_in_one_of_its_two_runs():
    x, weight = arguments("rms_norm")
    expected = warm(rms_norm, x, weight)
    assert_identical(warm(lambda *args: checkpoint(rms_norm, *args, use_reentrant=False), x, weight), expected)


def test_it_keeps_no_tensor_alive():
    args = arguments("cross_entropy")
    alive = [weakref.ref(each) for each in (*args, *warm(xpu_core_kernels.cross_entropy, *args))]
    del args
    assert [each() for each in alive] == [None] * 4


@pytest.mark.skipif(DEVICE != "cpu", reason="builds for a target")
def test_another_runtime_builds_its_own_kernels():
    x = randn(6, 64)
    warm(softmax, x)
    with xpu_core.activate(device="cpu", target="bmg", build_only=True) as runtime:
        softmax(x)
    assert [kernel.name for kernel in runtime.report().kernels] == ["softmax_forward"]
