"""Finding wrong labels, and comparing models."""

import json
import re
import shutil

import pytest
import scipy.stats

import keras_convnets as kc
from tests.support import CLASSES, TINY, read_csv, small, write_csv, write_shapes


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
        and "is better than" in (tmp_path / "c.html").read_text()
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


def test_a_run_shows_and_remembers_how_its_table_was_read(shapes, transfer, tmp_path, cli):
    files = sorted(shapes.glob("train/*/*"))
    rows = [
        (f"{f.parent.name}{int(f.stem) // 2}", f, f.parent.name, "ab"[int(f.stem) % 2])
        for f in files
    ]
    table = write_csv(tmp_path / "skin.csv", [("lesion_id", "image_id", "dx", "sex"), *rows])
    run, settings = tmp_path / "run", [f"--set={key}={value}" for key, value in transfer.items()]
    command = ["train", table, "-o", run, "--recipe=linear-probe", *settings]
    status, _, errors = cli(*command)
    assert status == 1 and "--columns" in errors
    status, output, errors = cli(*command, "--columns", "label:dx")
    assert status == 0 and all(name in errors for name in ("lesion_id", "image_id", "dx", "sex"))
    assert int(re.search(r"48 images in (\d+) groups", output)[1]) <= 24
    assert cli(*command)[1] == output
    assert kc.evaluate(run, table).classes.names == tuple(CLASSES)
    assert kc.export(run, tmp_path / "m.onnx", quantize="int8", min_agreement=0).labelled
    assert kc.check(table, columns="label:sex").counts.keys() == {"a", "b"}


def test_sorting_into_the_input_does_not_read_its_own_output(solved_run, copy, cli):
    command = ["predict", copy / "val", "-m", solved_run, "--sort-into", copy / "val/sorted"]
    for _ in range(2):
        status, output, _ = cli(*command, "--csv", copy / "answers.csv")
        assert status == 0 and len(output.splitlines()) == 1
        assert len(read_csv(copy / "answers.csv")) == 21
