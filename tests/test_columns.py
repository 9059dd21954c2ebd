"""Which column of a table has which role, in the layouts that public data sets use."""

import json
from collections import Counter

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import keras_convnets as kc
from keras_convnets.data.examples import Example, LabelHint
from keras_convnets.data.sources.opening import open_data
from tests.label_tables import (  # noqa: F401
    FILES,
    IDS,
    PAIRS,
    PETS,
    QUARTER,
    ROWS,
    SKIN,
    asked,
    asked_about,
    folder,
    rows_of,
    summary,
    table,
)
from tests.support import write_csv

# ruff: noqa: F811  (the fixtures are imported)


def sizes(data):
    return {split: len(examples) for split, examples in data.splits.items()}


def labels(data):
    return Counter(own for _, own, _ in summary(data).values())


@pytest.mark.parametrize("label", [{"label": PETS}, {"cat": [1, 0], "dog": [0, 1]}])
@pytest.mark.parametrize(
    "split",
    [
        {"is_valid": QUARTER},
        {"isVal": [0, 0, 0, 1.0]},
        {"holdout set": ["", "", "", "yes"]},
        {"held_out": [0, 0, 0, 1]},
        {"is_training_image": [1, 1, 1, 0]},
        {"train": [1, 1, 1, 0], "val": [0, 0, 0, 1]},
        {"data set": ["train", "Train", "train", "valid"]},
        {"fold": ["train", "train", "train", "val"], "is_valid": QUARTER},
    ],
)
def test_a_split_is_found_by_its_flag_or_its_cells(label, split, table):
    data = open_data(table({"path": FILES, **label, **split}))
    assert summary(data) == {
        n: ("validation" if n % 4 == 3 else "train", (PETS[n % 2],), None) for n in IDS
    }


def test_imagenettes_label_is_asked_for_and_its_flag_is_the_split(table):
    noisy = {f"noisy_labels_{share}": PETS for share in (0, 1, 5)}
    question, data = asked(table({"path": FILES, **noisy, "is_valid": QUARTER[::-1]}))
    assert question.endswith("--columns label:noisy_labels_0")
    assert sizes(data) == {"validation": 3, "train": 9} and len(labels(data)) == 2


def test_a_flag_that_may_mean_something_else_is_asked_about(table):
    assert "most images" in asked(table({"path": FILES, "label": PETS, "valid": [1, 1, 0]}))[0]
    classes = {"path": FILES, "bus": [1, 0, 1], "car": [1, 1, 0]}
    assert "split or a class" in asked(table(classes | {"test": [0, 0, 0, 1]}))[0]
    assert "train" in open_data(table(classes | {"train": [0, 0, 0, 1]})).roles["label"]
    question, data = asked(table(classes | {"is_blurry": QUARTER}))
    assert "'is_blurry' may be no class" in question and data.roles["label"] == ["bus", "car"]


@pytest.mark.parametrize("flags", [[0, 0, 0, "x"], ["", "", "", "x"], ["F", "F", "F", "T"]])
def test_an_odd_cell_does_not_hide_a_flag(flags, table):
    path = table({"path": FILES, "label": PETS, "is_valid": flags})
    assert "is_valid is " in asked_about(path)
    data = open_data(path, columns="yes:x,yes:T,no:F")
    assert sizes(data) == {"train": 9, "validation": 3}


def test_unknown_headings_over_ids_are_a_header_and_no_title(table):
    assert asked_about(table({"id_code": IDS, "level": [0, 4]})).endswith("label:level")
    assert asked_about(table({"Image": FILES, "Id": PETS})).endswith("label:Id")


def test_folds_and_row_numbers_are_no_classes_and_a_fold_can_validate(table):
    path = table({"": IDS, "id": IDS, "cat": [1, 0], "dog": [0, 1], "kfold": [0, 0, 1]})
    data = open_data(path)
    assert data.roles["ignore"] == ["Unnamed: 0", "kfold"] and not data.several_labels
    assert data.reading[-1].endswith("--columns split:kfold,val:0")
    assert sizes(open_data(path, columns="split:kfold,val:1")) == {"train": 8, "validation": 4}


def test_celebas_minus_one_is_no_and_its_partition_is_asked_about(table):
    columns = {"image_id": FILES, "Bald": [1, -1], "Smiling": [1, 1, -1], "Young": [-1]}
    expected = {("Bald", "Smiling"): 4, ("Smiling",): 4, ("Bald",): 2, (): 2}
    assert labels(open_data(table(columns))) == expected
    assert labels(open_data(table(columns), columns="label:Smiling")) == {("1",): 8, ("0",): 4}
    path = table(columns | {"partition": [0, 0, 0, 1, 2, 0]})
    assert "val:CELL,test:CELL" in asked(path)[0]
    assert list(sizes(open_data(path, columns="val:1,test:2")).values()) == [8, 2, 2]


def test_chexperts_minus_one_is_asked_about_once_for_all_columns(table):
    findings = {"Edema": [1, -1, -1, 1, 0, 1], "Lung Opacity": [1.0, "", 0.0, 1.0, 1.0, -1.0]}
    path = table({"Path": FILES, "Sex": ["Male", "Female"], **findings, "Fracture": [1, ""]})
    question, data = asked(path)
    assert "'Edema', 'Lung Opacity'" in question and "Fracture" not in question
    assert summary(data)[1][1] == () and data.roles["ignore"] == ["Sex"]
    assert summary(open_data(path, columns="yes:-1"))[1][1] == ("Edema",)


@pytest.mark.parametrize("odd", [1, 5, 11])
def test_no_share_of_odd_cells_drops_a_class_in_silence(odd, table):
    cells = ["?"] * odd + [1] * (ROWS - odd)
    with pytest.raises(kc.UserError, match=r"line 2, bird is '\?', not 0 or 1"):
        open_data(table({"path": FILES, "cat": [1, 0], "dog": [0, 1], "bird": cells}))


def test_ham10000s_label_is_asked_for_and_its_lesion_is_the_group(table):
    columns = {"lesion_id": PAIRS, "image_id": IDS, "dx": PETS, "dx_type": ["histo", "a", "b"]}
    path = table(columns | {"age": [80.0, 45.0], "sex": [0, 1, 1]})
    question, data = asked(path)
    assert question.endswith("--columns label:dx")
    assert [group for _, _, group in summary(data).values()] == PAIRS
    assert data.reading[:2] == [
        f"Columns of {path}: path 'image_id'; label 'dx'; no split; group 'lesion_id'.",
        "Ignored columns: 'dx_type', 'age', 'sex'.",
    ]
    assert not open_data(path, columns="label:dx,ignore:lesion_id").roles["group"]


def test_nihs_columns_are_found_by_their_cells(table):
    findings = ["Mass|Hernia", "No Finding"]
    columns = {"Image Index": FILES, "Finding Labels": findings, "Follow-up #": [0, 0, 1, 1]}
    _, data = asked(table(columns | {"Patient ID": PAIRS, "Patient Age": [58, 81]}))
    assert summary(data)[0] == ("train", ("Hernia", "Mass"), "P00")


@pytest.mark.parametrize(
    ("ids", "group"),
    [
        ({"PatientID": PAIRS}, ["PatientID"]),
        ({"study_id": PAIRS, "subject": [p[:2] for p in PAIRS]}, ["subject"]),
        ({"ID_tree": PAIRS}, ["ID_tree"]),
        ({"Part No.": PAIRS, "Shot No.": [1, 1, 2, 2]}, ["Part No."]),
        ({"patient_id": IDS}, []),
        ({"patient_id": ["unknown", "NA", ""]}, []),
        ({"taxon_id": [7, 9]}, []),
        ({"grid": PAIRS}, []),
    ],
)
def test_an_id_is_the_group_if_it_repeats_within_a_label(ids, group, table):
    assert open_data(table({"path": FILES, "label": PETS, **ids})).roles["group"] == group


def test_all_doubts_are_one_question(table):
    columns = {"scan": FILES, "overlay": FILES, "grade": [0, 1, 2], "split": ["train", "dev"]}
    question, data = asked(table(columns | {"site_id": [1, 2], "camera_id": [1, 1, 2, 2]}))
    assert len(question.splitlines()) == 2 and sizes(data) == {"train": 6, "validation": 6}
    assert [data.roles[role] for role in ("path", "label", "group")] == [
        ["scan"],
        ["grade"],
        ["site_id"],
    ]


@pytest.mark.parametrize(
    ("columns", "path"),
    [
        ({"id_code": IDS, "label": PETS}, "id_code"),
        ({"id": range(100, 112), "picture": FILES, "label": PETS}, "picture"),
        ({"": FILES, "label": PETS}, "Unnamed: 0"),
        ({"image": IDS, "mask": FILES, "label": PETS}, "image"),
    ],
)
def test_the_path_is_the_column_that_names_the_images(columns, path, table):
    assert open_data(table(columns)).roles["path"] == [path]


def test_two_label_headings_are_asked_about_unless_they_agree(table):
    assert open_data(table({"path": FILES, "target": [0, 1], "class": PETS})).roles["label"]
    assert "'class', 'target'" in asked(table({"path": FILES, "target": QUARTER, "class": PETS}))[0]
    classes = {"bottle": [1, 0, 0], "label": [0, 1, 0], "cap": [0, 0, 1]}
    assert len(labels(asked(table({"filename": FILES, **classes}))[1])) == 3


@pytest.mark.parametrize(
    "label",
    [
        {"label": ["cat", "dog", ""]},
        {"label": ["cat", "dog", "_not_sure"], "split": ["train", "train", ""]},
        {"cat": [1, 0, ""], "dog": [0, 1, ""]},
        {"Unlabeled": [0, 0, 1], "cat": [1, 0, 0], "dog": [0, 1, 0]},
    ],
)
def test_an_empty_label_is_an_unlabelled_image(label, table, folder):
    data = open_data(table({"path": FILES, **label}))
    assert labels(data) == {("cat",): 4, ("dog",): 4} and not data.several_labels
    assert data.unlabelled == [Example(str(folder / "images" / file), ()) for file in FILES[2::3]]


def test_an_unlabelled_image_keeps_its_group(table):
    data = open_data(table({"path": FILES, "label": ["cat", "dog", ""], "group": PAIRS}))
    assert [example.group for example in data.unlabelled] == PAIRS[2::3]


def test_with_several_labels_an_empty_one_is_none_unless_its_whole_split_is_empty(table):
    columns = {"path": FILES, "tags": ["a|b", "", "a", ""], "split": ["train"] * 3 + ["test"]}
    data = open_data(table(columns))
    assert sizes(data) == {"train": 9} and labels(data)[()] == len(data.unlabelled) == 3


def test_a_label_that_may_be_a_missing_value_is_asked_about(table):
    path = table({"path": FILES, "label": ["EU", "AS", "NA"]})
    assert len(asked(path)[1].unlabelled) == 4
    assert ("NA",) in labels(open_data(path, columns="class:NA"))


def test_a_run_reads_its_table_the_same_way_again_and_any_other_as_it_is(table, folder):
    path = table({"path": FILES, "label": ["x"], "dx": PETS, "bush": PAIRS, "fold": [0, 1, 2]})
    first = open_data(path, columns={"label": "DX", "group": "bush", "split": "fold", "val": 2})
    remembered = json.loads(json.dumps(first.columns))
    assert summary(open_data(path, remembered=remembered)) == summary(first)
    assert labels(open_data(path, remembered=remembered, columns="label:label")) == {("x",): ROWS}
    other = table({"file": FILES, "class": PETS}, "other.csv")
    assert open_data(other, remembered=remembered).columns.keys() == {"val"}
    assert open_data(folder, remembered=remembered).splits
    assert open_data(other, validation=path, columns="label:dx").columns == {"label": ["dx"]}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("label:lable", "no column 'lable'. Did you mean 'label'"),
        ("lable:label", "Unknown role"),
        ("label", "ROLE:NAME"),
        ("label:label,ignore:label", "two roles"),
    ],
)
def test_a_mistake_in_columns_is_named(columns, message, table):
    with pytest.raises(kc.UserError, match=message):
        open_data(table({"path": FILES, "label": PETS}), columns=columns)


def test_columns_needs_a_table_that_has_them(table, folder):
    path = table({"path": FILES, "label": PETS})
    with pytest.raises(kc.UserError, match="goes with a label table"):
        open_data(folder, columns="label:dx")
    with pytest.raises(kc.UserError, match="Neither table"):
        open_data(path, validation=path, columns="group:bush")


@pytest.mark.parametrize("as_json", [False, True])
def test_check_shows_the_reading(as_json, table, cli):
    path = table({"path": FILES, "label": PETS, "patient": PAIRS, "\x1b[2Jnote": ["x"]})
    output = cli("check", path, *["--json"] * as_json)[1]
    assert "label 'label'; no split; group 'patient'" in output and "\x1b" not in output
    assert not as_json or json.loads(output)["columns"]["ignore"] == ["\x1b[2Jnote"]


@given(st.permutations(list(SKIN)), st.permutations(IDS), st.booleans())
def test_the_order_of_rows_and_columns_changes_nothing(folder, names, order, index):
    header, *rows = rows_of(SKIN)
    frame = pd.DataFrame(rows, columns=header)
    frame.iloc[order][names].to_csv(folder / "t.csv", index=index)
    assert summary(open_data(folder / "t.csv")) == summary(open_data(frame, images=folder))


@given(st.text("ab ,:'\"é$", min_size=1).map(str.strip).filter(bool))
def test_any_heading_can_be_pasted_back(folder, heading):
    path = write_csv(folder / "t.csv", rows_of({"path": FILES, heading: PETS}))
    assert asked(path)[1].roles["label"] == [heading]


@given(st.lists(st.lists(st.sampled_from([1, 0, -1, ""]), min_size=1), min_size=2, max_size=4))
def test_class_columns_are_read_whole_or_asked_about(folder, cells):
    columns = {f"class {'abcd'[n]}": own for n, own in enumerate(cells)}
    _, *rows = table = rows_of({"path": FILES, **columns})
    try:
        data = open_data(write_csv(folder / "t.csv", table), hint=LabelHint(several=True))
    except kc.UserError:
        return
    for number, (_, own, _) in summary(data).items():
        yes = tuple(name for name, cell in zip(columns, rows[number][1:], strict=True) if cell == 1)
        assert own == yes


@pytest.mark.parametrize("name", ["person", "animal", "lesion", "skin fold", "index"])
def test_a_class_may_be_called_as_an_id_or_a_fold_is(name, table):
    data = open_data(table({"path": FILES, "bus": [1, 0], "car": [1, 1, 0], name: [0, 1, 1, 1]}))
    assert data.roles["label"] == ["bus", "car", name] and not data.roles["group"]


def test_an_id_of_0_and_1_among_classes_is_asked_about(table):
    path = table({"path": FILES, "cat": [1, 0], "dog": [0, 1], "site_id": [0, 0, 1]})
    assert asked_about(path).endswith("--columns ignore:site_id")


def test_a_class_of_mostly_words_is_asked_about(table):
    path = table({"path": FILES, "cat": [1, 0], "dog": [0, 1], "bird": ["u", "maybe", "?", 1]})
    assert "bird is 'u', not 0 or 1" in asked_about(path)


def test_ticks_are_proposed_as_yes(table):
    question, data = asked(table({"path": FILES, "cat": ["x", ""], "dog": ["", "x"]}))
    assert question.endswith("--columns yes:x") and labels(data) == {("cat",): 6, ("dog",): 6}


def test_the_documented_headings_win_over_other_columns(table):
    columns = {"path": FILES, "label_name": ["x", "y"], "category": PETS, "group": ["NA", "EU"]}
    splits = {"first_split": ["train", "test"], "split": ["val", "train", "train"]}
    assert summary(open_data(table(columns | splits)))[0] == ("validation", ("cat",), "NA")


def test_a_split_in_other_words_is_asked_about_and_no_test_is_proposed_for_training(table):
    columns = {"path": FILES, "label": PETS}
    assert asked_about(table(columns | {"purpose": ["train", "holdout"]})).endswith("val:holdout")
    _, data = asked(table(columns | {"Usage": ["Training", "PublicTest", "PrivateTest"]}))
    assert sizes(data) == {"train": 4, "validation": 4, "test": 4}
    assert "ignore:valid" in asked_about(table(columns | {"valid": [1]}))


def test_a_gap_among_true_and_false_is_in_no_split(folder):
    frame = pd.DataFrame({"path": FILES[:3], "label": "cat", "is_valid": [True, False, None]})
    with pytest.raises(kc.UserError, match="line 4: the split is empty"):
        open_data(frame, images=folder)


def test_a_group_with_a_point_between_thousands_is_not_that_of_a_smaller_number(table):
    data = open_data(table({"path": FILES, "label": PETS, "group": ["1", "1.0", "1.000"]}))
    assert [summary(data)[number][2] for number in range(3)] == ["1", "1", "1.000"]


def test_our_own_csv_file_is_known_in_capitals(table):
    data = open_data(table({"FILE": FILES, "ANSWER": [*PETS, ""], "ERROR": [""], "CAT": [0.5]}))
    assert labels(data) == {("cat",): 4, ("dog",): 4} and len(data.unlabelled) == 4


def test_a_number_is_one_label_and_one_group_however_it_is_written(table):
    cells = ["12", "1.2E+01", "\uff11\uff12", "012", "1E5", "1.5E+00"]
    read = summary(open_data(table({"path": FILES, "label": cells, "group": cells})))
    expected = ["12", "12", "12", *cells[3:]]
    assert [read[number][1:] for number in range(6)] == [((name,), name) for name in expected]
