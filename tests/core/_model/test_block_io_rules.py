"""Each rule of 2D block IO, at both sides of its limit."""

from dataclasses import replace

import pytest

import xpu_core

LEGAL = xpu_core.BlockAccess(element_bytes=2, base=4096, width=64, height=1, pitch=1 << 24, column=-2, columns=16)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"width": 1 << 24, "height": 1 << 24},
        {"width": 68, "pitch": 80},
        {"width": 64, "pitch": 64},
        {"element_bytes": 4, "column": 1, "columns": 1},
        {"element_bytes": 8, "width": 72},
        dict.fromkeys(("base", "width", "height", "pitch", "column", "columns")),
    ],
    ids=str,
)
def test_allowed(change):
    assert replace(LEGAL, **change).broken_rule() is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"base": 4096 + 32}, "aligned to 64 bytes, and lies 32"),
        ({"width": 60}, "width must be from 64"),
        ({"width": (1 << 24) + 4, "pitch": None}, "width must be from 64 to 2^24"),
        ({"width": 66}, "width must be a multiple of 4"),
        ({"element_bytes": 8, "width": 68}, "width must be a multiple of 8"),
        ({"height": 0}, "height must be from 1"),
        ({"height": -3}, "height must be from 1"),
        ({"height": (1 << 24) + 1}, "height must be from 1 to 2^24"),
        ({"pitch": 48, "width": None}, "pitch must be from 64"),
        ({"pitch": (1 << 24) + 16}, "pitch must be from 64 to 2^24"),
        ({"pitch": 72}, "pitch must be a multiple of 16"),
        ({"pitch": 64, "width": 80}, "at least its width of 80 bytes, and is 64"),
        ({"column": 1}, "column offset must be a multiple of 2"),
        ({"element_bytes": 1, "column": 2}, "column offset must be a multiple of 4"),
        ({"columns": 1}, "block's width must be a multiple of 2"),
        ({"is_uniform": False}, "all lanes"),
    ],
    ids=str,
)
def test_forbidden(change, words):
    assert words in replace(LEGAL, **change).broken_rule()


def test_crescent_island_takes_a_base_at_any_word():
    access = replace(LEGAL, base=4100)
    assert access.broken_rule(xpu_core.describe_target("bmg").block_io_alignment)
    assert not access.broken_rule(xpu_core.describe_target("cri").block_io_alignment)
