"""Small functions to compile, and a plugin that sees each launch."""

import collections
import os
import subprocess
import sys
from pathlib import Path

import torch

import xpu_core

ROOT = Path(__file__).parents[2]


class Launches:
    """Counts, by kernel name, the launches that reach a driver."""

    def __init__(self):
        self.counts = collections.Counter()

    @xpu_core.hookimpl(wrapper=True)
    def xpu_launch(self, kernel):
        return _Counting((yield), kernel.name, self.counts)

    def named(self, prefix):
        return sum(count for name, count in self.counts.items() if name.startswith(prefix))


class _Counting:
    def __init__(self, launcher, name, counts):
        self._launcher, self._name, self._counts = launcher, name, counts
        self.close = launcher.close

    def __call__(self, *args):
        self._launcher(*args)
        self._counts[self._name] += 1


def ours(function, **arguments):
    return torch.compile(function, backend="xpu_core", **arguments)


def last_autotuner():
    """Inductor's object for the kernel that was loaded last."""
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    values = (value for module in reversed(PyCodeCache.modules) for value in vars(module).values())
    return next(value for value in values if isinstance(value, CachingAutotuner))


def wave(x):
    return x.sin() * 2 + 1


def norm(x, weight):
    return torch.nn.functional.layer_norm(x, x.shape[-1:], weight).tanh()


def python(*arguments, **variables):
    """Run another Python process, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
