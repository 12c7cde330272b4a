"""Native builds by Intel's real compiler, with no GPU."""

import dataclasses
import os
import random
import shutil
import struct

import pytest
from triton.compiler import ASTSource

import xpu_core
from l0.harness import kernels
from l0.harness.machine import GPU_STACK
from xpu_core_l0._build import compilers, stack
from xpu_core_l0._settings import Settings

NORM = {"x": "*fp32", "weight": "*fp32", "out": "*fp32", "stride": "i32", "n": "i32", "eps": "fp32"}
WORKERS = xpu_core.Workers(2, 120)


def target_for(name, **settings):
    return compilers.for_absent_gpu(xpu_core.describe_target(name), Settings(**settings))


def build(program, target, mode="128"):
    return compilers.build(program, target, mode, Settings(), WORKERS)


@pytest.fixture(scope="module")
def spilling():
    source = ASTSource(kernels.norm, NORM | {"BLOCK": "constexpr"}, {"BLOCK": 4096})
    with xpu_core.activate(device="cpu", target="pvc") as runtime:
        return runtime.builder(source)("128")


@pytest.mark.parametrize(("name", "builder"), [("pvc", "auto"), ("dg2", "auto"), ("pvc", "ocloc"), ("dg2", "ocloc")])
def test_more_registers_spill_less(spilling, name, builder, capfd):
    target = target_for(name, builder=builder)
    small, large = (build(spilling.program, target, mode) for mode in ("128", "256"))
    assert target.compiler.startswith("ocloc" if builder == "ocloc" else "level-zero")
    assert (small.registers, large.registers) == (128, 256)
    assert small.spill_bytes > large.spill_bytes
    (recorded,) = xpu_core.read_zebin(small.binary)
    assert (recorded.name, recorded.sub_group_size, recorded.spill_bytes) == ("norm", 32, small.spill_bytes)
    assert (small.binary == spilling.binary) == ((name, builder) == ("pvc", "auto"))
    assert capfd.readouterr() == ("", "")


def test_registers_are_those_that_the_compiler_used(spilling):
    assert build(spilling.program, target_for("pvc"), "auto").registers == 256
    assert build(spilling.program, target_for("pvc"), "512").registers == 128  # it ignores the flag
    assert build(spilling.program, target_for("tgllp"), "256").registers == 128


@pytest.mark.parametrize("builder", ["auto", "ocloc"])
def test_a_build_survives_the_death_of_the_one_before(spilling, builder):
    target, program = target_for("pvc", builder=builder), spilling.program
    damaged = program.spirv[:-400] + bytes(400)
    with pytest.raises(xpu_core.BuildError, match=r"died|ocloc exited"):
        build(dataclasses.replace(program, spirv=damaged), target)
    assert build(program, target).registers == 128


def test_a_refusal_names_the_call_and_the_code(spilling):
    with pytest.raises(
        xpu_core.BuildError, match=r"zeKernelCreate returned ZE_RESULT_ERROR_INVALID_KERNEL_NAME \(0x78"
    ):
        build(dataclasses.replace(spilling.program, name="absent"), target_for("pvc"))


@pytest.mark.parametrize("builder", ["auto", "ocloc"])
@pytest.mark.parametrize(("feature", "dtype"), [("block_io", "fp16"), ("dpas_tf32", "fp32")])
def test_features_are_stripped_because_this_compiler_cannot_link_them(feature, dtype, builder):
    target = target_for("pvc", builder=builder)
    assert target.features == {"dpas", "bf16"}

    class Optimist:
        @xpu_core.hookimpl
        def xpu_target(self):
            return dataclasses.replace(target, features=target.features | {feature})

    source = ASTSource(kernels.tile_product, dict.fromkeys(("a", "b", "out"), f"*{dtype}"))
    with xpu_core.activate(device="cpu", target="pvc", l0={"builder": builder}) as runtime:
        assert runtime.builder(source)("256").binary
        with xpu_core.activate(plugins=[Optimist()]) as hopeful, pytest.raises(xpu_core.BuildError) as caught:
            hopeful.builder(source)("256")
    assert "tile_product" in str(caught.value)
    assert "unresolved external symbol" in caught.value.log


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("bmg", {}, "ocloc does not know bmg"),
        ("nonsense", {}, "newer ocloc"),
        ("xe", {}, "group of GPUs"),
        ("bmg", {"builder": "level-zero"}, "only dg2 and pvc"),
    ],
)
def test_a_target_that_cannot_be_built_says_why(name, settings, words):
    answer = target_for(name, **settings)
    assert isinstance(answer, xpu_core.Unavailable)
    assert words in str(answer)


def test_a_missing_compiler_is_named_with_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(stack, "_system_folders", tuple)
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    with pytest.raises(xpu_core.MissingComponentError, match=r"libigc\.so\.1.*intel-opencl-icd.*gpu_stack\.py"):
        xpu_core.activate(device="cpu", target="pvc", l0={"stack_dir": tmp_path})
    with pytest.raises(xpu_core.ConfigError, match="not a folder"):
        xpu_core.activate(device="cpu", target="pvc", l0={"stack_dir": tmp_path / "absent"})


@pytest.mark.parametrize("library", ["libigc.so.1", "libze_intel_gpu.so.1"])
def test_the_compilers_identity_follows_its_files_and_not_its_folder(tmp_path, library):
    folder = tmp_path / "usr/lib"
    shutil.copytree(GPU_STACK / "lib/x86_64-linux-gnu", folder, symlinks=True)
    before = target_for("pvc", stack_dir=tmp_path)
    assert before == target_for("pvc")
    os.utime(folder / library, ns=(0, 0))
    assert target_for("pvc", stack_dir=tmp_path).compiler != before.compiler


def test_a_users_variables_do_not_hide_the_simulated_gpu_or_gain_ours(spilling, monkeypatch):
    monkeypatch.setenv("ZE_AFFINITY_MASK", "3")
    before = dict(os.environ)
    target = target_for("pvc")
    env = compilers._environment(target.compiler.split()[0], target, stack.Stack.locate(None)) | {"FRESH": "1"}
    request = {"name": "norm", "flags": "", "family": "pvc"}
    reply = WORKERS.run("xpu_core_l0._build.worker:with_level_zero", request, spilling.program.spirv, env=env)
    assert reply.values["spill_bytes"] == spilling.spill_bytes
    assert dict(os.environ) == before


def test_another_gpu_than_the_one_asked_for_is_refused(spilling):
    target = target_for("pvc")
    env = compilers._environment(target.compiler.split()[0], target, stack.Stack.locate(None))
    with pytest.raises(xpu_core.BuildError, match="offers pvc instead of dg2"):
        WORKERS.run("xpu_core_l0._build.worker:with_level_zero", {"family": "dg2"}, env=env)


def test_damaged_zebins_give_format_errors_only(spilling):
    binary, rng, refused = spilling.binary, random.Random(0), 0
    info, table = binary.index(b"---\nversion"), struct.unpack_from("<Q", binary, 0x28)[0]
    regions = [(0, 64), (info, info + 1500), (table, table + 640)]
    for attempt in range(600):
        data = bytearray(binary)
        for _ in range(rng.choice((1, 2, 16))):
            data[min(rng.randrange(*rng.choice(regions)), len(data) - 1)] = rng.randrange(256)
        try:
            found = xpu_core.read_zebin(bytes(data[: rng.randrange(len(data))] if attempt % 6 == 0 else data))
        except xpu_core.FormatError:
            refused += 1
        else:
            assert all(isinstance(kernel.registers, int) and isinstance(kernel.name, str) for kernel in found)
    assert 100 < refused < 600


def with_info(binary, text):
    """The zebin with its .ze_info section moved to new text at the end."""
    at = binary.index(struct.pack("<I", 0xFF000011), struct.unpack_from("<Q", binary, 0x28)[0]) + 20
    return binary[:at] + struct.pack("<QQ", len(binary), len(text)) + binary[at + 16 :] + text


@pytest.mark.parametrize("text", [b"[" * 100_000, b"a: &a [x, x]\nkernels: [*a, *a]", b"kernels: 3", b""])
def test_hostile_kernel_descriptions_are_refused(spilling, text):
    with pytest.raises(xpu_core.FormatError, match="ze_info"):
        xpu_core.read_zebin(with_info(spilling.binary, text))


def test_an_exact_spill_size_wins_over_the_scratch_size(spilling):
    text = b"""kernels:
      - name: k
        execution_env: {grf_count: 256, simd_size: 16, slm_size: 512, spill_size: 896}
        per_thread_memory_buffers: [{type: scratch, usage: single_space, size: 1024}]"""
    (kernel,) = xpu_core.read_zebin(with_info(spilling.binary, text))
    assert dataclasses.astuple(kernel) == ("k", 256, 16, 896, 512)


def test_an_oversized_zebin_is_refused_at_once():
    with pytest.raises(xpu_core.FormatError, match="limit"):
        xpu_core.read_zebin(bytes((256 << 20) + 1))
