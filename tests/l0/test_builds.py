"""Native builds by Intel's real compiler, with no GPU."""

import dataclasses
import functools
import io
import os
import random
import shutil
import struct

import pytest
from elftools.elf.elffile import ELFFile
from triton.compiler import ASTSource

import xpu_core
from l0.harness import kernels
from l0.harness.machine import current_stack
from xpu_core_l0._build import compilers, features, stack
from xpu_core_l0._settings import Settings

NORM = {"x": "*fp32", "weight": "*fp32", "out": "*fp32", "stride": "i32", "n": "i32", "eps": "fp32"}
WORKERS = xpu_core.Workers(2, 120)


def target_for(name, **settings):
    return compilers.for_absent_gpu(xpu_core.describe_target(name), Settings(**settings), WORKERS)


def build(program, target, mode="128", **settings):
    return compilers.build(program, target, mode, Settings(**settings), WORKERS)


@pytest.fixture(scope="module")
def spilling():
    @functools.cache
    def built(name="pvc", **settings):
        width = 32 * 2 * xpu_core.describe_target(name).register_bytes
        source = ASTSource(kernels.norm, NORM | {"BLOCK": "constexpr"}, {"BLOCK": width})
        with xpu_core.activate(device="cpu", target=name, l0=settings) as runtime:
            return runtime.builder(source)("128")

    return built


@pytest.mark.parametrize("builder", ["auto", "ocloc"])
@pytest.mark.parametrize("name", ["pvc", "dg2"])
def test_more_registers_spill_less(spilling, name, builder, capfd):
    target, program = target_for(name, builder=builder), spilling(name).program
    small, large = (build(program, target, mode) for mode in ("128", "256"))
    assert target.compiler.startswith("ocloc" if builder == "ocloc" else "level-zero")
    assert (small.registers, large.registers) == (128, 256)
    assert small.spill_bytes > large.spill_bytes
    (recorded,) = xpu_core.read_zebin(small.binary)
    assert (recorded.name, recorded.sub_group_size, recorded.spill_bytes) == ("norm", 32, small.spill_bytes)
    assert (small.binary == spilling(name).binary) == (builder == "auto")
    assert capfd.readouterr() == ("", "")


def test_registers_are_those_that_the_compiler_used(spilling):
    assert build(spilling().program, target_for("pvc"), "auto").registers == 256
    assert build(spilling().program, target_for("cri"), "512").registers == 512


@pytest.mark.parametrize("builder", ["auto", "ocloc"])
def test_tritons_own_flags_reach_the_compiler(spilling, builder):
    target, program = target_for("bmg", builder=builder), spilling().program
    exact = dataclasses.replace(program, build_flags="-cl-fp32-correctly-rounded-divide-sqrt")
    plain, with_flag = (ELFFile(io.BytesIO(build(each, target, "256").binary)) for each in (program, exact))
    assert with_flag.get_section_by_name(".text.norm").data() != plain.get_section_by_name(".text.norm").data()


@pytest.mark.parametrize("builder", ["auto", "ocloc"])
def test_a_build_survives_the_death_of_the_one_before(spilling, builder):
    target, program = target_for("pvc", builder=builder), spilling().program
    damaged = program.spirv[:-400] + bytes(400)
    with pytest.raises(xpu_core.BuildError, match=r"died|ocloc exited"):
        build(dataclasses.replace(program, spirv=damaged), target)
    assert build(program, target).registers == 128


def test_a_refusal_names_the_call_and_the_code(spilling):
    with pytest.raises(
        xpu_core.BuildError, match=r"zeKernelCreate returned ZE_RESULT_ERROR_INVALID_KERNEL_NAME \(0x78"
    ):
        build(dataclasses.replace(spilling().program, name="absent"), target_for("pvc"))


def test_without_oclocs_list_a_late_feature_needs_its_name_in_the_driver(tmp_path):
    (tmp_path / "stand-in-driver").write_bytes(b"cl_intel_subgroup_2d_block_io")
    pvc = xpu_core.describe_target("pvc")
    assert features.with_extensions(pvc, None, tmp_path / "stand-in-driver").features == pvc.features - {"dpas_tf32"}
    assert features.with_extensions(pvc, None, current_stack().library(stack.DRIVER)).features == pvc.features


@pytest.mark.parametrize(("name", "words"), [("nonsense", "ocloc does not know nonsense"), ("xe", "group of GPUs")])
def test_a_target_that_cannot_be_built_says_why(name, words):
    answer = target_for(name)
    assert isinstance(answer, xpu_core.Unavailable)
    assert words in str(answer)


def test_the_compilers_identity_follows_its_files_and_not_its_folder(tmp_path):
    shutil.copytree(current_stack().root, tmp_path / "copy", symlinks=True)
    copy = stack.Stack(tmp_path / "copy")
    seen = [target_for("pvc", stack_dir=copy.root)]
    assert seen == [target_for("pvc", compiler=current_stack().name)]
    for library in (copy.compiler, copy.library(stack.DRIVER)):
        os.utime(library, ns=(0, 0))
        seen.append(target_for("pvc", stack_dir=copy.root))
    shutil.rmtree(copy.root)
    assert (len({target.compiler for target in seen}), len({target.compiler_version for target in seen})) == (3, 1)


def test_a_users_variables_do_not_hide_the_simulated_gpu_or_gain_ours(spilling, monkeypatch):
    monkeypatch.setenv("ZE_AFFINITY_MASK", "3")
    monkeypatch.setitem(compilers._ENVIRONMENT, "FRESH_WORKER", "1")
    before = dict(os.environ)
    assert build(spilling().program, target_for("pvc")).spill_bytes == spilling().spill_bytes
    assert dict(os.environ) == before


def test_damaged_zebins_give_format_errors_only(spilling):
    binary, rng, refused = spilling().binary, random.Random(0), 0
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
        xpu_core.read_zebin(with_info(spilling().binary, text))


def test_an_exact_spill_size_wins_over_the_scratch_size(spilling):
    text = b"""kernels:
      - name: k
        execution_env: {grf_count: 256, simd_size: 16, slm_size: 512, spill_size: 896}
        per_thread_memory_buffers: [{type: scratch, usage: single_space, size: 1024}]"""
    (kernel,) = xpu_core.read_zebin(with_info(spilling().binary, text))
    assert dataclasses.astuple(kernel) == ("k", 256, 16, 896, 512)


def test_an_oversized_zebin_is_refused_at_once():
    with pytest.raises(xpu_core.FormatError, match="limit"):
        xpu_core.read_zebin(bytes((256 << 20) + 1))
