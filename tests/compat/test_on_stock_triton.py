"""What newer Tritons add, on real stock Triton with the stand-in for Intel's backend. run.py sets that up."""

import dataclasses
import struct

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import xpu_core

X = torch.zeros(32, 64)


@triton.jit
def halves(x, half: tl.float16, brain: tl.bfloat16, flag):
    tl.store(x, tl.where(flag, half.to(tl.float32), brain.to(tl.float32)))


@triton.jit
def copy_block(source, group):
    group[0].store([0, group[1]], source.load([0, 0]))


def test_scratch_pointers_and_local_memory_are_hidden_and_half_scalars_are_two_bytes(recorder):
    halves[(1,)](X, 1.5, 1.5, True)
    params = recorder.builds[0].program.params
    assert [(param.type, param.size_bytes) for param in params[4:]] == [("null", 8), ("null", 8), ("local", 64)]
    assert recorder.launches[0][1][1:] == [b"\x00\x3e", b"\xc0\x3f", b"\x01"]


@triton.jit
def square(x):
    place = x + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(place, tl.dot(tl.load(place), tl.load(place)))


def test_the_modes_of_a_kernel_with_no_product_share_their_spirv(recorder):
    for mode in ("small", "large"):
        halves[(1,)](X, 1.5, 1.5, True, grf_mode=mode)
    assert [build.registers for build in recorder.builds] == [128, 256]
    assert len({build.program.spirv for build in recorder.builds}) == 1


def test_each_mode_of_a_product_gets_its_own_spirv_in_the_numeric_dialect(recorder):
    for mode in ("small", "large", "auto", 512):
        square[(1,)](X, grf_mode=mode)
    seen = [xpu_core.read_spirv(build.program.spirv).extensions[0] for build in recorder.builds]
    assert seen == ["grf_mode 128", "grf_mode 256", "grf_mode auto", "grf_mode 256"]  # this backend has no 512
    assert recorder.builds[-1].registers == 512


def test_the_backend_finds_the_capabilities_under_their_new_names(recorder):
    seen = halves[(1,)](X, 1.5, 1.5, True).metadata.seen
    features = dict.fromkeys(("has_2d_block_io", "has_bfloat16_conversion", "has_f8_conversions"), True)
    assert seen == features | {"driver_version": "1.14.37020+0", "chip": "cri"}


@triton.jit
def root(x):
    tl.store(x, tl.sqrt_rn(tl.load(x)))


@pytest.mark.parametrize(("version", "flags"), [("", "-cl-fp32-correctly-rounded-divide-sqrt"), ("1.15.39122", "")])
def test_the_flags_that_the_backend_wants_for_this_driver_reach_the_compiler(recorder, version, flags):
    target = dataclasses.replace(recorder.device.target, driver_version=version)
    recorder.device = dataclasses.replace(recorder.device, target=target)
    with xpu_core.activate():
        kernel = root[(1,)](X, grf_mode=256)
    assert recorder.builds[0].program.build_flags == flags
    assert kernel.metadata.build_flags.split() == [*flags.split(), "-cl-intel-256-GRF-per-thread"]


def test_descriptors_expand_to_the_parameters_that_tritons_own_pass_makes(recorder):
    source, target = TensorDescriptor(X, [30, 60], [64, 1], [8, 16], "nan"), TensorDescriptor.from_tensor(X, [8, 16])
    copy_block[(1,)](source, (target, 48))
    xpu_core.bind(copy_block, source, (target, 48))((1,), source, (target, 48))

    def expected(shape, nan):
        flags = bytes([nan, 0][: 1 + hasattr(source, "round_f32_to_tf32")])
        return struct.pack("<Q4q", X.data_ptr(), *shape, 64, 1) + flags + struct.pack("<2i2q", *shape, 64, 1)

    everything = expected((30, 60), True) + expected((32, 64), False) + struct.pack("<i", 48)
    assert [b"".join(values) for _, values in recorder.launches] == [everything] * 2
    assert [param.type for param in recorder.builds[0].program.params if param.hidden] == ["null", "null", "local"]


def test_a_bound_kernel_refuses_a_descriptor_of_other_blocks(recorder):
    small, large = (TensorDescriptor.from_tensor(X, [8, width]) for width in (16, 32))
    with pytest.raises(xpu_core.ArgumentError, match=r"source that has blocks of \[8, 16\]"):
        xpu_core.bind(copy_block, small, (small, 48))((1,), large, (small, 48))
