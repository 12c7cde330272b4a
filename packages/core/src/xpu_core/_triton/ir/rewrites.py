"""Changes to Triton IR before it is lowered."""

from __future__ import annotations

import re

_TF32 = re.compile(r", inputPrecision = tf32(x3)?\b")


def rewrite(ttir: str, strip_tf32: bool) -> str:
    """Apply the requested rewrites. Stripping tf32 gives a dot full precision, which is always valid."""
    return _TF32.sub("", ttir) if strip_tf32 else ttir
