"""Changes to Triton IR before it is lowered."""

from __future__ import annotations

import itertools
import re

from xpu_core._triton.ir.parser import VALUE

_ASSERT = re.compile(
    rf'^[ \t]*tt\.assert (?P<value>{VALUE}), (?P<message>".*") : '
    r"(?:tensor<(?P<shape>(?:\d+x)+)i1>|i1)(?P<location> loc\(.*\))?\n",
    re.MULTILINE,
)
_TF32 = re.compile(r", inputPrecision = tf32(x3)?\b")


def rewrite(ttir: str, uniform_asserts: bool, strip_tf32: bool) -> str:
    """Apply the requested rewrites. Stripping tf32 gives a dot full precision, which is always valid."""
    ttir = _TF32.sub("", ttir) if strip_tf32 else ttir
    return make_asserts_uniform(ttir) if uniform_asserts and has_asserts(ttir) else ttir


def has_asserts(ttir: str) -> bool:
    return "tt.assert " in ttir


def make_asserts_uniform(ttir: str) -> str:
    """Reduce each asserted tensor to one truth value, so that all threads of a program fail together.

    A launcher can then leave the kernel at a failed assert without stranding other threads at a barrier. Functions are
    all inlined, since leaving one would not leave the kernel.
    """
    names = (f"%xpu_assert_{number}" for number in itertools.count())

    def rewrite(match: re.Match[str]) -> str:
        if not match["shape"]:
            return match[0]
        shape, lines = match["shape"].split("x")[:-1], []
        value = next(names)
        lines.append(f"{value} = arith.extui {match['value']} : {_tensor(shape, 'i1')} to {_tensor(shape, 'i32')}")
        while shape:
            result, left, right, both = (next(names) for _ in range(4))
            lines += [
                f'{result} = "tt.reduce"({value}) <{{axis = {len(shape) - 1} : i32}}> ({{',
                f"^bb0({left}: i32, {right}: i32):",
                f"{both} = arith.minui {left}, {right} : i32",
                f"tt.reduce.return {both} : i32",
                f"}}) : ({_tensor(shape, 'i32')}) -> {_tensor(shape[:-1], 'i32')}",
            ]
            value, shape = result, shape[:-1]
        holds = next(names)
        lines.append(f"{holds} = arith.trunci {value} : i32 to i1")
        lines.append(f"tt.assert {holds}, {match['message']} : i1{match['location'] or ''}\n")
        return "\n".join(lines)

    return inline_all(_ASSERT.sub(rewrite, ttir))


def inline_all(ttir: str) -> str:
    return ttir.replace("noinline = true", "noinline = false")


def _tensor(shape: list[str], element: str) -> str:
    return f"tensor<{'x'.join([*shape, element])}>" if shape else element
