"""Passing predictions on, as a CSV file or as sorted copies."""

import shutil

import pytest

import keras_convnets as kc
from tests.support import read_csv, small


def test_the_spreadsheet_has_every_probability_and_runs_nothing(shapes, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    small(kc.VGG11, classes=["=1+1", "@sum", "rosé"]).save("m.keras")
    shutil.copy(shapes / "val/top/0.png", "+cmd.png")
    (tmp_path / "empty.png").touch()
    for _ in range(2):
        assert cli("predict", "+cmd.png", "empty.png", "-m", "m.keras", "--csv", "out.csv")[0] == 1
    good, bad = read_csv(tmp_path / "out.csv")
    assert (
        list(good) == ["file", "answer", "error", "'=1+1", "'@sum", "rosé"]
        and good["file"] == "'+cmd.png"
    )
    expected = kc.predict("m.keras", "+cmd.png")[0].probabilities
    assert list(map(float, list(good.values())[3:])) == pytest.approx(expected, abs=1e-6)
    assert (
        bad["error"] == "the file is empty"
        and (tmp_path / "out.csv").read_bytes()[:3] == b"\xef\xbb\xbf"
    )
    (tmp_path / "labels.csv").write_text("file,label\n")
    assert (
        "not an earlier CSV"
        in cli("predict", "+cmd.png", "-m", "m.keras", "--csv", "labels.csv")[2]
    )


def test_sorting_never_overwrites_repeats_or_leaves_its_folder(shapes, tmp_path):
    model = small(kc.VGG11, classes=["../up", "b", "c"])
    model.get_layer("predictions").bias.assign([99, 0, 0])
    folder = tmp_path / "sorted/%2E.%2Fup"
    folder.mkdir(parents=True)
    (folder / "0.png").write_text("precious")
    files = sorted(shapes.glob("val/*/0.png"))
    for _ in range(2):
        kc.predict(model, files, sort_into=tmp_path / "sorted")
    copies = sorted(path for path in tmp_path.rglob("*") if path.is_file())
    assert [path.relative_to(folder).name for path in copies] == [
        "0-2.png",
        "0-3.png",
        "0-4.png",
        "0.png",
    ]
    assert [path.read_bytes() for path in copies] == [*(f.read_bytes() for f in files), b"precious"]
