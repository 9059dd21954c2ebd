"""What the heading of a table's column says about its role."""

import re

# The headings that give a role without a question, best first, as `letters` spells them.
PATH = (
    *("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "imagename"),
    *("imgpath", "img", "fname", "filepaths", "filenames", "imageid", "imgid", "id"),
)
LABEL = (
    *("label", "class", "classname", "category"),
    *("labels", "classes", "categories", "tags", "target", "labelname", "classid"),
)
SPLIT = ("split", "set", "subset", "partition")
GROUP = ("group",)

# Words that make a column a likely label, and so the one to propose.
_LABEL_WORDS = {*LABEL, "dx", "diagnosis", "diagnostic", "disease", "finding", "breed", "species"}
_ID_WORDS = {"id", "uid", "uuid"}
_PERSONS = "patient|subject|person|participant|individual|animal"
_NUMBER = "u?id|no|nr|num|number"
_SUBJECT_ID = re.compile(
    f"({_PERSONS}|lesion|case|study|specimen|slide|video|session)({_NUMBER}|code|name)?"
    f"|(part|serial|sample|item|object|plant)({_NUMBER})"
)
_FOLD = re.compile(r"(k|cv|val|valid|test|strat)?\d*folds?(id|\d*)|cv")
_INDEX = re.compile(r"unnamed\d+|index|idx|level\d|rown(r|um|umber)")


def letters(heading: str) -> str:
    """The heading in lower case, without spaces or punctuation."""
    return "".join(filter(str.isalnum, heading.lower()))


def words(name: str) -> list[str]:
    """The words of a name in snake case, camel case or plain text, in lower case."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def suggests_label(heading: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(words(heading))


def is_fold(heading: str) -> bool:
    """Whether it heads fold numbers, as `kfold` and `cv_fold` do and `skin fold` does not."""
    return bool(_FOLD.fullmatch(letters(heading)))


def is_index(heading: str) -> bool:
    """Whether it heads the row numbers that pandas, Polars and R write."""
    return bool(_INDEX.fullmatch(letters(heading)))


def is_id(heading: str) -> bool:
    """Whether it heads identifiers, as `lesion_id`, `StudyUID` and `patient` do."""
    return says_id(heading) or bool(_SUBJECT_ID.fullmatch(letters(heading)))


def says_id(heading: str) -> bool:
    return not _ID_WORDS.isdisjoint(words(heading))


def is_person(heading: str) -> bool:
    return bool(re.match(_PERSONS, letters(heading)))
