"""Run by torchrun: each rank takes half of a batch, and rank 0 saves the gradients under DDP and FSDP2."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import xpu_core_kernels
from ops.models import batch, build


def train(model, wrapped, inputs):
    """The gradients of a second step, which show that the first one's update reached every rank."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.step()
        optimizer.zero_grad()
        output = wrapped(**inputs)
        assert output.logits is None
        output.loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def main(device, path):
    if device != "cpu":
        torch.get_device_module(device).set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.Backend.default_device_backend_map[device])
    half = {name: tensor.chunk(2)[dist.get_rank()] for name, tensor in batch(device).items()}
    alone, replicated, sharded = models = [build("llama", device) for _ in range(3)]
    for model in models:
        xpu_core_kernels.patch(model)
    mesh = init_device_mesh(device, (2,))
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    gradients = {
        "one rank": train(alone, alone, batch(device)),
        "ddp": train(replicated, DistributedDataParallel(replicated), half),
        "fsdp2": {name: grad.full_tensor() for name, grad in train(sharded, sharded, half).items()},
    }
    if dist.get_rank() == 0:
        torch.save(gradients, path)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
