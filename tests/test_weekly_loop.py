"""Finding wrong labels, comparing models, and passing predictions on."""

import json
import shutil

import pytest
import scipy.stats

import keras_convnets as kc
from tests.support import CLASSES, TINY, read_csv, small, write_shapes


def test_planted_wrong_labels_come_first_and_the_data_is_left_alone(
    copy, transfer, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr("keras_convnets.recipes.schema.Recipe.input_size", (32, 32))
    (copy / "train/top/0.png").rename(copy / "train/bottom/was-top.png")
    (copy / "val/upright/0.png").rename(copy / "val/top/was-upright.png")
    before = sorted(copy.rglob("*"))
    files = ["--csv", tmp_path / "labels.csv", "--report", tmp_path / "labels.html"]
    status, output, _ = cli("check", copy, "--labels", "--weights", transfer["weights"], *files)
    rows = read_csv(tmp_path / "labels.csv")
    assert (status, list(rows[0]), len(rows)) == (
        0,
        ["file", "label", "suggested", "confidence"],
        69,
    )
    assert all(row["file"].endswith(f"was-{row['suggested']}.png") for row in rows[:2])
    confidences = [float(row["confidence"]) for row in rows]
    assert confidences == sorted(confidences, reverse=True) and "was-top.png" in output
    assert (tmp_path / "labels.html").read_text().count("data:image/jpeg") >= 2
    assert "inside the data folder" in cli("check", copy, "--report", copy / "r.html")[2]
    assert sorted(copy.rglob("*")) == before


def test_compare_pairs_the_answers_and_lists_what_was_fixed_and_broken(run, shapes, tmp_path, cli):
    untrained = small(kc.VGG11, classes=["upright", "top", "bottom"])
    untrained.save(tmp_path / "old.keras")
    wrong = {p.file for p in kc.predict(untrained, shapes / "val") if f"/{p.label}/" not in p.file}
    arguments = [
        "compare",
        shapes,
        "-m",
        tmp_path / "old.keras",
        "-m",
        run,
        "--report",
        tmp_path / "c.html",
    ]
    _, new = json.loads(cli(*arguments, "--json")[1])["models"]
    assert {change["file"] for change in new["fixed"]} == wrong and new["broken"] == []
    assert new["p_value"] == pytest.approx(2 * scipy.stats.binom.cdf(0, len(wrong), 0.5))
    assert (
        f"Fixed: {len(wrong)}" in cli(*arguments)[1]
        and "better" in (tmp_path / "c.html").read_text()
    )


def test_compare_allows_a_new_class_and_never_uses_a_training_image(
    solved_run, copy, transfer, tmp_path
):
    write_shapes(tmp_path / "more", 10, 7, [*CLASSES, "frame"])
    for file in (tmp_path / "more").glob("*/*"):
        (copy / "train" / file.parent.name).mkdir(exist_ok=True)
        shutil.copy(file, copy / "train" / file.parent.name / f"new-{file.name}")
    kc.train(copy / "train", tmp_path / "stepped", **TINY)
    result = kc.compare([solved_run, tmp_path / "stepped"], copy / "train")
    assert (
        result.models[0].missing_classes == ["frame"] and result.shared_images < result.images < 20
    )
    assert all(
        "new-" in change.example.name for change in result.models[1].fixed + result.models[1].broken
    )

    # Two solved heads have learned from every image, so their out-of-fold scores are compared.
    kc.train(copy / "train", tmp_path / "solved", recipe="linear-probe", **transfer)
    result = kc.compare([solved_run, tmp_path / "solved"], copy / "train")
    assert (result.shared_images, result.images) == (
        78,
        88,
    ) and "solved without it" in result.notes[0]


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
