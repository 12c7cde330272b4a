"""The memory-bound ops over many shapes. Processes build their cases side by side, and then time them in turn."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import cases
import measure
import torch
import verify
from cases import Case, Op
from report import Results

#: Each process holds a few tensors of a case on the GPU while it builds.
_BYTES_FOR_A_PROCESS = 4 * 2**30


def run(device: str, seed: int, drawn: int, ops: list[str] | None) -> Results:
    everything = [case for case in cases.sweep(seed, drawn) if ops is None or case.op in ops]
    memory = torch.get_device_module(device).get_device_properties().total_memory
    count = max(min(len(os.sched_getaffinity(0)), memory // _BYTES_FOR_A_PROCESS - 2), 1)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        turns = manager.Barrier(count), manager.Lock()
        shares = [pool.submit(_work, everything[index::count], device, *turns) for index in range(count)]
        rows = {name: row for share in shares for name, row in share.result().items()}
    rate, core_bytes = measure.copy_rate(device), measure.core_bytes(device)
    return {
        case.name: rows[case.name]
        | {"op": case.kind, "variant": bool(case.variant), "width": case.shape[-1], "copy_tb_per_s": rate / 1e9}
        | {"floor_ms": case.floor_bytes() / rate, "second_read_floor_ms": case.floor_bytes(core_bytes) / rate}
        for case in everything
    }


def _work(share: list[Case], device: str, all_built, turn) -> Results:
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = len(share) + 1
    torch._inductor.config.compile_threads = 1
    gpu = torch.get_device_module(device)
    try:
        built = {case: _those_that_run(case, device) for case in share}
        gpu.empty_cache()
        measure.device_ms(lambda: torch.ones(1, device=device), device)  # The profiler takes seconds to start.
    finally:
        all_built.wait()
    with turn:
        rows = {
            case.name: {
                "error": verify.errors(case, contenders, device),
                "ms": {
                    name: measure.device_ms(verify.step(case, op, device), device, repeats=8, rounds=1)
                    for name, op in contenders.items()
                },
            }
            for case, contenders in built.items()
        }
        gpu.empty_cache()
    return rows


def _those_that_run(case: Case, device: str) -> dict[str, Op]:
    """Liger refuses some widths."""
    contenders = case.contenders()
    for name, op in list(contenders.items()):
        try:
            verify.step(case, op, device)()
        except Exception as error:
            if name != "Liger":
                raise
            print(f"Liger cannot run {case.name}: {str(error)[:80]}", file=sys.stderr)
            del contenders[name]
    return contenders
