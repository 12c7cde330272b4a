"""PyTorch's own samples for each of its operators, compiled and held against eager PyTorch."""

import copy
import random
import re
import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

_DTYPES = [
    getattr(torch, name)
    for name in "bool uint8 int8 int16 int32 int64 int64 float16 bfloat16 bfloat16 float32 float32 float64".split()  # noqa: SIM905
]
#: Their results are random or unset, or they are left to PyTorch's libraries and so have no kernel of ours.
_LEFT_OUT = re.compile(
    r"empty|rand|dropout|bernoulli|multinomial|^(normal|uniform|cauchy|exponential|geometric|log_normal)|rrelu|resize|"
    r"fractional|attention|sparse|^(fft|jiterator|linalg\.(?!.*(norm|cross|vec|diag|vander)))|lowrank|^(lu|svd|qr|chol)"
)
OPERATORS = [op for op in op_db if not _LEFT_OUT.search(op.name)]
#: With uint8, eager PyTorch wraps negative floats, which C leaves undefined, or interpolates in fixed point.
_NOT_IN_UINT8 = re.compile(r"linspace|logspace|interpolate|upsample")
_SAMPLES_IN_A_GRAPH = 3


def check(seed):
    """Under the active runtime. Any `len(OPERATORS)` seeds in a row meet each operator once."""
    rng, op = random.Random(seed), OPERATORS[seed % len(OPERATORS)]
    dtypes = [dtype for dtype in _DTYPES if dtype in op.supported_dtypes("cpu")]
    dtypes = [dtype for dtype in dtypes if dtype != torch.uint8 or not _NOT_IN_UINT8.search(op.name)]
    if not dtypes:
        pytest.skip(f"{op.name} takes no real numbers on the CPU")
    dtype = rng.choice(dtypes)
    samples = list(op.sample_inputs("cpu", dtype))
    samples = [((s.input, *s.args), s.kwargs) for s in rng.sample(samples, min(len(samples), _SAMPLES_IN_A_GRAPH))]

    def graph(calls):
        return [op.op(*args, **kwargs) for args, kwargs in calls]

    def run(function, convert=copy.deepcopy):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return tree_leaves(function(tree_map_only(torch.Tensor, convert, samples)))

    eager, compiled = run(graph), run(torch.compile(graph))
    try:
        exact = run(graph, lambda x: x.double() if x.is_floating_point() else copy.deepcopy(x))
    except RuntimeError:  # it names a dtype of its own
        exact = eager
    for got, *wanted in zip(compiled, eager, exact, strict=True):
        _compare(got, *wanted, f"seed {seed}, {op.name} {op.variant_test_name}, {dtype}")


def _compare(got, eager, exact, what):
    """A compiled graph rounds less often than eager PyTorch, so each element may be close to either reference."""
    if isinstance(got, torch.Tensor) and got.is_floating_point() and got.shape == exact.shape == eager.shape:
        rounded = exact.to(eager.dtype)
        eager = torch.where((got - rounded).abs() < (got - eager).abs(), rounded, eager)
    torch.testing.assert_close(got, eager, equal_nan=True, msg=lambda text: f"{what}: {text}")
