"""The device under test, and the one accuracy rule that every op is held to."""

import contextlib
import functools

import pytest
import torch

import xpu_core_kernels
from xpu_core_kernels._lib.public import FORMULAS

DEVICE = "cuda" if torch.cuda.is_available() else "xpu" if torch.xpu.is_available() else "cpu"
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
#: The ops of training that share one kind of arguments. The others have tests of their own.
OPS = sorted(FORMULAS.keys() - {"moe", "attention", "linear_4bit"})
HEADS = [op for op in OPS if op.startswith("linear_")]
every_dtype = pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=["fp32", "bf16", "fp16"])
every_op = pytest.mark.parametrize("op", OPS)


def randn(*shape, dtype=F32, grad=True, scale=1.0, mean=0.0):
    return (torch.randn(shape) * scale + mean).to(DEVICE, dtype).requires_grad_(grad)


def labels(*shape, classes, ignored=0.25):
    """Random labels, of which the first is never ignored."""
    target = torch.randint(classes, shape)
    dropped = torch.rand(shape) < ignored
    dropped.view(-1)[:1] = False
    return target.masked_fill(dropped, -100).to(DEVICE)


def arguments(op, rows=6, width=64, dtype=F32):
    """Typical positional arguments of `op`."""
    new = functools.partial(randn, dtype=dtype)
    if op == "rope":
        q, k = (new(2, rows, heads, width).detach().transpose(1, 2).requires_grad_() for heads in (3, 1))
        return [q, k, new(1, rows, width, grad=False), new(1, rows, width, grad=False)]
    if op == "cross_entropy":
        return [new(rows, width), labels(rows, classes=width)]
    if op in ("linear_cross_entropy", "linear_logprobs"):
        return [new(rows, 16), new(width, 16, scale=0.25), labels(rows, classes=width)]
    if op in ("linear_kl_div", "linear_jsd"):
        teacher = [new(rows, 24, grad=False), new(width, 24, scale=0.25, grad=False)]
        return [new(rows, 16), new(width, 16, scale=0.25), *teacher]
    matrices = 2 if op in ("fused_add_rms_norm", "gated_rms_norm", "geglu", "swiglu") else 1
    vectors = {"rms_norm": 1, "fused_add_rms_norm": 1, "gated_rms_norm": 1, "layer_norm": 2}.get(op, 0)
    return [new(rows, width) for _ in range(matrices)] + [new(width, mean=1.0) for _ in range(vectors)]


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_accurate(ours, pytorch, exact, what="result"):
    """Against float64, our worst error is at most twice PyTorch's, plus one unit of rounding.

    Where PyTorch gives an infinity or NaN, we give the same, or else float64's finite value within that bound.
    """
    assert (ours.shape, ours.dtype, ours.device) == (pytorch.shape, pytorch.dtype, pytorch.device), what
    if not ours.is_floating_point():
        assert_identical(ours, pytorch)
        return
    dtype, info = ours.dtype, torch.finfo(ours.dtype)
    ours, pytorch, exact = (each.detach().cpu().double() for each in (ours, pytorch, exact))
    finite = pytorch.isfinite() & exact.isfinite()
    own = (pytorch - exact)[finite].abs().max().item() if finite.any() else 0.0
    alike = (ours == pytorch) | (ours.isnan() & pytorch.isnan())
    assert alike[~exact.isfinite()].all(), f"{what}: infinities or NaNs differ from PyTorch's"
    # An exact value beyond the dtype's range rounds to an infinity, which has no error to measure.
    is_rounded = ours.isinf() & (ours == exact.to(dtype).double())
    overflowed = ~pytorch.isfinite() & ~alike
    # An entry that overflowed may be huge, so it gives the others no larger unit.
    for part, measured in ((finite, finite), (overflowed, finite | overflowed)):
        if (part & ~is_rounded).any():
            error = (ours - exact)[part & ~is_rounded].abs().max().item()
            unit = info.eps * max(exact[measured].abs().max().item(), info.tiny)
            assert error <= 2 * own + unit, f"{what}: error {error:.3g}, PyTorch's {own:.3g}, one unit {unit:.3g}"


def results(function, args, options=None, grads=None, context=contextlib.nullcontext):
    """Outputs, then the gradients of all arguments that require one. Default incoming gradients are seeded."""
    options = options or {}
    with context():
        outputs = as_tuple(function(*args, **options))
    if grads is None:
        generator = torch.Generator().manual_seed(1)
        # Multiples of 1/64 are the same in every dtype.
        draws = [(torch.randn(each.shape, generator=generator) * 64).round().clamp(-255, 255) / 64 for each in outputs]
        grads = [draw.to(each) for draw, each in zip(draws, outputs, strict=True)]
    pairs = [(each, grad.to(each)) for each, grad in zip(outputs, grads, strict=True) if each.requires_grad]
    leaves = [each for each in (*args, *options.values()) if torch.is_tensor(each) and each.requires_grad]
    if not leaves:
        return list(outputs)
    tracked, incoming = zip(*pairs, strict=True)
    return [*outputs, *torch.autograd.grad(tracked, leaves, incoming)]


def _widened(value):
    if torch.is_tensor(value) and value.is_floating_point():
        return value.detach().cpu().double().requires_grad_(value.requires_grad)
    return value.cpu() if torch.is_tensor(value) else value


def compare(ours, formula, args, options=None, grads=None, context=contextlib.nullcontext):
    """Hold the outputs and gradients of `ours` to the rule, and require that it leaves what it is given untouched."""
    options = options or {}
    given = [each for each in (*args, *options.values(), *(grads or ())) if torch.is_tensor(each)]
    before = [each.detach().clone() for each in given]
    exact = results(formula, [_widened(each) for each in args], {k: _widened(v) for k, v in options.items()}, grads)
    pytorch = results(formula, args, options, grads, context)
    actual = results(ours, args, options, grads, context)
    for index, triple in enumerate(zip(actual, pytorch, exact, strict=True)):
        assert_accurate(*triple, f"result {index}")
        assert triple[0].requires_grad == triple[1].requires_grad
    assert_identical([each.detach() for each in given], before)


def check(op, *args, grads=None, context=contextlib.nullcontext, **options):
    """`compare` the op called `op` with its formula."""
    compare(getattr(xpu_core_kernels, op), FORMULAS[op], args, options, grads, context)
