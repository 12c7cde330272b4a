import pytest


def seeds(quick, end):
    """The parameters of a seeded sweep. All but the `quick` ones are left to `--slow`."""
    return [pytest.param(seed, marks=() if seed in quick else pytest.mark.slow) for seed in range(end)]
