"""Whatever a parser of ours is given, it reads it or refuses it in a few printable lines."""

import contextlib
import json
import os
import zipfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_core
from support.kernels import run_norm
from xpu_core._build.reproducers import read_reproducer
from xpu_core._cli.main import main
from xpu_core._config.sources import load_config
from xpu_core._formats.tuning import read_tuning
from xpu_core._report.journal import read_journal
from xpu_core._triton.ir.parser import UnreadableError, parse
from xpu_core_l0._build.disassembler import disassemble
from xpu_core_l0._profile.debug_lines import read_debug_lines
from xpu_core_l0._profile.listing import read_listing
from xpu_core_l0._settings import Settings

STORED = Path(__file__).with_name("stored") / "format-1"
pytestmark = pytest.mark.parametrize("count", [60, pytest.param(5000, marks=pytest.mark.slow)])

ODD = ["\x1b[2J", "\ud800", "\0", "~nobody/x", "9" * 5000, "1e999 GB", "x" * 100_000, -1, 1 << 80, "[" * 2000, "pvc,,"]
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(ODD)
keys = st.text(max_size=4) | st.sampled_from([odd for odd in ODD if isinstance(odd, str)] + ["format", "grf_mode"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3))
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 12), st.binary(max_size=6)), min_size=1, max_size=4)


def fuzz(count, *strategies):
    return lambda attempt: settings(max_examples=count)(given(*strategies)(attempt))()


@contextlib.contextmanager
def read_or_refused():
    try:
        yield
    except (xpu_core.FormatError, xpu_core.ConfigError) as error:
        text = str(error)
        assert len(text) < 2000
        assert text.replace("\n", "").isprintable()


def edited(content, changes):
    content = bytearray(content)
    for place, length, replacement in changes:
        content[int(place * len(content)) : int(place * len(content)) + length] = replacement
    return bytes(content)


def places(tree):
    for key in list(tree if isinstance(tree, dict) else range(len(tree))):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def with_value(text, place, value):
    found = list(places(tree := json.loads(text)))
    owner, key = found[place % len(found)]
    owner[key] = value
    return json.dumps(tree)


@pytest.mark.parametrize(("name", "read"), [("report.json", xpu_core.Report.load), ("tuning.json", read_tuning)])
def test_stored_json(count, tmp_path, name, read):
    whole = (STORED / name).read_bytes()

    @fuzz(count, st.integers(0, 200), values, edits)
    def attempt(place, value, changes):
        for content in (with_value(whole, place, value).encode(), edited(whole, changes)):
            (tmp_path / name).write_bytes(content)
            with read_or_refused():
                read(tmp_path / name)


def test_a_report_that_opens_can_be_shown_checked_and_saved(count, tmp_path):
    whole, odd = (STORED / "report.json").read_text(), str(tmp_path / "odd.json")
    options = ["-v", "--max-spill=0", f"--baseline={odd}", f"--save-tuning={tmp_path}/t.json"]
    options += [f"--report={tmp_path}/r.{suffix}" for suffix in ("json", "html")]

    @fuzz(count, st.integers(0, 200), scalars)
    def attempt(place, value):
        Path(odd).write_text(with_value(whole, place, value))
        (tmp_path / "t.json").unlink(missing_ok=True)
        assert main(["report", odd, *options]) in (0, 2, 3)


def test_settings(count, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = (STORED / "config.toml").read_bytes()

    @fuzz(count, st.sampled_from([*xpu_core.Config.model_fields, "kernels__a__grf_mode"]), values, edits)
    def attempt(key, value, changes):
        (tmp_path / "pyproject.toml").write_bytes(edited(whole, changes))
        with read_or_refused():
            load_config({}, {})
        (tmp_path / "pyproject.toml").unlink()
        with read_or_refused():
            load_config({key: value}, {})
        text = ascii(value)[1:-1] if isinstance(value, str) else json.dumps(value)
        with read_or_refused(), mock.patch.dict(os.environ, {f"XPU_CORE_{key}": text}):
            load_config({}, {})


def test_journals_and_reproducers(count, tmp_path):
    line = json.dumps({"format": 1, "report": json.loads((STORED / "report.json").read_text()), "ended": True})
    about = json.dumps({"format": 1, "input": "kernel.spv", "request": {"name": "norm"}})

    @fuzz(count, st.integers(0, 200), values, edits)
    def attempt(place, value, changes):
        (tmp_path / "1.jsonl").write_text(with_value(line, place, value) + "\n")
        with read_or_refused():
            read_journal(tmp_path)
        with zipfile.ZipFile(tmp_path / "r.zip", "w", zipfile.ZIP_DEFLATED) as files:
            files.writestr("kernel.spv", "")
            files.writestr("request.json", with_value(about, place, value))
        for content in ((whole := (tmp_path / "r.zip").read_bytes()), edited(whole, changes)):
            (tmp_path / "r.zip").write_bytes(content)
            with read_or_refused():
                read_reproducer(tmp_path / "r.zip")


def test_machine_code_and_its_debug_lines(count):
    class Keep:
        @xpu_core.hookimpl
        def xpu_select_grf(self, build):
            self.binary = build("default").binary

    with xpu_core.activate(target="pvc", plugins=[kept := Keep()]):
        run_norm(128)
    (listing,) = disassemble(kept.binary, Settings(), 60).values()

    @fuzz(count, edits)
    def attempt(changes):
        with read_or_refused():
            read_listing(edited(listing.encode(), changes).decode(errors="replace"))
        with read_or_refused():
            binary = edited(kept.binary, [(at, len(new), new) for at, _, new in changes])
            assert len(read_debug_lines(binary, [0, 400]).frames) == 2


def test_what_compilers_write(count):
    with xpu_core.activate(target="pvc"):
        kernel = run_norm(128)
    spirv, ir = kernel.asm["spv"], kernel.asm["ttir"].encode()

    @fuzz(count, edits)
    def attempt(changes):
        with read_or_refused():
            xpu_core.read_spirv(edited(spirv, [(at, len(new), new) for at, _, new in changes]))
        with contextlib.suppress(UnreadableError):
            assert parse(edited(ir, changes).decode(errors="replace")).name == "module"
