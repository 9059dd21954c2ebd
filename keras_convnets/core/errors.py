"""The errors a user can put right, as opposed to faults of this package."""

import difflib
import importlib
from collections.abc import Collection, Iterable
from types import ModuleType


class UserError(ValueError):
    """Bad input or settings. The message names the cause and what would work."""


class ImageError(UserError):
    """One image is unusable; the others in the job may be fine."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the closest known word, or nothing."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def require_choice(what: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        hint = suggest(str(value), map(str, choices))
        options = ", ".join(map(repr, choices))
        raise UserError(f"Unknown {what} {value!r}.{hint} Choose from {options}.")


def some_of(names: Collection[str], limit: int = 5) -> str:
    """Name the first few, so that a message stays short on a large data set."""
    shown = ", ".join(repr(name) for name in list(names)[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def install_advice(extra: str) -> str:
    return f'In the keras_convnets checkout, run: pip install ".[{extra}]"'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This needs {error.name}, which is not installed. {install_advice(extra)}"
        ) from error
