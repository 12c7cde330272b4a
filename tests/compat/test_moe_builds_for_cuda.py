"""The descriptors of `moe`, which Triton 3.3 lacks, through stock Triton's compiler for an H100. Nothing runs."""

import torch
from compat.test_ops_build_for_cuda import H100, built  # noqa: F401

from ops.helpers import BF16, results
from ops.mixtures import mixture
from xpu_core_kernels import moe
from xpu_core_kernels._ops.experts.moe.matmul import tiles


def matmuls(kernels, plans, monkeypatch):
    monkeypatch.setattr(tiles, "on_intel", lambda target, item_bytes: plans)
    results(moe, mixture(2, 256, 256, dtype=BF16))
    found = [kernel for kernel in kernels if kernel.name in ("moe_matmul", "moe_weight_gradient")]
    assert len(found) == 6
    return found


def test_hoppers_tiles_use_the_copy_engine_within_the_shared_memory(built, monkeypatch):  # noqa: F811
    monkeypatch.setattr(H100, "major", 9, raising=False)
    for kernel in matmuls(built, tiles.on_cuda.__wrapped__(torch.device("cuda"), 2), monkeypatch):
        assert "wgmma" in kernel.asm["ptx"]
        assert "cp.async.bulk.tensor" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= H100.shared_memory_per_block_optin


def test_the_blocks_for_intels_gpus_become_descriptors(built, monkeypatch):  # noqa: F811
    for kernel in matmuls(built, [tiles.Plan(64, 64, 32, 4, 1, tiles.Access.BLOCK_IO)], monkeypatch):
        assert [kernel.asm["ttir"].count(f"tt.descriptor_{each} ") for each in ("load", "store")] == [2, 1]
