"""Runs a script on two ranks: on two GPUs if there are that many, and otherwise on the CPU device."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from ops.helpers import DEVICE


def on_two_ranks(script, folder):
    """What the script's function, given to `serve`, returns on rank 0."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    tests = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
    command = [*torchrun, "--nproc-per-node=2", script, folder / "results.pt"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": tests})
    return torch.load(folder / "results.pt")


def serve(function):
    """Calls `function(mesh)`, whose device type is where its tensors go."""
    device = DEVICE if torch.get_device_module(DEVICE).device_count() > 1 else "cpu"
    if device != "cpu":
        torch.get_device_module(device).set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.Backend.default_device_backend_map[device])
    results = function(init_device_mesh(device, (2,)))
    if dist.get_rank() == 0:
        torch.save(results, sys.argv[1])
    dist.destroy_process_group()
