import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ops.helpers import DEVICE


@pytest.fixture(scope="module")
def gradients(tmp_path_factory):
    """From two ranks, on two GPUs if there are that many and otherwise on the CPU device."""
    device = DEVICE if torch.get_device_module(DEVICE).device_count() > 1 else "cpu"
    path = tmp_path_factory.mktemp("ranks") / "gradients.pt"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    tests = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    command = [*torchrun, "--nproc-per-node=2", Path(__file__).with_name("train_rank.py"), device, path]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": tests})
    return torch.load(path)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_give_one_ranks_gradients(gradients, strategy):
    assert all(grad.any() for grad in gradients["one rank"].values())
    torch.testing.assert_close(gradients[strategy], gradients["one rank"])
