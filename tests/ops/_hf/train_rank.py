"""Run by torchrun: the gradients of patched models under each kind of parallelism, and on one rank."""

import sys
import warnings
from pathlib import Path

import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from ops.models import batch, build, fused_ops_in, has_made_logits
from ops.ranks import serve
from xpu_core_kernels import patch


def train(model, wrapped, inputs, has_logits=False):
    """The gradients of a second step, which show that the first one's update reached every rank."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(2):
        optimizer.step()
        optimizer.zero_grad()
        output = wrapped(**inputs)
        assert has_logits or not has_made_logits(output)
        assert {"RmsNorm", "Rope"} < fused_ops_in(output.loss).keys()
        # The first step reads no logits. The second adds a term that does.
        (output.loss + output.logits.square().mean() if step else output.loss).backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in grads.items()}


def data_parallel(mesh):
    device = mesh.device_type
    half = {name: tensor.chunk(2)[mesh.get_rank()] for name, tensor in batch(device).items()}
    alone, replicated, searching, sharded = models = [build("mixtral", device) for _ in range(4)]
    for model in models:
        patch(model)
    for module in (*sharded.model.layers, sharded):
        fully_shard(module, mesh=mesh)
    expected = train(alone, alone, batch(device))
    return {
        "ddp": (train(replicated, DistributedDataParallel(replicated), half), expected),
        "ddp that finds unused parameters": (
            train(searching, DistributedDataParallel(searching, find_unused_parameters=True), half),
            expected,
        ),
        "fsdp2": (train(sharded, sharded, half), expected),
    }


def by_sequence(model, mesh, head):
    """Norms and the residual stream are cut by position, and projections by feature."""
    cut, whole = Shard(1), Replicate()
    norm, out = SequenceParallel(use_local_output=True), RowwiseParallel(output_layouts=cut)
    attention = {"input_kwarg_layouts": {"hidden_states": cut}, "desired_input_kwarg_layouts": {"hidden_states": whole}}
    plan = {
        "model.layers.0": PrepareModuleInput(input_layouts=whole, desired_input_layouts=cut, use_local_output=True),
        "model.layers.*.*layernorm": norm,
        "model.layers.*.self_attn": PrepareModuleInput(**attention),
        "model.layers.*.self_attn.[qkv]_proj": ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": out,
        "model.layers.*.mlp": PrepareModuleInput(input_layouts=cut, desired_input_layouts=whole),
        "model.layers.*.mlp.[gu]*_proj": ColwiseParallel(use_local_output=False),
        "model.layers.*.mlp.down_proj": out,
        "model.norm": norm,
        "lm_head": ColwiseParallel(input_layouts=cut, **head),
    }
    return parallelize_module(model, mesh, plan)


def tensor_parallel(mesh):
    device, inputs = mesh.device_type, batch(mesh.device_type)
    alone, gathering, keeping = (build("llama", device, num_key_value_heads=2) for _ in range(3))
    folder, settings = Path(sys.argv[1]).parent, transformers.distributed.DistributedConfig(tp_size=2)
    alone.save_pretrained(folder)
    torch.distributed.barrier()
    planned = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=settings).train()
    for model in (alone, gathering, planned):
        assert not patch(model).skipped
    by_sequence(gathering, mesh, {"output_layouts": Replicate()})
    patch(by_sequence(keeping, mesh, {"use_local_output": False}), fuse_head=False)
    expected = train(alone, alone, inputs)
    return {
        "tensor and sequence": (train(gathering, gathering, inputs), expected),
        "sharded logits": (train(keeping, keeping, inputs, has_logits=True), expected),
        "transformers' plan": (train(planned, planned, inputs), expected),
    }


if __name__ == "__main__":
    warnings.filterwarnings("error", "patch:")
    serve(lambda mesh: data_parallel(mesh) | tensor_parallel(mesh))
