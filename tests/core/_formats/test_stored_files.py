"""Files as released versions wrote them. A folder in `stored` never changes; a new format gets a new one."""

import json
import shutil
from pathlib import Path

import pytest

import xpu_core

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda f: f.name
)


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_report_opens_whole(folder):
    report = xpu_core.Report.load(folder / "report.json")
    assert holds(report.model_dump(mode="json"), json.loads((folder / "report.json").read_text()))


def test_a_tuning_file_survives_being_saved_again(folder, tmp_path):
    copy = Path(shutil.copy(folder / "tuning.json", tmp_path))
    xpu_core.Report(device="cpu", target=None, kernels=()).save_tuning(copy)
    assert holds(json.loads(copy.read_text())["kernels"], json.loads((folder / "tuning.json").read_text())["kernels"])


def test_a_config_with_every_key_loads(folder, tmp_path, monkeypatch):
    shutil.copy(folder / "config.toml", tmp_path / "pyproject.toml")
    shutil.copy(folder / "tuning.json", tmp_path)
    monkeypatch.chdir(tmp_path)
    with xpu_core.activate() as runtime:
        assert (runtime.config.target, runtime.config.cache_max_bytes) == ("pvc,dg2", 500_000_000)
        assert runtime.config.for_kernel("attn_forward").grf_mode == "256"
