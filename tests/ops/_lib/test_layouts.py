"""Strides, offsets and sizes never change a result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_core_kernels
from ops.helpers import BF16, DEVICE, HEADS, OPS, arguments, as_tuple, assert_identical, check, every_op, randn, results

LAYOUTS = ["dense", "reversed", "every other", "padded rows", "padded planes"]


def laid_out(tensor, layout):
    """The same values with other strides. The gaps hold NaN, or a wrong label."""
    if tensor.dim() == 0 or layout == "dense":
        return tensor
    source = tensor.detach()
    filler = float("nan") if tensor.is_floating_point() else 10**6
    if layout == "reversed":
        order = list(reversed(range(tensor.dim())))
        view = source.permute(order).contiguous().permute(order)
    elif layout == "every other":
        view = source.new_full((*source.shape, 2), filler)[..., 0]
    elif layout == "padded rows":
        view = source.new_full((*source.shape[:-1], source.shape[-1] + 128), filler)[..., 64 : 64 + source.shape[-1]]
    else:
        view = source.new_full((source.shape[0], 2, *source.shape[1:]), filler)[:, 0]
    return view.copy_(source.clone()).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize("op", [op for op in OPS if op not in HEADS])
@settings(max_examples=15)
@given(data=st.data(), rows=st.integers(1, 20), width=st.sampled_from([32, 64, 512]))
def test_strided_arguments_and_gradients_equal_their_contiguous_copies(op, data, rows, width):
    function, args = getattr(xpu_core_kernels, op), arguments(op, rows, width)
    grads = [torch.randn_like(each) for each in as_tuple(function(*args))]
    strided, strided_grads = ([laid_out(t, data.draw(st.sampled_from(LAYOUTS))) for t in ts] for ts in (args, grads))
    assert_identical(results(function, strided, grads=strided_grads), results(function, args, grads=grads))


@pytest.mark.parametrize("op", HEADS)
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strided_arguments_of_a_head(op, layout):
    """PyTorch's matrix products round differently for other strides."""
    check(op, *(laid_out(each, layout) for each in arguments(op, rows=37)))


@every_op
@settings(max_examples=15)
@given(rows=st.integers(1, 40), width=st.integers(1, 128), power=st.integers(-12, 4))
def test_any_shape_and_scale_matches_the_formula(op, rows, width, power):
    args = arguments(op, rows, width, BF16)
    args[0] = (args[0].detach() * 2.0**power).requires_grad_()
    check(op, *args)


@pytest.mark.parametrize("op", ["rms_norm", "layer_norm", "softmax", "swiglu"])
@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (2, 1, 3, 2, 64)])
def test_any_number_of_dimensions_also_in_a_slice_of_a_fused_projection(op, shape):
    args = arguments(op, dtype=BF16)
    matrices = [randn(*shape[:-1], 192, dtype=BF16)[..., :64] for each in args if each.dim() == 2]
    check(op, *matrices, *args[len(matrices) :])


@pytest.mark.parametrize("op", ["rms_norm", "swiglu"])
def test_an_unaligned_start_after_an_aligned_one(op):
    x, other = arguments(op, dtype=BF16)
    check(op, x, other)
    check(op, randn(x.numel() + 1, dtype=BF16)[1:].view(x.shape), other)


@every_op
def test_offsets_beyond_32_bits(op):
    """Only three rows of the 4 GiB are touched, so on the CPU hardly any of it becomes real memory."""
    args = arguments(op, rows=3, width=128, dtype=BF16)
    function = getattr(xpu_core_kernels, op)
    strides = (2**12, 2**8, 2**30, 1) if op == "rope" else (2**30, 1)
    far = torch.empty_strided(args[0].shape, strides, dtype=BF16, device=DEVICE).copy_(args[0].detach())
    assert_identical(results(function, [far.requires_grad_(), *args[1:]]), results(function, args))


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["rms_norm", "softmax", "swiglu", "cross_entropy"])
def test_more_than_two_billion_elements(op):
    small = arguments(op, rows=8, width=4096, dtype=BF16)
    copies = 2**31 // small[0].numel() + 1
    large = [
        each.detach().repeat(copies, *[1] * (each.dim() - 1)).requires_grad_(each.requires_grad)
        if len(each) == 8
        else each
        for each in small
    ]
    ends = []
    for args in (small, large):
        output = getattr(xpu_core_kernels, op)(*args, **({"reduction": "none"} if op == "cross_entropy" else {}))
        ends.append([output[-8:].clone(), torch.autograd.grad(output, args[0], output.detach())[0][-8:].clone()])
    assert_identical(*ends)
