"""`sequences.play` raises if a patched model and its twin ever differ."""

from collections import Counter

import pytest

from ops.sequences import play


@pytest.mark.parametrize(
    ("seeds", "compiles"),
    [(range(8), False), *(pytest.param(range(n, n + 50), True, marks=pytest.mark.slow) for n in range(0, 300, 50))],
    ids=str,
)
def test_a_patched_model_stays_the_same_model(seeds, compiles):
    counts = sum((play(seed, compiles) for seed in seeds), Counter())
    assert counts["fused"] >= 3 * len(seeds)
