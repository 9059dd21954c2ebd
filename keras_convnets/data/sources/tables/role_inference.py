"""Choosing the columns for the roles that the user has not stated."""

from collections.abc import Sequence

from keras_convnets.core.errors import UserError, some_of
from keras_convnets.data.examples import LabelHint
from keras_convnets.data.sources.folders import has_image_suffix
from keras_convnets.data.sources.tables import headings
from keras_convnets.data.sources.tables.class_columns import (
    are_one_hot,
    is_nearly_yes_no,
    is_yes_no,
    number,
    odd_cells,
    settle_minus_one,
    without_flags,
)
from keras_convnets.data.sources.tables.columns import stated_cells
from keras_convnets.data.sources.tables.image_paths import ImageFinder
from keras_convnets.data.sources.tables.label_file import Column
from keras_convnets.data.sources.tables.roles import Roles, named
from keras_convnets.data.sources.tables.split_columns import choose_split

# What R, pandas, databases and Excel write for a missing value.
MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "null", "?"}
_TICKS = {"x", "X", "\N{CHECK MARK}", "\N{HEAVY CHECK MARK}"}


def infer_roles(roles: Roles, finder: ImageFinder, hint: LabelHint) -> None:
    """Give a role to each column that plainly has one, and ask about the rest."""
    if not roles["path"]:
        _choose_path(roles, finder)
    if not roles["label"]:
        _choose_headed_label(roles)
    if not roles["group"]:
        roles.give("group", roles.headed(headings.GROUP)[:1])
    choose_split(roles)
    if not roles["label"]:
        _choose_other_label(roles)
    _check_label_cells(roles, hint)
    if not roles["group"]:
        _choose_id_as_group(roles)
    _require_one_meaning(roles)
    roles.require_no_doubt()


def has_class_columns(roles: Roles, hint: LabelHint) -> bool:
    """Whether the label is a yes or no for each class, and not a name in one column."""
    first, *others = roles["label"]
    if others or headings.letters(first.heading) in (*headings.LABEL, "answer"):
        return bool(others)
    are_names = not hint.several and first.values[:1] and first.values[0].lower() in ("yes", "no")
    return is_yes_no(first, roles.assumed) and not are_names


def _choose_path(roles: Roles, finder: ImageFinder) -> None:
    headed = roles.headed(headings.PATH)
    files = [c for c in roles.free if c not in headed and any(map(has_image_suffix, c.values[:1]))]
    if len(headed + files) == 1:
        return roles.give("path", headed + files)
    # Any column may hold ids, but so many files are numbered that row numbers would find some.
    others = [c for c in roles.free if not headings.is_index(c.heading) and c not in headed + files]
    if found := next((column for column in headed if finder.count(column.values)), None):
        return roles.give("path", [found])
    for columns in (files, [] if headed else others):
        counts = [finder.count(column.values) for column in columns]
        best = [c for c, count in zip(columns, counts, strict=True) if 0 < count == max(counts)]
        if len(best) > 1:
            return roles.doubt(f"The images could be in {named(best)}.", "path", best[:1])
        if best:
            return roles.give("path", best)
    if headed + files:  # none is found, which is reported for each file
        return roles.give("path", (headed + files)[:1])
    guess = max(others or roles.table.columns, key=lambda column: len(column.values))
    question = f"The header row has no path, and no column names images in {finder.folder}."
    return roles.doubt(f"{question} If they are elsewhere, pass --images.", "path", [guess])


def _choose_headed_label(roles: Roles) -> None:
    if not (headed := roles.headed(headings.LABEL)):
        return
    best, *others = [column for column in headed if column.values] or headed
    rivals = [c for c in others if not _determines(c, best) or not _determines(best, c)]
    classes = [c for c in roles.free if is_yes_no(c, roles.assumed)]
    if rivals and headings.letters(best.heading) != "label":
        roles.doubt(f"The label could be in {named([best, *rivals])}.", "label", [best])
    elif best in classes and len(classes) > 2 and are_one_hot(classes, roles.assumed):
        roles.doubt(f"{named([best])} could be the label or one of the classes.", "label", classes)
    else:
        roles.give("label", [best])


def _choose_other_label(roles: Roles) -> None:
    """Class columns need no question, unless another column could as well be the label."""
    free = [
        column
        for column in roles.free
        if column.values
        and not _numbers_rows(column)
        and not headings.is_fold(column.heading)
        and headings.letters(column.heading) not in headings.PATH
    ]
    ticked = [c for c in free if _TICKS.issuperset(c.values) and "" in c.cells]
    ticked = [column for column in ticked if not is_yes_no(column, roles.assumed)]
    if ticks := sorted({cell for column in ticked for cell in column.values}):
        roles.doubt(f"In {named(ticked)}, {some_of(ticks)} could mean yes.", "yes", ticks)
    # The cells decide, for `person` and `lesion` head classes as well as ids.
    classes = [column for column in free if is_yes_no(column, roles.assumed)]
    no_ids = [column for column in free if not headings.is_id(column.heading)]
    odd = [column for column in no_ids if is_nearly_yes_no(column, roles.assumed)]
    likely = [c for c in free if c not in classes and headings.suggests_label(c.heading)]
    possible = [c for c in no_ids if c not in classes + likely and _is_categorical(c)]
    if len(classes) > 1 and are_one_hot(classes, roles.assumed):
        likely = []
    if classes and odd and not likely:
        roles.doubt(odd_cells(odd, roles)[0], "ignore", odd)
        possible = [column for column in possible if column not in odd]
    if classes and not likely and (len(classes) > 1 or not possible):
        return roles.give("label", without_flags(classes, roles))
    if not (options := likely + classes + possible or [c for c in roles.free if c.values]):
        raise UserError(
            f"{roles.table.source} needs a column called label, or a 0/1 column for each class."
        )
    question = f"The header row names no label, which could be in {named(options)}."
    return roles.doubt(question, "label", options[:1])


def _numbers_rows(column: Column) -> bool:
    return headings.is_index(column.heading) and (len(column.values) > 2 or len(column.cells) <= 2)


def _is_categorical(column: Column) -> bool:
    """Whether its cells recur, and are names or whole numbers."""
    recurs = len(column.values) < sum(map(bool, column.cells))
    return recurs and len(column.values) > 1 and not any(number(c) % 1 > 0 for c in column.values)


def _check_label_cells(roles: Roles, hint: LabelHint) -> None:
    columns = roles["label"]
    if has_class_columns(roles, hint):
        if odd := [c for c in columns if c.values and not is_yes_no(c, roles.assumed)]:
            question, cells = odd_cells(odd, roles)
            roles.doubt(f"Several label columns each hold yes or no. {question}", "no", cells[:5])
        return settle_minus_one(columns, roles)
    known = {name.lower() for name in hint.names}.union(
        *(stated_cells(roles.assumed, meaning) for meaning in ("class", "unlabelled"))
    )
    if cells := [cell for cell in columns[0].values if cell.lower() in MISSING - known]:
        question = f"The label {some_of(cells)} could mean none, or be a class (class:{cells[0]})."
        roles.doubt(question, "unlabelled", cells)
    return None


def is_known_id(cell: str) -> bool:
    return cell.lower() not in MISSING and cell.lower() not in ("", "unknown")


def _choose_id_as_group(roles: Roles) -> None:
    ids = [
        column
        for column in roles.free
        if headings.is_id(column.heading) and not headings.suggests_label(column.heading)
    ]
    labels = list(zip(*(column.cells for column in roles["label"]), strict=True)) if ids else []
    repeating = [c for c in ids if _repeats_within_a_label(c, labels, roles.cells("path"))]
    if not repeating:
        return
    # A patient holds lesions and studies, and keeping patients apart keeps those apart too.
    best, *others = sorted(
        repeating, key=lambda column: (not headings.is_person(column.heading), len(column.values))
    )
    if all(
        _determines(other, best) and (headings.is_person(best.heading) or _determines(best, other))
        for other in others
    ):
        roles.give("group", [best])
    else:
        roles.doubt(f"The group could be in {named([best, *others])}.", "group", [best])


def _repeats_within_a_label(
    ids: Column, labels: Sequence[tuple[str, ...]], paths: Sequence[str]
) -> bool:
    """Whether images of one label share an id. One that numbers the classes does not count."""
    images = {row for row in zip(ids.cells, labels, paths, strict=True) if is_known_id(row[0])}
    pairs = {(cell, label) for cell, label, _ in images}
    labelled = [label for _, label in pairs if any(label)]
    return len(images) > len(pairs) and len(labelled) > len(set(labelled))


def _determines(first: Column, second: Column) -> bool:
    """Whether rows that agree in the first column always agree in the second."""
    pairs = {pair for pair in zip(first.cells, second.cells, strict=True) if all(pair)}
    return len(pairs) == len({cell for cell, _ in pairs})


def _require_one_meaning(roles: Roles) -> None:
    ignored, seen = set(roles["ignore"]), set()
    used = {
        heading for role in ("path", "label", "split", "group") for heading in roles.headings(role)
    }
    for column in roles.table.columns:
        if column.heading in used and column not in ignored:
            if column.heading in seen:
                raise UserError(f"{roles.table.source}: two columns are called {column.heading!r}.")
            seen.add(column.heading)
