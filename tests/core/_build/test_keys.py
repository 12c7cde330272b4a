"""What changes a key."""

from xpu_core._build.keys import code_of

fresh = code_of.__wrapped__


def test_any_file_of_a_package_counts_and_its_time_does_not(tmp_path, monkeypatch):
    (tmp_path / "keyed/inner").mkdir(parents=True)
    (tmp_path / "keyed/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    keys = []
    for text in ("A = 1", "A = 2", "A = 1"):
        (tmp_path / "keyed/inner/deep.py").write_text(text)
        keys.append(fresh("keyed"))
    assert keys[0] == keys[2] != keys[1]


def test_code_that_cannot_be_read_never_hits():
    assert fresh("sys") != fresh("sys")
