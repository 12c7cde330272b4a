"""Greedy `generate` in bfloat16 on an Intel or NVIDIA GPU: patched, plain, and with Transformers' own compiler.

The models have random weights and published sizes. Each runs in a process of its own, with empty caches.
With `--jobs`, several warm up and compile at once, but each has the machine to itself while it is timed.
"""

import argparse
import contextlib
import fcntl
import functools
import os
import signal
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

from xpu_core_kernels import patch, unpatch

NEW_TOKENS = 256
COMPILED = {"cache_implementation": "static"}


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
    "qwen3-4b": Case(_sizes("qwen3", 151936, 2560, 9728, 36, 32, 8, 128)),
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


class Bench:
    """One model, which each variant patches or unpatches."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device, self.gpu = case, device, torch.get_device_module(device)
        self.model = build(case, device)
        self.rows: dict[str, dict[str, Any]] = {}

    def seconds(self, new: int = NEW_TOKENS, longer: int = 0, **options: Any) -> float:
        tokens = torch.randint(1, 30000, (self.case.batch, self.case.prompt + longer), device=self.device)
        self.gpu.synchronize()
        start = time.perf_counter()
        self.model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=new, **options)
        self.gpu.synchronize()
        return time.perf_counter() - start

    def warm_up(self, compile_limit: int) -> None:
        """Also takes the figures that other processes do not disturb much."""
        for variant in ("ours", "plain"):
            (patch if variant == "ours" else unpatch)(self.model)
            self.gpu.empty_cache()
            self.gpu.reset_peak_memory_stats()
            self.rows[variant] = {"first call, s": self.seconds(), "peak GiB": self.gpu.max_memory_allocated() / 2**30}
        _kernels(lambda: torch.ones(1, device=self.device), self.device)  # The profiler is slow to start.
        if compile_limit:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm(compile_limit)
            try:
                first = self.seconds(**COMPILED)
                self.seconds(**COMPILED)
                self.rows["compiled"] = {"first call, s": first}
            except (Exception, KeyboardInterrupt) as error:
                self.rows["not compiled"] = {"why": f"{type(error).__name__}: {str(error)[:200]}"}
            signal.alarm(0)
        self.gpu.empty_cache()

    def time(self) -> None:
        seconds = {"compiled": self.seconds(**COMPILED)} if "compiled" in self.rows else {}
        # Each of the plain loop's tokens takes the host the same time, so 32 of them stand for all.
        start, more = self.seconds(2), self.seconds(34)
        seconds["plain"] = start + (more - start) * (NEW_TOKENS - 2) / 32
        report, ours = patch(self.model), self.rows["ours"]
        seconds["ours"] = statistics.median(self.seconds() for _ in range(3))
        for variant, each in seconds.items():
            self.rows[variant]["tokens/s"] = self.case.batch * NEW_TOKENS / each
        ours["GB/s"] = bytes_read_for_a_token(self.model, self.case) * NEW_TOKENS / seconds["ours"] / 1e9
        ours["a new prompt length, s more"] = self.seconds(longer=37) - seconds["ours"]
        ours["how"] = ", ".join(report.generation.values())
        short, long = (_kernels(functools.partial(self.seconds, new), self.device) for new in (6, 14))
        launches = long[0] - short[0]
        ours["launches a token"] = launches.total() / 8
        ours["device ms a token"] = sum(long[1][name] - short[1][name] for name in launches) / 8e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--jobs", type=int, default=1, help="processes at once; first calls then disturb each other")
    parser.add_argument("--compile-limit", type=int, default=600, help="seconds for Transformers' compiler; 0 for none")
    parser.add_argument("--lock", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.lock:
        with _holding(arguments.lock, fcntl.LOCK_SH):
            bench = Bench(CASES[arguments.cases[0]], torch.accelerator.current_accelerator().type)
            bench.warm_up(arguments.compile_limit)
        with _holding(arguments.lock, fcntl.LOCK_EX):
            bench.time()
        for variant, row in bench.rows.items():
            figures = (f"{key} {value:.4g}" if isinstance(value, float) else value for key, value in row.items())
            print(f"{arguments.cases[0]}, {variant}: {'; '.join(figures)}", flush=True)
        return

    def run(name: str) -> None:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
            caches = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "XPU_CORE_CACHE_DIR"), empty)
            options = ["--cases", name, "--compile-limit", str(arguments.compile_limit), "--lock", lock.name]
            subprocess.run([sys.executable, __file__, *options], check=True, env=os.environ | caches)

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(run, arguments.cases))


if __name__ == "__main__":
    main()
