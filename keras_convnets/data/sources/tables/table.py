"""From a label table, in a file or a DataFrame, to a data set."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.data.classes import class_key, in_class_order, plain_number
from keras_convnets.data.examples import (
    NONE_OF_THESE,
    SPLIT_NAMES,
    TRAIN,
    DataSet,
    Example,
    LabelHint,
    Problem,
)
from keras_convnets.data.sources.tables import headings, own_labels, own_predictions
from keras_convnets.data.sources.tables.columns import ROLES, Columns, as_option
from keras_convnets.data.sources.tables.image_paths import ImageFinder, MissingFile
from keras_convnets.data.sources.tables.joined_labels import HOW_TO_STATE
from keras_convnets.data.sources.tables.label_file import parse_table, read_table
from keras_convnets.data.sources.tables.role_inference import (
    has_class_columns,
    infer_roles,
    is_known_id,
)
from keras_convnets.data.sources.tables.roles import Roles, named
from keras_convnets.data.sources.tables.row_labels import (
    LEAST_SHARE_WITH_SEVERAL,
    Labels,
    RowLabels,
    from_class_columns,
    from_label_column,
)
from keras_convnets.data.sources.tables.split_columns import row_splits


def read_label_table(
    source: Any, images: Path | None, hint: LabelHint, stated: Columns, defaults: Columns
) -> DataSet:
    """Read a file, or a pandas or Polars DataFrame as its CSV would be.

    The columns in `stated` must exist. Those in `defaults` count where they do.
    """
    is_file = isinstance(source, Path)
    finder = ImageFinder(images or (source.parent if is_file else Path()), is_stated=bool(images))
    if is_file:
        table = read_table(source, defaults | stated, finder)
    else:
        table = parse_table(_as_csv(source), "the DataFrame", defaults | stated, finder)
    roles = Roles(table, stated, defaults)
    if own_predictions.is_predictions(table):
        hint = own_predictions.give_roles(roles, hint)
    elif own_labels.is_own(table):
        hint = own_labels.give_roles(roles, hint)
    infer_roles(roles, finder, hint)
    data = _data_set(roles, finder, hint)
    if is_file:
        data.location, data.images_folder = str(source), str(images) if images else None
    _describe(data, roles)
    return data


def _as_csv(frame: Any) -> str:
    if hasattr(frame, "write_csv"):
        return frame.write_csv()
    return frame.to_csv(index=frame.index.name not in (None, *frame.columns))


def _data_set(roles: Roles, finder: ImageFinder, hint: LabelHint) -> DataSet:
    table, cells, groups = roles.table, roles.cells("path"), _groups(roles)
    _require_whole_cells(roles)
    read = from_class_columns if has_class_columns(roles, hint) else from_label_column
    labels, several = read(roles, hint)
    for row in (
        own_predictions.unanswered_rows(table) if own_predictions.is_predictions(table) else ()
    ):
        labels[row] = labels[row] or None
    if not any(labels) and not several:
        raise UserError(f"{table.where(0)}: the label is empty, and no other row has one.")
    data = DataSet(None, {}, several_labels=several)
    unlabelled: list[Example] = []
    for split, rows in _rows_by_split(roles, labels).items():
        words = [name for name, meant in SPLIT_NAMES.items() if meant == split]
        if not roles["split"]:  # train.csv's images are in train/
            words = headings.words(Path(table.source).stem.lower())
        paths = finder.locate([cells[row] for row in rows], words, table.source)
        # A part without a single label, such as a competition's test set, has not been labelled.
        is_labelled = split and (any(labels[row] for row in rows) or not any(labels))
        for row, path in zip(rows, paths, strict=True):
            example = _example(path, labels[row] or (), groups[row])
            if example.labels == (NONE_OF_THESE,) and not several:
                data.foreign.append(example)
            elif split and is_labelled and labels[row] is not None:
                data.splits.setdefault(split, []).append(example)
            else:
                unlabelled.append(example)
    if hint.several is not False:
        _join_rows_of_one_image(data, table.source)
    _set_aside_unlabelled(data, unlabelled)
    return data


def _groups(roles: Roles) -> list[str | None]:
    """Each row's group. Among ids "NA" is a missing one; among other names it may be a region."""
    cells = roles.cells("group")
    are_ids = any(map(headings.is_id, roles.headings("group")))
    known = [cell for cell in set(cells) if cell and (is_known_id(cell) or not are_ids)]
    # 7.000 may be seven thousand.
    groups = {cell: cell if cell.endswith(".000") else plain_number(cell) for cell in known}
    return list(map(groups.get, cells))


def _require_whole_cells(roles: Roles) -> None:
    table = roles.table
    if "" in (paths := roles.cells("path")):
        raise UserError(f"{table.where(paths.index(''))}: the path is empty.")
    for role in ("path", "label", "split", "group"):
        for column in roles[role]:
            if broken := next((c for c in column.values if "\n" in c or "\r" in c), None):
                where = table.where(column.cells.index(broken))
                raise UserError(f"{where}: the {role} spans lines. Is a quote left open above?")


def _rows_by_split(roles: Roles, labels: RowLabels) -> dict[str | None, list[int]]:
    """Only an unlabelled row may be in no split."""
    rows = defaultdict(list)
    splits = row_splits(roles["split"], roles.stated) if roles["split"] else [TRAIN] * len(labels)
    for row, split in enumerate(splits):
        if split is None and labels[row]:
            problem = "is empty" if len(roles["split"]) == 1 else "columns do not name one split"
            raise UserError(f"{roles.table.where(row)}: the split {problem}.")
        rows[split].append(row)
    return rows


def _example(path: str, labels: Labels, group: str | None) -> Example:
    fetch = partial(_report_missing, path) if isinstance(path, MissingFile) else None
    return Example(str(path), labels, fetch, group)


def _report_missing(path: MissingFile) -> NoReturn:
    nearly = f", but there is {path.nearly}" if path.nearly else ""
    raise ImageError(f"no such file or directory{nearly}")


def _join_rows_of_one_image(data: DataSet, source: str) -> None:
    """A table may have a row for each of an image's labels."""
    joined: dict[str, dict[str, Example]] = {split: {} for split in data.splits}
    with_several = set()
    for split, examples in data.splits.items():
        for example in examples:
            first = joined[split].setdefault(example.name, example)
            if first is example:
                continue
            known = set(map(class_key, first.labels))
            if more := [label for label in example.labels if class_key(label) not in known]:
                with_several |= {example.name} if known else set()
                labels = tuple(in_class_order([*first.labels, *more]))
                joined[split][example.name] = replace(first, labels=labels)
    if with_several and not data.several_labels:
        labelled = sum(bool(e.labels) for by_name in joined.values() for e in by_name.values())
        if len(with_several) < max(2, LEAST_SHARE_WITH_SEVERAL * labelled):
            raise UserError(
                f"In {source}, {min(with_several)} has rows with different labels. Is that a "
                f"slip, or may images have several? {HOW_TO_STATE}"
            )
        data.several_labels = True
    if data.several_labels:
        data.splits = {split: list(by_name.values()) for split, by_name in joined.items()}


def _set_aside_unlabelled(data: DataSet, unlabelled: list[Example]) -> None:
    """An empty label means "none of the classes" only where an image may have several."""
    for split, examples in () if data.several_labels else data.splits.items():
        unlabelled += [example for example in examples if not example.labels]
        data.splits[split] = [example for example in examples if example.labels]
    labelled = {example.name for examples in data.splits.values() for example in examples}
    for name, example in {e.name: e for e in unlabelled if e.name not in labelled}.items():
        if example.fetch:
            data.unused.append(Problem(name, "listed without a label, and there is no such file"))
        else:
            data.unlabelled.append(example)


def _describe(data: DataSet, roles: Roles) -> None:
    """Record which column had which role, for people and for a later reading."""
    roles.give("ignore", roles.free)
    data.columns, data.roles = roles.stated, {role: roles.headings(role) for role in ROLES}
    parts = [f"{role} {named(roles[role])}" if roles[role] else f"no {role}" for role in ROLES[:-1]]
    data.reading.append(f"Columns of {roles.table.source}: {'; '.join(parts)}.")
    if roles["ignore"]:
        data.reading.append(f"Ignored columns: {named(roles['ignore'])}.")
    if meanings := {key: cells for key, cells in roles.stated.items() if key not in ROLES}:
        data.reading.append(f"As stated: {as_option(meanings)}")
    group = roles.headings("group")
    if group and "group" not in roles.stated and headings.is_id(group[0]):
        data.reading.append(
            f"Images that share {group[0]!r} stay on one side of every split. If they need not: "
            + as_option(roles.stated | {"ignore": [*roles.stated.get("ignore", ()), *group]})
        )
    folds = [c for c in roles["ignore"] if headings.is_fold(c.heading) and c.values]
    if folds and not roles["split"] and folds[0].heading not in roles.stated.get("ignore", ()):
        fold = {"split": [folds[0].heading], "val": [min(folds[0].values)]}
        data.reading.append(f"To validate on one fold: {as_option(roles.stated | fold)}")
