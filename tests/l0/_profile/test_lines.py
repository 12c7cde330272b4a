"""What a profile counts, and at which lines."""

import base64
import collections
import runpy
import shutil
import zlib
from unittest import mock

import pytest

import xpu_core
from support import slow_kernels as kernels
from support.slow_kernels import FLOAT, HALF, build, location, profile
from xpu_core_l0._build import disassembler

ROWS = (kernels.rows, HALF, HALF, 1024, 1024, 1, 1024)


def line(each, mark):
    (found,) = (line for line in each.lines if line.location == location(mark))
    return found


@pytest.mark.parametrize("target", ["bmg", "pvc", "dg2", "mtl", "ptl", "cri"])
def test_the_messages_of_each_family_are_told_apart(target):
    each = profile(kernels.accumulate, FLOAT, FLOAT, 7, 8192, target=target, grf_mode="128")
    assert min(each.counts[kind] for kind in ("spill", "fill", "barrier", "local_load", "local_store")) > 0
    (record,) = build(kernels.accumulate, FLOAT, FLOAT, 7, 8192, target=target, grf_mode="128").kernels
    halves = 2 if target in ("dg2", "mtl") and record.sub_group_size == 32 else 1  # their messages have 16 lanes
    messages = halves * 8192 * 4 // (record.num_warps * record.sub_group_size * 16)
    assert (each.counts["load"], each.counts["store"]) == (messages, messages)
    assert (each.load_width, each.store_width) == (16, 16)
    assert [line.in_loop for line in each.lines if {"load", "store"} & line.counts.keys()] == [True, False]


def test_the_lines_add_up_to_the_kernel_and_to_its_listing():
    each = profile(*ROWS)
    assert sum((collections.Counter(line.counts) for line in each.lines), collections.Counter()) == each.counts
    listing = zlib.decompress(base64.b64decode(each.listing)).decode().splitlines()
    by_line = collections.Counter(int(text.partition("\t")[0]) for text in listing)
    assert by_line == {at: line.counts["instructions"] for at, line in enumerate(each.lines) if line.counts}
    assert not each.in_loop


def test_a_helper_counts_at_its_own_line_and_tritons_functions_at_their_caller():
    each = profile(*ROWS)
    helper = line(each, "helper")
    assert helper.caller == location("call")
    assert helper.counts["barrier"] == each.counts["barrier"]
    assert {line.location.rpartition(":")[0] for line in each.lines} == {kernels.__file__}


def test_matrix_instructions_and_block_messages_count_at_their_operations():
    each = profile(kernels.product, HALF, HALF, FLOAT, 64, "ieee")
    assert (line(each, "dot").counts["dpas"], line(each, "dot").in_loop) == (each.counts["dpas"], True)
    assert line(each, "block load").counts["block_load"] > 0


def test_each_target_has_its_own():
    report = build(kernels.product, HALF, HALF, FLOAT, 64, "ieee", target="bmg,mtl")
    assert {record.target: "dpas" in record.profile.counts for record in report.kernels} == {"bmg": True, "mtl": False}


def test_it_is_cached_and_off_it_reads_nothing_and_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(disassembler, "disassemble", spy := mock.Mock(wraps=disassembler.disassemble))
    records = []
    for wanted, count in [(False, 0), (True, 1), (True, 1)]:
        records += build(*ROWS, settings={"profile": wanted, "cache_dir": tmp_path}).kernels
        assert spy.call_count == count
    off, cold, warm = records
    assert (off.profile, cold.profile, cold.builds, cold.trials) == (None, warm.profile, 0, off.trials)


def test_a_project_that_moved_has_its_lines_where_they_are_now(tmp_path):
    for folder in (tmp_path / "here", tmp_path / 'th\N{LATIN SMALL LETTER E WITH GRAVE}re "too"'):
        folder.mkdir()
        path = shutil.copy(kernels.__file__, folder)
        (finding,) = profile(runpy.run_path(path)["rows"], HALF, HALF, 1027, 1024, 1, 1024).findings
        assert finding.location == location("row load").replace(kernels.__file__, path)


@pytest.mark.parametrize(
    ("listing", "said"),
    [("", "gave no code"), ("nop\nL99:", "stands at offset 16"), ("???", "no instruction"), ("nop", "does not know")],
)
def test_a_listing_that_is_not_understood_gives_a_note_and_no_counts(listing, said, tmp_path):
    class StandInDisassembler:
        @xpu_core.hookimpl
        def xpu_disassemble(self):
            return {"accumulate": listing}

    settings = {"plugins": [StandInDisassembler()]}
    (record,) = build(kernels.accumulate, FLOAT, FLOAT, 7, 8192, grf_mode="128", settings=settings).kernels
    assert (record.profile, said in record.notes[-1]) == (None, True)


def test_it_needs_a_target():
    with pytest.raises(xpu_core.ConfigError, match="Name a target"):
        xpu_core.activate(device="cpu", profile=True)
