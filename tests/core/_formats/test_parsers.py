"""Damaged files given to `inspect` and the SPIR-V reader. The zebin reader has its own fuzzing with the driver."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import xpu_core
from support.kernels import run_norm
from xpu_core._cli.main import main


@pytest.fixture(scope="module")
def spirv():
    with xpu_core.activate():
        return run_norm(128).kernel


def test_the_entry_point_is_read(spirv):
    (entry,) = xpu_core.read_spirv(spirv).entry_points
    assert (entry.name, entry.sub_group_size) == ("norm", 32)
    kinds = [param.kind for param in entry.params]
    assert kinds[:5] == ["ptr", "ptr", "ptr", "int", "float"]
    assert kinds[5:] in (["local"], ["ptr", "local"], ["ptr", "ptr", "local"], ["ptr", "ptr"])  # by Triton's version


def test_every_truncation_is_refused(spirv):
    for length in range(0, len(spirv), 4):
        with pytest.raises(xpu_core.FormatError):
            xpu_core.read_spirv(spirv[:length])


@settings(max_examples=400)
@given(edits=st.lists(st.tuples(st.floats(0, 1), st.binary(max_size=8), st.integers(0, 8)), min_size=1, max_size=4))
def test_a_mutated_module_is_read_or_refused(spirv, edits):
    data = bytearray(spirv)
    for place, replacement, length in edits:
        at = int(place * len(data))
        data[at : at + length] = replacement.ljust(length, b"\xff")[:length] if length % 2 else replacement
    try:
        module = xpu_core.read_spirv(bytes(data))
    except xpu_core.FormatError:
        return
    assert 20 + sum(4 + 4 * len(operands) for _, operands in module.instructions) == len(data)


@pytest.mark.parametrize(("command", "limit"), [("inspect", "256 MiB"), ("report", "1024 MiB"), ("rebuild", "256 MiB")])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, capsys, command, limit):
    with open(tmp_path / "vast", "wb") as file:
        file.truncate(1 << 40)
    assert main([command, str(tmp_path / "vast")]) == 2
    assert limit in capsys.readouterr().err


def test_a_pipe_is_refused_and_not_waited_for(tmp_path, capsys):
    os.mkfifo(tmp_path / "pipe")
    assert main(["inspect", str(tmp_path / "pipe")]) == 2
    assert "not a regular file" in capsys.readouterr().err
