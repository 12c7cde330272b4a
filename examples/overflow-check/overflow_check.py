"""A third-party check: it finds casts to float16 that turn a finite number into infinity.

    pip install examples/overflow-check
    xpu-core run --check overflow train.py

It takes two hooks. One writes an assert after each such cast, and the other turns a failed assert into a finding.
"""

import re

import xpu_core

MESSAGE = "a finite value became infinite in float16"
CAST = re.compile(r"^ *(%\S+) = arith\.truncf (%\S+) : (\S+) to (f16|tensor<\S+xf16>) (loc\(.*\))$", re.MULTILINE)


@xpu_core.hookimpl
def xpu_checks():
    # Some kernels overflow on purpose, so `--check all` leaves this one out.
    return {"overflow": xpu_core.Check(report_failed_asserts, in_all=False)}


@xpu_core.hookimpl
def xpu_rewrite_ir(ir, config):
    return CAST.sub(with_assert, ir) if "overflow" in config.check else None


def with_assert(cast):
    """`x - x` is 0 where x is finite and NaN elsewhere, so it equals itself only for finite x."""
    narrow, wide, wide_type, narrow_type, location = cast.groups()
    name, truth_type = f"%overflow_{cast.start()}", narrow_type.replace("f16", "i1")
    lines = [
        f"{name}_wide = arith.subf {wide}, {wide} : {wide_type}",
        f"{name}_narrow = arith.subf {narrow}, {narrow} : {narrow_type}",
        f"{name}_was_not_finite = arith.cmpf uno, {name}_wide, {name}_wide : {wide_type}",
        f"{name}_is_finite = arith.cmpf ord, {name}_narrow, {name}_narrow : {narrow_type}",
        f"{name}_holds = arith.ori {name}_was_not_finite, {name}_is_finite : {truth_type}",
        f'tt.assert {name}_holds, "{MESSAGE}" : {truth_type}',
    ]
    return "\n".join([cast[0], *(f"{line} {location}" for line in lines)])


def report_failed_asserts(launcher, kernel):
    def launch(*grid_stream_and_values):
        try:
            launcher(*grid_stream_and_values)
        except xpu_core.DeviceAssertError as error:
            if MESSAGE not in str(error):
                raise  # one of the kernel's own asserts
            location = re.search(r"\S+\.py:\d+", str(error))
            advice = f"{MESSAGE}. Scale it down, or use bfloat16"
            raise kernel.error("overflow", advice, location=location and location[0]) from None
        kernel.checked()

    return launch
