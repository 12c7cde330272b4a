"""What all ops promise alike."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import xpu_core_kernels
from ops.helpers import (
    BF16,
    DEVICE,
    F16,
    F32,
    arguments,
    as_tuple,
    assert_identical,
    check,
    every_dtype,
    every_op,
    randn,
    results,
)


@every_op
@every_dtype
def test_matches_the_formula(op, dtype):
    check(op, *arguments(op, rows=37, dtype=dtype))


@every_op
@pytest.mark.parametrize(("inputs", "incoming"), [(200, 1), (12000, 1), (1, 15000), (0.01, 15000)])
def test_float16_near_its_limit_overflows_no_sooner_than_pytorch(op, inputs, incoming):
    """Large incoming gradients are what a loss scaler gives."""
    args = arguments(op, rows=37, dtype=F16)
    for each in args[: 2 if op in ("swiglu", "geglu", "fused_add_rms_norm", "gated_rms_norm", "rope") else 1]:
        each.detach().mul_(inputs)
    outputs = as_tuple(getattr(xpu_core_kernels, op)(*args))
    check(op, *args, grads=[randn(*each.shape, dtype=F16, grad=False).clamp(-4, 4) * incoming for each in outputs])


@every_op
@pytest.mark.parametrize("width", [1, 100, 255, 257, 1000])
def test_ragged_widths_reach_the_last_column(op, width):
    check(op, *arguments(op, rows=33, width=width))


@pytest.mark.parametrize("op", ["rms_norm", "fused_add_rms_norm", "layer_norm", "softmax", "cross_entropy", "swiglu"])
@pytest.mark.parametrize("width", [65537, 131072])
def test_rows_wider_than_any_block(op, width):
    check(op, *arguments(op, rows=2, width=width))


@pytest.mark.slow
@every_op
@every_dtype
@pytest.mark.parametrize("width", [768, 4096, 14336, 20001])
def test_model_widths(op, dtype, width):
    check(op, *arguments(op, rows=19, width=width, dtype=dtype))


@every_op
def test_no_rows(op):
    check(op, *arguments(op, rows=0))


@pytest.mark.parametrize("op", ["rms_norm", "fused_add_rms_norm", "layer_norm", "softmax", "geglu", "rope"])
def test_no_columns(op):
    check(op, *arguments(op, width=0))


@every_op
def test_any_mix_of_requires_grad(op):
    args = arguments(op, rows=37)
    floats = [each for each in args if each.is_floating_point()][: 2 if op in ("linear_kl_div", "linear_jsd") else None]
    for mix in itertools.product([False, True], repeat=len(floats)):
        for tensor, wanted in zip(floats, mix, strict=True):
            tensor.requires_grad_(wanted)
        check(op, *args)


@every_op
def test_autocast_gives_the_formulas_dtypes(op):
    args = arguments(op, rows=37)
    args[0] = args[0].detach().to(BF16).requires_grad_()
    check(op, *args, context=lambda: torch.autocast(DEVICE, BF16))


@every_op
def test_results_repeat_exactly(op):
    args = arguments(op, rows=300)
    function = getattr(xpu_core_kernels, op)
    assert_identical(results(function, args), results(function, args))


@every_op
def test_backward_twice_gives_double(op):
    args = arguments(op)
    loss = sum((each * each).sum() for each in as_tuple(getattr(xpu_core_kernels, op)(*args)))
    loss.backward(retain_graph=True)
    once = args[0].grad.clone()
    loss.backward()
    assert_identical(args[0].grad, 2 * once)


@every_op
def test_an_expanded_incoming_gradient(op):
    args = arguments(op, rows=37)
    outputs = as_tuple(getattr(xpu_core_kernels, op)(*args))
    expanded = [randn(*each.shape[-1:], grad=False).expand(each.shape) for each in outputs]
    check(op, *args, grads=expanded)


@every_op
def test_activation_checkpointing(op):
    args, function = arguments(op), getattr(xpu_core_kernels, op)
    assert_identical(results(lambda *a: checkpoint(function, *a, use_reentrant=False), args), results(function, args))


@every_op
def test_inference_mode(op):
    args, function = arguments(op), getattr(xpu_core_kernels, op)
    with torch.inference_mode():
        outputs = function(*args)
    assert_identical(outputs, function(*args))


@every_op
def test_meta_tensors_give_shapes_so_no_value_is_ever_read(op):
    args, function = arguments(op), getattr(xpu_core_kernels, op)
    meta = [each.detach().to("meta").requires_grad_(each.requires_grad) for each in args]
    for shaped, real in zip(results(function, meta), results(function, args), strict=True):
        assert (shaped.shape, shaped.dtype, shaped.is_meta) == (real.shape, real.dtype, True)


@every_op
def test_no_value_is_read_on_the_host(op):
    args, function = arguments(op), getattr(xpu_core_kernels, op)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        results(function, args)
    called = {event.name for event in profiler.events()}
    assert "aten::empty" in called
    assert not called & {"aten::item", "aten::_local_scalar_dense", "aten::nonzero"}


@pytest.mark.gpu
@every_op
def test_a_step_can_be_captured_in_a_graph_so_it_never_waits(op):
    gpu = torch.get_device_module(DEVICE)
    args, function = arguments(op), getattr(xpu_core_kernels, op)
    fresh = [each.detach().requires_grad_(each.requires_grad) for each in args]
    grads = [torch.randn_like(each.float()).to(each.dtype) for each in as_tuple(function(*args))]
    expected = results(function, args, grads=grads)
    graph = gpu.CUDAGraph() if DEVICE == "cuda" else gpu.XPUGraph()
    with gpu.graph(graph):
        captured = results(function, fresh, grads=grads)
    graph.replay()
    assert_identical(captured, expected)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "xpu_core_kernels":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@every_op
def test_opcheck_passes_for_the_forward_and_backward_operators(op):
    with _Recorder() as recorder:
        results(getattr(xpu_core_kernels, op), arguments(op))
    forward, backward = recorder.calls
    for (operator, args), differentiable in ((forward, True), (backward, False)):
        leaves = [
            each.detach().requires_grad_(differentiable and each.requires_grad) if torch.is_tensor(each) else each
            for each in args
        ]
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


@every_op
def test_compiles_to_one_graph_for_all_row_counts(op):
    torch.compiler.reset()
    function = getattr(xpu_core_kernels, op)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (6, 9):
            args = arguments(op, rows=rows)
            assert_identical(results(compiled, args), results(function, args))


@pytest.mark.slow
@every_op
def test_compiles_with_inductor(op):
    torch.compiler.reset()
    function, args = getattr(xpu_core_kernels, op), arguments(op, dtype=F32)
    torch.testing.assert_close(results(torch.compile(function, fullgraph=True), args), results(function, args))


@pytest.mark.gpu
def test_later_launches_follow_the_current_stream():
    gpu, x = torch.get_device_module(DEVICE), randn(6, 64, grad=False)
    expected, large = xpu_core_kernels.softmax(x), randn(4096, 4096, grad=False)
    late = torch.zeros_like(x)
    gpu.synchronize()
    with gpu.stream(gpu.Stream()):
        large @ large @ large  # On any other stream, the kernel would run before the copy.
        actual = xpu_core_kernels.softmax(late.copy_(x))
    gpu.synchronize()
    assert_identical(actual, expected)
