"""Bad input gets a typed error that says what is wrong and what to do."""

import pytest
import torch
from torch.autograd import forward_ad

import xpu_core
import xpu_core_kernels
from ops.helpers import BF16, DEVICE, OPS, arguments, as_tuple, every_op, randn
from xpu_core_kernels import InputError, InputTypeError, UnsupportedError


def call(op, changes=None, **options):
    args = arguments(op)
    for index, change in (changes or {}).items():
        args[index] = change(args[index])
    return getattr(xpu_core_kernels, op)(*args, **options)


@pytest.mark.parametrize("error", [InputError, InputTypeError, UnsupportedError])
def test_errors_share_the_cores_base(error):
    assert issubclass(error, xpu_core.XpuCoreError)


@every_op
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.Tensor.double, "torch.float64; convert it to float32"),
        (torch.Tensor.long, "torch.int64; convert it to float32"),
        (torch.Tensor.tolist, "is a list; pass a torch.Tensor"),
        (torch.Tensor.to_sparse, "pass a dense one"),
    ],
)
def test_wrong_types(op, change, message):
    with pytest.raises(InputTypeError, match=f"{op}: .*{message}"):
        call(op, {0: change})


@pytest.mark.parametrize("op", [op for op in OPS if op != "softmax"])
def test_every_further_argument_is_checked_for_device_and_shape(op):
    for index in range(1, len(arguments(op))):
        with pytest.raises(InputError, match=r"is on meta .* move them to one device"):
            call(op, {index: lambda each: each.to("meta")})
        with pytest.raises(InputError, match="shape"):
            call(op, {index: lambda each: each[..., 1:]})


@pytest.mark.parametrize(
    ("op", "options", "error", "message"),
    [
        ("rms_norm", {"casting_mode": "mistral"}, InputError, '"llama", "gemma" or "none"'),
        ("rms_norm", {"eps": torch.tensor(1e-6)}, InputTypeError, "eps is a Tensor; pass a Python number"),
        ("layer_norm", {"eps": None}, InputTypeError, "eps is a NoneType"),
        ("cross_entropy", {"reduction": "avg"}, InputError, '"mean", "sum" or "none"'),
        ("cross_entropy", {"label_smoothing": 1.5}, InputError, "from 0 to 1"),
        ("cross_entropy", {"softcap": 0.0}, InputError, "positive"),
        ("cross_entropy", {"ignore_index": 0.5}, InputTypeError, "pass an int"),
        ("cross_entropy", {"weight": torch.ones(3, device=DEVICE)}, InputError, r"shape \(64,\)"),
        ("cross_entropy", {"weight": randn(64)}, UnsupportedError, "pass it detached"),
        ("linear_cross_entropy", {"bias": randn(64, dtype=BF16)}, InputTypeError, "convert one, or use autocast"),
    ],
)
def test_wrong_options(op, options, error, message):
    with pytest.raises(error, match=message):
        call(op, **options)


def test_float_labels():
    with pytest.raises(InputTypeError, match="integer class indices"):
        call("linear_cross_entropy", {2: torch.Tensor.float})


def test_a_scalar_has_no_rows_to_normalise():
    with pytest.raises(InputError, match="no dimensions"):
        xpu_core_kernels.rms_norm(randn(), None)


def test_rope_names_its_layout():
    with pytest.raises(InputError, match=r"\(batch, heads, sequence, head size\)"):
        call("rope", {0: lambda q: q[0]})


@every_op
def test_second_derivatives(op):
    args = arguments(op)
    output = as_tuple(getattr(xpu_core_kernels, op)(*args))[0]
    with pytest.raises(UnsupportedError, match="first derivatives only"):
        torch.autograd.grad(output.sum(), args[0], create_graph=True)


def test_forward_mode_tangents_are_not_dropped():
    x = randn(4, 64, grad=False)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        xpu_core_kernels.softmax(forward_ad.make_dual(x, torch.ones_like(x)))
