"""Progress and notes on standard error, with users' text kept as plain text."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    Task,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

# Control characters, line separators, direction overrides and undecodable file-name bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: object) -> str:
    """Spell out the characters that would steer a terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], str(text))


def note(message: str) -> None:
    console.print(printable(message))


def set_quiet(quiet: bool = True) -> None:
    """Switch all progress bars and notes off, or on again."""
    console.quiet = quiet


class _SpeedColumn(TextColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.speed or 0:,.1f} images/s")


@contextmanager
def progress(title: str, images: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Show a bar with images per second and time left; yield the function that advances it."""
    if images < 2 or not (console.is_terminal or console.is_jupyter):
        yield lambda _count: None
        return
    columns = (BarColumn(), MofNCompleteColumn(), _SpeedColumn(""), TimeRemainingColumn())
    with Progress(title, *columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=images, completed=done)
        yield lambda count: bar.advance(task, count)
