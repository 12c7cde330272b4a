"""Greedy `generate` in bfloat16 on an Intel or NVIDIA GPU: patched, plain, and with Transformers' own compiler.

The models have random weights and the sizes of the published ones. Each variant runs in a process of its own. With
`--jobs`, several warm up and compile at once, but each has the machine to itself while it is timed.
"""

import argparse
import contextlib
import fcntl
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

NEW_TOKENS = 256
VARIANTS = ("ours", "plain", "compiled")


def _sizes(kind: str, *sizes: int, **settings: Any) -> dict[str, Any]:
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
    )
    return {"model_type": kind, "tie_word_embeddings": True} | dict(zip(names.split(), sizes, strict=True)) | settings


LLAMA_3B = _sizes("llama", 128256, 3072, 8192, 28, 24, 8, 128)


class Case(NamedTuple):
    sizes: dict[str, Any]
    batch: int = 1
    prompt: int = 128
    nf4: bool = False
    lora: bool = False


CASES = {
    "llama-3b": Case(LLAMA_3B),
    "llama-3b-nf4": Case(LLAMA_3B, nf4=True),
    "qwen3-0.6b": Case(_sizes("qwen3", 151936, 1024, 3072, 28, 16, 8, 128)),
    "llama-3b-batch-16": Case(LLAMA_3B, batch=16),
    "llama-3b-prompt-8192": Case(LLAMA_3B, prompt=8192),
    "llama-3b-lora": Case(LLAMA_3B, lora=True),
    "granite-3b-experts": Case(
        _sizes("granitemoe", 49152, 1536, 512, 32, 24, 8, 64, num_local_experts=40, num_experts_per_tok=8)
    ),
    "qwen3.5-0.8b": Case(_sizes("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, linear_num_value_heads=16)),
    "llama-1b": Case(_sizes("llama", 128256, 2048, 8192, 16, 32, 8, 64)),
    "gemma2-2b": Case(_sizes("gemma2", 256000, 2304, 9216, 26, 8, 4, 256, attn_implementation="eager")),
    "qwen3-8b": Case(_sizes("qwen3", 151936, 4096, 12288, 36, 32, 8, 128, tie_word_embeddings=False)),
}


def build(case: Case, device: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(**case.sizes, max_position_embeddings=16384)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    if case.nf4:
        _quantize(model, device)
    if case.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False))
    return model.eval()


def _quantize(model: Any, device: str) -> None:
    import bitsandbytes as bnb

    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            with torch.device("meta"):
                new = bnb.nn.Linear4bit(layer.in_features, layer.out_features, False, torch.bfloat16, quant_type="nf4")
            new.weight = bnb.nn.Params4bit(layer.weight.data, quant_type="nf4", module=new).to(device)
            model.model.set_submodule(name, new)


def bytes_read_for_a_token(model: Any, case: Case) -> float:
    """Each weight that a token uses, and the cache at its mean length. The floor is this over the bandwidth."""
    config, total = model.config, 0.0
    unread = None if config.tie_word_embeddings else model.get_input_embeddings().weight
    for weight in model.parameters():
        is_experts = weight.ndim == 3 and "num_local_experts" in case.sizes
        total += (
            (weight is not unread) * weight.nbytes * (config.num_experts_per_tok / len(weight) if is_experts else 1)
        )
        total += state.absmax.nbytes if (state := getattr(weight, "quant_state", None)) else 0
    layers = config.num_hidden_layers - (getattr(config, "layer_types", None) or []).count("linear_attention")
    return total + 4 * layers * config.num_key_value_heads * config.head_dim * case.batch * (
        case.prompt + NEW_TOKENS / 2
    )


def _kernels(run: Callable[[], object], device: str) -> tuple[Counter[str], Counter[str]]:
    """Launches and nanoseconds on the device, by kernel."""
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, device.upper())]) as profile:
        run()
    launches, nanoseconds = Counter[str](), Counter[str]()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() != torch.autograd.DeviceType.CPU:
            launches[event.name()] += 1
            nanoseconds[event.name()] += event.duration_ns()
    return launches, nanoseconds


@contextlib.contextmanager
def _holding(lock: str, how: int) -> Iterator[None]:
    with open(lock) as file:
        fcntl.flock(file, how)
        yield


def measure(case: Case, variant: str, device: str, lock: str) -> dict[str, Any]:
    gpu, row = torch.get_device_module(device), dict[str, Any]()
    options = {"cache_implementation": "static"} if variant == "compiled" else {}

    def generate(new: int = NEW_TOKENS, prompt: int = case.prompt) -> float:
        tokens = torch.randint(1, 30000, (case.batch, prompt), device=device)
        gpu.synchronize()
        start = time.perf_counter()
        model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new, **options)
        gpu.synchronize()
        return time.perf_counter() - start

    with _holding(lock, fcntl.LOCK_SH):
        model = build(case, device)
        if variant == "ours":
            import xpu_core_kernels

            report = xpu_core_kernels.patch(model)
        row["first call, s"] = generate(4 if variant == "plain" else NEW_TOKENS)
        _kernels(lambda: torch.ones(1, device=device), device)  # The profiler is slow to start.
        gpu.empty_cache()
    with _holding(lock, fcntl.LOCK_EX):
        gpu.reset_peak_memory_stats()
        seconds = statistics.median(generate() for _ in range(3 if variant == "ours" else 1))
        row |= {"tokens/s": case.batch * NEW_TOKENS / seconds, "peak GiB": gpu.max_memory_allocated() / 2**30}
        row["GB/s"] = bytes_read_for_a_token(model, case) * NEW_TOKENS / seconds / 1e9
        if variant == "ours":
            row["new prompt length, s more"] = generate(prompt=case.prompt + 37) - seconds
            row["how"] = ", ".join(report.generation.values())
        short, long = (_kernels(lambda new=new: generate(new), device) for new in (6, 14))
    launches, nanoseconds = long[0] - short[0], Counter(long[1])
    nanoseconds.subtract(short[1])
    row |= {"launches a token": launches.total() / 8, "device ms a token": sum(map(nanoseconds.get, launches)) / 8e6}
    row["kernels"] = {name[:70]: (launches[name] / 8, each / 8e3) for name, each in nanoseconds.most_common(12)}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--jobs", type=int, default=1, help="processes at once; first calls then disturb each other")
    parser.add_argument("--kernels", action="store_true", help="list each token's slowest kernels")
    parser.add_argument("--lock", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.lock:
        device = torch.accelerator.current_accelerator().type
        print(json.dumps(measure(CASES[arguments.cases[0]], arguments.variants[0], device, arguments.lock)))
        return

    def run(name: str, variant: str) -> None:
        with tempfile.TemporaryDirectory() as empty:
            caches = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"), empty)
            command = [sys.executable, __file__, "--cases", name, "--variants", variant, "--lock", lock.name]
            done = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | caches)
        if done.returncode:
            print(f"{name}, {variant}: failed\n{done.stderr[-1500:]}", flush=True)
            return
        row = json.loads(done.stdout.splitlines()[-1])
        kernels = row.pop("kernels") if arguments.kernels else row.pop("kernels") and {}
        figures = (f"{key} {value:.4g}" if isinstance(value, float) else value for key, value in row.items())
        lines = [f"    {count:4.0f} launches {us:7.1f} us  {kernel}" for kernel, (count, us) in kernels.items()]
        print("\n".join([f"{name}, {variant}: {'; '.join(figures)}", *lines]), flush=True)

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(arguments.jobs) as pool:
        for job in [pool.submit(run, name, variant) for name in arguments.cases for variant in arguments.variants]:
            job.result()


if __name__ == "__main__":
    main()
