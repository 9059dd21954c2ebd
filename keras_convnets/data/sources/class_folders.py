"""The folder in which a class's images are kept, and the class that a folder stands for."""

import re
from urllib.parse import unquote

NOT_SURE, NO_LABEL = "_not_sure", "_no_label"

_UNLABELLED = (NOT_SURE, "unlabelled", "unlabeled")
_UNSAFE = re.compile(
    r'[\x00-\x1f<>:"/\\|?*%]'  # what some file system forbids, or reads as a path
    r"|^[.]|[. ]$"  # what hides a folder, and what Windows drops
    r"|^(?=(?:con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[0-9¹²³]) *(?:\.|$))."  # its devices
    rf"|^(?=(?:{'|'.join([*_UNLABELLED, NO_LABEL])})$).",
    re.IGNORECASE,
)


def means_unlabelled(name: str) -> bool:
    return name.lower() in _UNLABELLED


def folder_name(class_name: str) -> str:
    """A name that every system allows and that is no other class's, by percent-encoding."""
    return _UNSAFE.sub(lambda match: f"%{ord(match[0]):02X}", class_name)


def class_of_folder(name: str) -> str:
    """The inverse of `folder_name`. A name that it would not have written stays as it is."""
    return unquote(name) if folder_name(unquote(name)) == name else name
