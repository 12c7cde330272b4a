"""The ways in which callers launch a compiled kernel, on any Triton."""

import struct

import pytest
import torch
import triton
import triton.language as tl

import xpu_core
from xpu_core._triton import stock
from xpu_core._triton.backend import backend_class

X = torch.zeros(64)
POINTER = struct.pack("<Q", X.data_ptr())


@triton.jit
def scale(x, optional, one, n, factor, BLOCK: tl.constexpr):
    tl.store(x + tl.arange(0, BLOCK) * one, factor * n)


@triton.jit
def nine(a, b, c, d, e, f, g, h, i):
    tl.store(a, b + c + d + e + f + g + h + i)


def new(kernel, *values, hooks=(None, None)):
    kernel.run(3, 2, 1, 0, kernel.function, kernel.packed_metadata, "about", *hooks, *values)


def old(kernel, *values):
    kernel.run(3, 2, 1, 4, 1, 1, 1, 1, kernel.metadata.shared, 0, kernel.function, None, None, kernel.metadata, *values)


@pytest.mark.parametrize("convention", [new, old])
@pytest.mark.parametrize("values", [(X, None, 1, 7, 0.5, 8), (X, None, 1, 7, 0.5), (X, 7, 0.5)], ids=len)
def test_constants_may_be_passed_or_left_out(recorder, convention, values):
    convention(scale[(3, 2)](X, None, 1, 7, 0.5, 8), *values)
    assert recorder.launches == [((3, 2, 1), [POINTER, struct.pack("<i", 7), struct.pack("<f", 0.5)])] * 2


def test_23_arguments_where_18_are_expected(recorder):
    values = (X, *range(2, 10))
    old(nine[(3, 2)](*values), *values)
    assert recorder.launches == [((3, 2, 1), [POINTER, *(struct.pack("<i", n) for n in range(2, 10))])] * 2


@pytest.mark.parametrize(("convention", "count", "came"), [(new, 8, 17), (new, 14, 23), (old, 4, 18), (old, 10, 24)])
def test_a_call_that_fits_no_convention_is_told_what_would(recorder, convention, count, came):
    kernel = nine[(1,)](X, *range(2, 10))
    with pytest.raises(xpu_core.ArgumentError, match=rf"nine expects 9 launch .*14 .* 9 of its own .* {came} came"):
        convention(kernel, *range(count))
    assert len(recorder.launches) == 1


def test_launch_hooks_surround_the_launch(recorder):
    kernel = scale[(1,)](X, None, 1, 7, 0.5, 8)
    new(kernel, X, 7, 0.5, hooks=[recorder.launches.append] * 2)
    assert recorder.launches[1::2] == ["about", "about"]
    assert len(recorder.launches) == 4


def test_a_compiled_kernel_launches_by_indexing(recorder):
    scale[(1,)](X, None, 1, 7, 0.5, 8)[(1, 1, 1)](X, None, 1, 7, 0.5, 8)
    assert recorder.launches[0] == recorder.launches[1]


@pytest.mark.parametrize(
    ("spelling", "mode"), [("small", "128"), (128, "128"), ("large", "256"), ("256", "256"), (256, "256"), (512, "512")]
)
def test_each_spelling_of_a_mode_means_the_same(recorder, spelling, mode):
    scale[(1,)](X, None, 1, 7, 0.5, 8, grf_mode=spelling)
    assert [build.mode for build in recorder.builds] == [mode]


def test_an_unknown_mode_lists_the_known(recorder):
    with pytest.raises(xpu_core.ConfigError, match=r"huge.*256"):
        scale[(1,)](X, None, 1, 7, 0.5, 8, grf_mode="huge")


@pytest.mark.parametrize("option", ["threads_per_warp", "warp_size"])
def test_both_names_of_the_sub_group_size_work(recorder, option):
    kernel = scale[(1,)](X, None, 1, 7, 0.5, 8, **{option: 16})
    assert kernel.metadata.threads_per_warp == recorder.builds[0].sub_group_size == 16


def test_leaving_the_runtime_restores_triton():
    from triton.backends import backends

    def state():
        return triton.compile, triton.JITFunction.run, backends["intel"], dict(vars(triton.runtime.driver))

    before = state()
    with xpu_core.activate(device="cpu"):
        assert all(now != then for now, then in zip(state()[:3], before, strict=False))
    assert state() == before


class Of34:
    def _init_handles(self, utils, device):
        return utils.load_binary(self.name, self.kernel, self.shared, self.flags, not self.native, device)


class OfMain:
    def _init_handles(self, utils, device):
        return utils.load_binary(self.name, self.kernel, self.shared, self.flags, not self.native, device, self.arch)


class OfNoKnownVersion:
    def _init_handles(self, utils):
        return utils.load_binary(self)


def test_the_form_of_load_binary_is_read_from_tritons_own_call():
    assert {"name", "binary", "shared", "device"} <= set(stock.load_parameters())
    assert stock.load_parameters(Of34)[3:] == ("flags", "is_spirv", "device")
    assert stock.load_parameters(OfMain)[3:] == ("flags", "is_spirv", "device", "arch")
    with pytest.raises(xpu_core.MissingComponentError, match="unknown way"):
        stock.load_parameters(OfNoKnownVersion)


@pytest.mark.parametrize("method", ["parse_target", "get_module_map", "load_dialects"])
def test_a_triton_that_we_do_not_understand_is_named_and_no_plugin_is_blamed(recorder, monkeypatch, tmp_path, method):
    def changed(self, *arguments):
        raise KeyError("a key of next year's")

    with xpu_core.activate(cache_dir=tmp_path):
        monkeypatch.setattr(backend_class(), method, changed)
        with pytest.raises(
            xpu_core.MissingComponentError, match=rf"not understand Triton {triton.__version__}"
        ) as caught:
            scale[(1,)](X, None, 1, 7, 0.5, 8)
    assert "next year's" in str(caught.value)
    assert "plugin" not in str(caught.value).lower()
