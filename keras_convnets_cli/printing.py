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

from keras_convnets.core.console import note, printable

if TYPE_CHECKING:
    from keras_convnets.data.checking import DataCheck
    from keras_convnets.demo import Demo
    from keras_convnets.deployment.exporting import Export
    from keras_convnets.evaluation.comparison import Comparison
    from keras_convnets.evaluation.report import Evaluation
    from keras_convnets.inference.grad_cam import Explanation
    from keras_convnets.inference.prediction import Prediction
    from keras_convnets.training.tuning.trials import Search

_UNWRAPPED_WIDTH = 400
_SHOWN_TRIALS = 10
_SHOWN_CLASSES = 20
_SHOWN_FINDINGS = 20
_ANSWERS = {"right": "Right", "wrong": "Wrong", "unsure": "Not sure"}
_TOP_AND_ANSWERS = "Top-1 goes by the likeliest class; the rest by the answers that predict gives."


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


def _range(interval: Sequence[float]) -> str:
    return "{:.1%} to {:.1%}".format(*interval)


def _counted(result: dict[str, Any]) -> str:
    groups = f" in {result['groups']:,} groups" if result["groups"] < result["images"] else ""
    return f"{result['images']:,} images{groups}"


def _expected(figures: dict[str, Any]) -> None:
    if figures["expected_top1"] != figures["top1"]:
        _line(
            f"Expected top-1 on new images: {figures['expected_top1']:.2%}, since the model "
            "learned from more images than any fold's head"
        )


def _scores(result: dict[str, Any]) -> None:
    if "map" in result:
        _line(f"Mean average precision: {result['map']:.3f}; mean F1: {result['f1']:.2%}")
        return
    interval = _range(result["top1_interval"])
    _line(f"Validation top-1: {result['top1']:.2%} ({interval} at 95%), by the likeliest class")
    _expected(result)
    _line(
        "Answers: {right:.2%} right, {wrong:.2%} wrong, {unsure:.2%} not sure".format(
            **result["answers"]
        )
    )
    _line(
        f"Mean recall of the answers: {result['balanced']:.2%}; baseline: {result['baseline']:.2%}"
    )


def run(folder: Path) -> None:
    from keras_convnets.runs.record import REPORT_FILE, read_record

    result = read_record(folder).get("result")
    if result is None:  # this worker is not the one that writes
        return
    for sentence in result["warnings"]:
        _line(sentence)
    if "images" in result:
        _line(f"{result['model']}: scored on {_counted(result)} from {result['data']}")
        _scores(result)
    for sentence in result["remarks"] + result["thresholds"]:
        _line(sentence)
    if "images" in result:
        _line(f"Report: {folder / REPORT_FILE}")
    _next(
        ["predict", "IMAGE", "-m", folder],
        ["export", "-m", folder, "-o", Path("saved_models", folder.resolve().name)],
    )


def labels(count: int, table: Path, options: Sequence[object]) -> None:
    _line(f"{table} has {count:,} labels.")
    _next(["train", table, "-o", "runs/mine", *options])


def demo(result: Demo) -> None:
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


def search(result: Search, data: Sequence[str]) -> None:
    best = result.ranking[:_SHOWN_TRIALS]
    _table(
        ("Tuning score", "Epochs", "Settings"),
        ((f"{t.val_accuracy:.2%}", t.epochs, t.summary) for t in best),
    )
    _line(f"Best recipe: {result.recipe}")
    _next(["train", *data, "-o", "runs/best", "--recipe", result.recipe])


def _answer(result: Prediction) -> str:
    """The decision, where it is not simply the likeliest class."""
    if result.answer is None:
        return "not sure; "
    if isinstance(result.answer, list):
        return f"{' + '.join(result.answer) or 'no label'}; "
    return "" if result.answer == result.top[0].name else f"{result.answer}, by its threshold; "


def predictions(results: Iterable[Prediction], as_json: bool, csv: Path | None = None) -> int:
    """A line for each image, or only the totals where the lines go to a CSV file."""
    images = unsure = failed = 0
    for result in results:
        images += 1
        failed += result.error is not None
        unsure += result.error is None and result.answer is None
        if as_json:
            print(json.dumps(result.to_dict()), flush=True)
        elif result.error:
            note(f"Error: {result.file}: {result.error}")
        elif not csv:
            guesses = ", ".join(f"{guess.label} {guess.probability:.1%}" for guess in result.top)
            _line(f"{result.file}: {_answer(result)}{guesses}")
    if csv and not as_json:
        answered = images - unsure - failed
        _line(f"Wrote {csv}: {answered:,} answered, {unsure:,} not sure, {failed:,} unusable")
    return int(failed > 0)


def explanations(results: Sequence[Explanation]) -> int:
    for result in results:
        if result.guess:
            _line(f"{result.overlay}: {result.guess.label} {result.guess.probability:.1%}")
        else:
            note(f"Error: {result.file}: {result.error}")
    return int(any(result.error for result in results))


def evaluation(result: Evaluation, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    _line(f"{_counted(result.to_dict())} from {result.data}")
    columns = {"Model": "{model}", "Protocol": "{protocol}"}
    if result.outputs.several_labels:
        columns |= {"mAP": "{map:.3f}", "Mean F1": "{f1:.2%}"}
    else:
        columns |= {
            "Top-1": "{top1:.2%}",
            "95% interval": "{top1_interval[0]:.1%} to {top1_interval[1]:.1%}",
        }
        columns |= {"Top-5": "{top5:.2%}"} if len(result.classes) > 5 else {}
        columns |= {"Baseline": "{baseline:.2%}", "Mean recall": "{balanced:.2%}"}
    columns |= {heading: f"{{answers[{key}]:.1%}}" for key, heading in _ANSWERS.items()}
    columns["Calibration error"] = "{calibration_error:.1%}"
    rows = [{**row, "ms": 1000 * (row["seconds_per_image"] or 0)} for row in result.rows()]
    if rows[0]["views_per_image"] is not None:
        columns |= {"Views": "{views_per_image:.0f}", "ms/image": "{ms:.1f}"}
    _table(list(columns), ([form.format(**row) for form in columns.values()] for row in rows))
    if not result.outputs.several_labels:
        _expected(rows[-1])
        _line(_TOP_AND_ANSWERS)
    for promise in result.promises():
        _line(promise)


def comparison(result: Comparison, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    first, *others = result.models
    _line(f"{result.shared_images:,} images from {result.data}, in classes that every model has")
    _table(
        (
            "Model",
            *_ANSWERS.values(),
            "Mean recall",
            "Top-1",
            "95% interval",
            f"Top-1 on all {result.images:,}",
        ),
        (
            (
                m.model,
                *(f"{m.answers[key]:.1%}" for key in _ANSWERS),
                f"{m.balanced:.2%}",
                f"{m.top1:.2%}",
                _range(m.top1_interval),
                f"{m.top1_all_classes:.2%}",
            )
            for m in result.models
        ),
    )
    _line(_TOP_AND_ANSWERS)
    for model in others:
        _line(" ".join(model.verdict_against(first)))
        for title, changes in (("Fixed", model.fixed), ("Broken", model.broken)):
            _findings(
                title,
                [f"{c.example.name}: was {c.before}, now {c.after}" for c in changes],
                _SHOWN_FINDINGS,
            )


def _findings(title: str, entries: Sequence[object], limit: int | None = None) -> None:
    _line(f"{title}: {len(entries)}")
    for entry in entries[:limit]:
        _line(f"  {entry}")
    if limit and len(entries) > limit:
        _line("  ... (--json lists them all)")


def export(result: Export, as_json: bool) -> None:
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
    if result.precision == "int8" or result.rank:
        low, high = (100 * share for share in result.accuracy_lost_interval)
        basis = "the labels" if result.labelled else "the model's own probabilities"
        _line(
            f"Top-1 lost, by {basis}: {100 * result.accuracy_lost:.1f} points "
            f"({low:.1f} to {high:.1f} at 95%)"
        )
    if result.estimated:
        _line(
            "The model learned from all these images, so agreement and loss are estimates: its "
            "out-of-fold scores, moved as the export moves each image's."
        )
    if result.rank:
        _line(f"Dense layers factorised at rank {result.rank}")
    if result.float_operations:
        _line(
            "Left in float: " + ", ".join(f"{n} {op}" for op, n in result.float_operations.items())
        )


def data_check(result: DataCheck, as_json: bool) -> int:
    if as_json:
        print(json.dumps(asdict(result)))
        return int(not result.ok)
    for sentence in result.reading:
        _line(sentence)
    splits = list(dict.fromkeys(split for counts in result.counts.values() for split in counts))
    rows = [[name, *(counts.get(s, 0) for s in splits)] for name, counts in result.counts.items()]
    totals = [sum(counts.get(s, 0) for counts in result.counts.values()) for s in splits]
    _table(["Class", *splits], [*rows, ["(all)", *totals]])
    _line("Sizes: " + ", ".join(f"{name} {w}x{h}" for name, (w, h) in result.sizes.items()))
    if result.white_level:
        _line(f"16-bit images will be scaled from 0-{result.white_level}")
    for title, groups in result.duplicate_sections().items():
        is_by_looks = "near-duplicates" in title.lower()
        entries = [(" ~ " if is_by_looks else " = ").join(group) for group in groups]
        _findings(title, entries, _SHOWN_FINDINGS if is_by_looks else None)
    if result.group_leaks:
        _findings("Groups that leak from training into another split", result.group_leaks)
    _findings("Unusable files", result.unusable)
    _findings("Images that are not used", result.unused, _SHOWN_FINDINGS)
    _findings("Class problems", result.class_problems)
    if result.outliers is not None:
        doubts = [
            f"{s.file}: labelled {s.label}, looks like {s.suggested} ({s.confidence:.0%})"
            for s in result.likely_mistakes
        ]
        _findings("Likely wrong labels", doubts, _SHOWN_FINDINGS)
        _findings("Outliers", result.outliers, _SHOWN_FINDINGS)
    return int(not result.ok)


def catalogue() -> None:
    from keras_convnets.inference.protocols import PROTOCOLS
    from keras_convnets.models.pretrained.catalog import WEIGHT_SETS
    from keras_convnets.models.registry import BUILDERS
    from keras_convnets.recipes.loading import built_in_recipes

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
    shown = ", ".join(names if len(names) <= _SHOWN_CLASSES else [*names[:_SHOWN_CLASSES], "..."])
    for key, value in {**summary, "classes": f"{len(names)}: {shown}"}.items():
        _line(f"{key.replace('_', ' ').capitalize()}: {value}")
