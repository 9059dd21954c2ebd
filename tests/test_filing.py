"""Passing predictions on, as a CSV file or as sorted copies."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_convnets as kc
from keras_convnets.core.specs import Classes
from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.class_folders import class_of_folder, folder_name
from keras_convnets.data.sources.opening import open_data
from keras_convnets.inference.ensemble import Ensemble
from keras_convnets.inference.filing import sorted_into, written_to_csv
from keras_convnets.inference.prediction import Prediction, predictions
from keras_convnets_cli import printing
from tests.support import read_csv, small, write_shapes


def test_the_spreadsheet_has_every_probability_and_runs_nothing(shapes, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    small(kc.VGG11, classes=["=1+1", "@sum", "rosé"]).save("m.keras")
    shutil.copy(shapes / "val/top/0.png", "+cmd.png")
    (tmp_path / "empty.png").touch()
    for _ in range(2):
        assert cli("predict", "+cmd.png", "empty.png", "-m", "m.keras", "--csv", "out.csv")[0] == 1
    good, bad = read_csv(tmp_path / "out.csv")
    assert (
        list(good) == ["file", "answer", "error", "novelty", "'=1+1", "'@sum", "rosé"]
        and good["file"] == "'+cmd.png"
    )
    expected = kc.predict("m.keras", "+cmd.png")[0].probabilities
    assert list(map(float, list(good.values())[4:])) == pytest.approx(expected, abs=1e-6)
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


def answered(folder, answers, classes):
    """A prediction for each answer, of files that differ and are all called 0.png."""
    results = []
    for number, answer in enumerate(answers):
        file = folder / f"in/{number}/0.png"
        file.parent.mkdir(parents=True)
        file.write_text(str(number))
        shares = np.full(len(classes), 1 / len(classes))
        results.append(Prediction(str(file), [], shares, None, answer, 2 * (answer is None)))
    return results


def labels_by_content(data):
    labels = {int(Path(e.name).read_text()): e.labels for e in data.splits["train"]}
    return labels | {int(Path(e.name).read_text()): None for e in data.unlabelled}


ODD_CLASSES = ["_not_sure", "_NO_LABEL", "CON", "nul.txt", "a/b", "=1", "'=1", "-1", "label", "NA"]


@pytest.mark.parametrize("as_csv", [False, True])
@pytest.mark.parametrize(
    "answers",
    [
        [*ODD_CLASSES, None, "apple", "pie", "apple pie", None, "file", "error", "test"],
        [["a"], ["a", "b c"], [], None, ["b c"], ["a", "b c"]],
    ],
)
def test_our_own_output_reads_back_as_it_was_answered(answers, as_csv, tmp_path):
    expected = [(a,) if isinstance(a, str) else a and tuple(a) for a in answers]
    classes = Classes.named(sorted({label for own in expected for label in own or ()}))
    results, path = answered(tmp_path, answers, classes), tmp_path / ("t.csv" if as_csv else "out")
    list(written_to_csv(results, classes, path) if as_csv else sorted_into(results, path))
    assert labels_by_content(open_data(path)) == {
        number: () if own == [] else own for number, own in enumerate(expected)
    }


def test_a_csv_file_written_to_another_folder_finds_its_images(tmp_path, monkeypatch, solved_run):
    write_shapes(tmp_path / "work/photos", 2, 0)
    monkeypatch.chdir(tmp_path / "work")
    results = kc.predict(solved_run, "photos", csv=tmp_path / "out/answers.csv")
    novelties = [float(row["novelty"]) for row in read_csv(tmp_path / "out/answers.csv")]
    assert novelties == pytest.approx([result.novelty for result in results], abs=1e-6)
    assert all(novelties)
    check = kc.check(tmp_path / "out/answers.csv")
    assert check.ok and len(check.unlabelled) == sum(not result.answer for result in results)


def test_no_label_is_unlabelled_for_a_model_of_one_class_each(tmp_path):
    list(sorted_into(answered(tmp_path, [["a"], []], "a"), tmp_path / "out"))
    data = open_data(tmp_path / "out", hint=LabelHint(several=False))
    assert labels_by_content(data) == {0: ("a",), 1: None}


@given(st.text("aCONcon1 ._%2F/:", min_size=1) | st.sampled_from([*ODD_CLASSES, "COM1", "Aux"]))
def test_each_class_has_a_folder_of_its_own_that_windows_allows(name):
    folder = folder_name(name)
    assert class_of_folder(folder) == name and not set(folder) & set("/:")
    assert folder.split(".")[0].strip().upper() not in (
        "",
        "CON",
        "NUL",
        "AUX",
        "COM1",
        "_NOT_SURE",
    )


def test_sorting_files_of_one_name_opens_each_a_fixed_number_of_times(tmp_path, monkeypatch):
    results, touched, touch = answered(tmp_path, ["a"] * 60, "a"), Counter(), Path.touch
    monkeypatch.setattr(Path, "touch", lambda p, **k: touched.update([p]) or touch(p, **k))
    for _ in range(2):
        list(sorted_into(results, tmp_path / "out"))
    assert len(list(tmp_path.glob("out/a/*"))) == 60 and set(touched.values()) == {2}


@pytest.mark.parametrize("inside", ["sorted", "."])
def test_sorting_does_not_read_its_own_copies(inside, tmp_path):
    write_shapes(tmp_path, 3, 0, ["day 1"])
    ensemble = Ensemble([kc.open_predictor(small(kc.VGG11))], None, None, "float32")
    folder = tmp_path / inside
    for _ in range(2):
        results = list(sorted_into(predictions(ensemble, tmp_path, 1, folder), folder))
        assert len(results) == 3
    again = folder / results[0].answer
    assert list(predictions(ensemble, again, 1, folder))


def test_with_a_csv_file_only_totals_and_errors_are_printed(tmp_path, capsys):
    results = [*answered(tmp_path, ["a", "a", None], "a"), Prediction("x.png", error="empty")]
    assert printing.predictions(results, False, Path("t.csv")) == 1
    output, errors = capsys.readouterr()
    assert output == "Wrote t.csv: 2 answered, 1 not sure, 1 unusable\n" and "x.png" in errors
