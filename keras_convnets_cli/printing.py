"""Results on standard output. Users' text is printed as text, never as markup."""

import json
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from keras_convnets.console import note, printable

if TYPE_CHECKING:
    from keras_convnets.data.checking import DataCheck
    from keras_convnets.demo import Demo
    from keras_convnets.deployment.exporting import Export
    from keras_convnets.evaluation.results import Evaluation
    from keras_convnets.inference.grad_cam import Explanation
    from keras_convnets.inference.prediction import Prediction
    from keras_convnets.training.tuning import Search

_UNWRAPPED_WIDTH = 400
_SHOWN_TRIALS = 10
_SHOWN_CLASSES = 20


def _line(text: object = "") -> None:
    print(printable(text), flush=True)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(
        *(Column(text, overflow="fold") for text in headings),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
    )
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH
    console.print(table)


def _next(*commands: Sequence[object]) -> None:
    _line("Next:")
    for command in commands:
        _line(f"  keras-convnets {shlex.join(map(str, command))}")


def run(folder: Path) -> None:
    from keras_convnets.training.logs import read_history
    from keras_convnets.training.run_folder import HISTORY_FILE, REPORT_FILE
    from keras_convnets.training.schedule import best_epoch

    history = read_history(folder / HISTORY_FILE)
    best = history[best_epoch(history)]
    _line(f"Validation top-1: {best['val_accuracy']:.2%}, at epoch {best['epoch']:.0f}")
    _line(f"Report: {folder / REPORT_FILE}")
    _next(
        ["predict", "IMAGE", "-m", folder],
        ["export", "-m", folder, "-o", Path("saved_models", folder.resolve().name)],
    )


def demo(result: "Demo") -> None:
    export(result.export, as_json=False)
    _line()
    rows = ((p.file, p.label, f"{p.top[0].probability:.0%}") for p in result.predictions)
    _table(("Image", "The export says", "Probability"), rows)
    _line()
    _line(f"Top-1 on {result.evaluation.images:,} test images: {result.evaluation.top1:.1%}")
    _line(f"Report: {result.report}")
    _next(
        ["explain", result.images, "-m", result.folder, "-o", result.folder / "explained"],
        ["train", "YOUR_FOLDER", "-o", "runs/mine"],
    )


def search(result: "Search", data: str) -> None:
    best = sorted(result.trials, key=lambda trial: trial.rank, reverse=True)[:_SHOWN_TRIALS]
    _table(
        ("Top-1", "Epochs", "Settings"),
        ((f"{t.val_accuracy:.2%}", t.epochs, t.summary) for t in best),
    )
    _line(f"Best recipe: {result.recipe}")
    _next(["train", data, "-o", "runs/best", "--recipe", result.recipe])


def predictions(results: Iterable["Prediction"], as_json: bool) -> int:
    failed = False
    for result in results:
        failed |= result.error is not None
        if as_json:
            print(json.dumps(result.to_dict()), flush=True)
        elif result.error:
            note(f"Error: {result.file}: {result.error}")
        else:
            _line(
                f"{result.file}: " + ", ".join(f"{g.label} {g.probability:.1%}" for g in result.top)
            )
    return int(failed)


def explanations(results: Sequence["Explanation"]) -> int:
    for result in results:
        if result.guess:
            _line(f"{result.overlay}: {result.guess.label} {result.guess.probability:.1%}")
        else:
            note(f"Error: {result.file}: {result.error}")
    return int(any(result.error for result in results))


def evaluation(result: "Evaluation", as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    _line(f"{result.images:,} images from {result.data}")
    _table(
        ("Model", "Protocol", "Top-1", "95% interval", "Top-5", "Views", "ms/image"),
        (
            (
                row["model"],
                row["protocol"],
                f"{row['top1']:.2%}",
                "{:.1%} to {:.1%}".format(*row["top1_interval"]),
                f"{row['top5']:.2%}",
                f"{row['views_per_image']:.0f}",
                f"{1000 * row['seconds_per_image']:.1f}",
            )
            for row in result.rows()
        ),
    )


def export(result: "Export", as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    _line(
        f"Wrote {result.path}: {result.precision}, {result.bytes / 1e6:.1f} MB, "
        f"{result.latency_ms:.1f} ms per image"
    )
    _line(
        f"Agreement with the model: {result.agreement:.1%} of {result.images} images; "
        f"probabilities differ by at most {result.max_difference:.2g}"
    )
    if result.rank:
        _line(f"Dense layers factorised at rank {result.rank}")
    if result.float_operations:
        _line(
            "Left in float: " + ", ".join(f"{n} {op}" for op, n in result.float_operations.items())
        )


def data_check(result: "DataCheck", as_json: bool) -> int:
    if as_json:
        print(json.dumps(asdict(result)))
        return int(not result.ok)
    splits = list(dict.fromkeys(split for counts in result.counts.values() for split in counts))
    rows = [[name, *(counts.get(s, 0) for s in splits)] for name, counts in result.counts.items()]
    totals = [sum(counts.get(s, 0) for counts in result.counts.values()) for s in splits]
    _table(["Class", *splits], [*rows, ["(all)", *totals]])
    _line("Sizes: " + ", ".join(f"{name} {w}x{h}" for name, (w, h) in result.sizes.items()))
    if result.white_level:
        _line(f"16-bit images will be scaled from 0-{result.white_level}")
    serious = {tuple(group) for group in result.leaks + result.conflicts}
    sections: dict[str, Sequence[object]] = {
        "Duplicates that leak from training into another split": list(
            map(" = ".join, result.leaks)
        ),
        "Duplicates with different labels": list(map(" = ".join, result.conflicts)),
        "Other duplicates": [" = ".join(g) for g in result.duplicates if tuple(g) not in serious],
        "Unusable files": result.unusable,
        "Class problems": result.class_problems,
    }
    for title, entries in sections.items():
        _line(f"{title}: {len(entries)}")
        for entry in entries:
            _line(f"  {entry}")
    return int(not result.ok)


def catalogue() -> None:
    from keras_convnets.inference.protocols import PROTOCOLS
    from keras_convnets.models.registry import BUILDERS
    from keras_convnets.pretrained.catalog import WEIGHT_SETS
    from keras_convnets.training.recipe import built_in_recipes

    _line(f"Networks: {', '.join(BUILDERS)}")
    weights = [(r.name, f"{r.top1:.2f}", r.licence, r.url) for r in WEIGHT_SETS]
    for headings, rows in (
        (("Weights", "Published top-1", "Licence", "Source"), weights),
        (("Recipe", "Use"), list(built_in_recipes().items())),
        (("Protocol", "Views"), list(PROTOCOLS.items())),
    ):
        _line()
        _table(headings, rows)


def description(summary: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(summary))
        return
    names = summary["classes"]
    shown = ", ".join(names[:_SHOWN_CLASSES]) + ", ..." * (len(names) > _SHOWN_CLASSES)
    for key, value in {**summary, "classes": f"{len(names)}: {shown}"}.items():
        _line(f"{key.replace('_', ' ').capitalize()}: {value}")
