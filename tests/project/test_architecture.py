"""The list of public names, which may grow but never shrink, and the rules that import-linter cannot state."""

import ast
import importlib
import inspect
import re

import pytest

from support.programs import ROOT
from xpu_core._plugins import hookspecs

PUBLIC = {
    "xpu_core": """
        Access ArgumentError BlockAccess Build BuildError Builder CacheError Candidate Check CheckError CheckedKernel
        Config ConfigError Device DeviceAssertError Finding FormatError GrfChoice IrOperation Kernel KernelConfig
        KernelReport LaunchError Launcher LimitError Line MachineCode MissingComponentError NativeCode Param PluginError
        Policy Product Profile Program Rank Recording Reduction Replay Report Runtime SelfTest SpillSearch Target
        Unavailable Variant Workers Workload XpuCoreError activate active bind describe_product describe_target
        dispatcher ensure_active hookimpl is_recording pack_arguments printable read_ir read_spirv read_zebin record
    """,
    "xpu_core_cpu": "",
    "xpu_core_inductor": "",
    "xpu_core_kernels": """
        CrossEntropyLoss FusedAddRMSNorm GEGLUMLP InputError InputTypeError LayerNorm LinearCrossEntropyLoss Logprobs
        PatchReport RMSNorm RoPE Softmax SwiGLUMLP UnsupportedError attention cross_entropy fused_add_rms_norm
        gated_rms_norm geglu layer_norm linear_4bit linear_cross_entropy linear_jsd linear_kl_div linear_logprobs moe
        patch relu_squared rms_norm rope softmax swiglu unpatch
    """,
    "xpu_core_l0": "Buffer CommandList",
}
HOOKS = {
    "xpu_policies": "",
    "xpu_checks": "",
    "xpu_config_sections": "",
    "xpu_devices": "config workers",
    "xpu_target": "target config workers",
    "xpu_activate": "runtime",
    "xpu_rank_configs": "kernel target candidates timed config",
    "xpu_select_grf": "kernel target build config",
    "xpu_rewrite_ir": "ir kernel target config",
    "xpu_compile": "program target mode config workers",
    "xpu_disassemble": "binary config",
    "xpu_profile": "code config",
    "xpu_launch": "kernel build device config",
    "xpu_kernel_ready": "report",
    "xpu_record": "step torch_type",
    "xpu_self_tests": "",
}


def folder_of(package):
    return next(ROOT.glob(f"packages/*/src/{package}"))


def imports_in(package):
    """Each file, by its path in the package, with each dotted name that it imports."""
    folder = folder_of(package)
    for path in sorted(folder.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((str(path.relative_to(folder)), prefix + alias.name) for alias in node.names)


@pytest.mark.parametrize("package", PUBLIC)
def test_the_public_names(package):
    module = importlib.import_module(package)
    assert sorted(module.__all__) == sorted(PUBLIC[package].split())
    assert all(getattr(module, name) for name in module.__all__)
    assert [path.name for path in folder_of(package).iterdir() if path.name[0] != "_"] == ["py.typed"]


def test_the_hooks():
    specs = {name: function for name, function in vars(hookspecs).items() if name.startswith("xpu_")}
    assert {name: " ".join(inspect.signature(spec).parameters) for name, spec in specs.items()} == HOOKS


def test_only_the_backends_ask_for_a_kind_of_device():
    asks = re.compile(r"""\.(kind|torch_type)\s*(==|!=|in|not in)\s*\(?["'](cpu|gpu|xpu|cuda|intel)""")
    folder = folder_of("xpu_core")
    files = {str(path.relative_to(folder)) for path in folder.rglob("*.py") if asks.search(path.read_text())}
    assert {file for file in files if not file.startswith("_backends/")} == {"_model/types.py"}  # `Device.kind`


@pytest.mark.parametrize("package", PUBLIC)
def test_inductor_is_known_in_one_place(package):
    files = {file for file, name in imports_in(package) if name.startswith(("torch._inductor", "torch._dynamo"))}
    assert {file for file in files if not (package == "xpu_core_inductor" and file.startswith("_inductor/"))} == set()
