"""Odd input gets a short refusal that names its true cause."""

import os
import struct
import tempfile

import pytest

import xpu_core
from support.kernels import run_add
from support.programs import BUILDER, python, write_program
from xpu_core._cli.main import main, make_parser

DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("r.json", DEEP, "limit of 32 levels"),
        ("r.json", '{"format": 1, "notes": ' + "[" * 40 + "]" * 40 + "}", "limit of 32 levels"),
        ("r.json", '{"format": ' + "9" * 5000 + "}", "not valid JSON"),
        ("r.json", '{"format": "' + "x" * 2_000_000 + '"}', "reads format 1"),
        ("pyproject.toml", f"a = {DEEP}", "limit of 32 levels"),
        ("pyproject.toml", "a" + ".a" * 100_000 + " = 1", "limit of 32 levels"),
        ("pyproject.toml", "[tool.xpu-core]\n" + "k" * 2_000_000 + " = 1", "unknown"),
        ("pyproject.toml", "#" * (5 << 20), "4 MiB"),
    ],
    ids=lambda value: value[:14],
)
def test_an_odd_file(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(content)
    readers = [xpu_core.activate]
    if name == "r.json":
        readers = [lambda: xpu_core.Report.load(name), lambda: xpu_core.activate(tuning_file=name)]
    for read in readers:
        with pytest.raises((xpu_core.FormatError, xpu_core.ConfigError), match=cause) as caught:
            read()
        assert len(str(caught.value)) < 1000


def test_a_vast_spirv_file_meets_the_limit_on_instructions():
    words = struct.pack("5I", 0x07230203, 0x10000, 0, 1, 0) + struct.pack("I", 1 << 16 | 56) * (1 << 22)
    with pytest.raises(xpu_core.FormatError, match="more instructions than the limit"):
        xpu_core.read_spirv(words)


def test_escapes_in_a_path_or_a_name_reach_no_terminal(tmp_path, capsys):
    for command in ("report", "inspect", "rebuild", "run"):
        assert main([command, str(tmp_path / "\x1b]0;title\x07")]) == 2
        assert r"\x1b]0;title\x07" in capsys.readouterr().err
    error = xpu_core.BuildError("refused", log="\x1b[2J")
    error.kernel = "\x9b2J"
    assert str(error).replace("\n", "").isprintable()


@pytest.mark.parametrize("target", ["pvc", "bmg"])
def test_an_unusable_temporary_folder_is_named(tmp_path, monkeypatch, target):
    from xpu_core_l0._build import ocloc

    ocloc._answer.cache_clear()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with (
        pytest.raises(xpu_core.XpuCoreError, match=r"temporary folder.*gone.*TMPDIR") as caught,
        xpu_core.activate(target=target, cache_dir=tmp_path),
    ):
        run_add()
    assert not isinstance(caught.value, xpu_core.PluginError)


def test_folders_whose_names_are_not_utf8_serve_or_are_named(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    outside, inside = (write_program(place / "program.py", BUILDER, "build(64)") for place in (tmp_path, folder))
    run = ("-m", "xpu_core", "run", "--target=bmg", f"--report={folder}/r.json")
    python(*run, outside, cwd=folder, XPU_CORE_CACHE_DIR=folder, TMPDIR=folder)
    assert len(xpu_core.Report.load(folder / "r.json").kernels) == 1
    errors = python(*run, inside, check=False).stderr
    assert ("not UTF-8" in errors, r"caf\udce9" in errors, "Plugin" in errors) == (True, True, False)


def test_numbers_targets_and_patterns_as_people_type_them(monkeypatch, capsys):
    assert make_parser().parse_args(["run", "--max-spill", "1,000,000"]).max_spill == 1_000_000
    with pytest.raises(SystemExit):
        main(["run", "--max-spill", "1,5"])
    assert "Type it like 4096" in capsys.readouterr().err
    monkeypatch.setenv("XPU_CORE_KERNELS__FlashAttn*__GRF_MODE", "256")
    with xpu_core.activate(target="pvc dg2") as runtime:
        run_add()
        assert [kernel.target for kernel in runtime.report().kernels] == ["pvc", "dg2"]
        assert [runtime.config.for_kernel(name).grf_mode for name in ("FlashAttn1", "flashattn1")] == ["256", None]
