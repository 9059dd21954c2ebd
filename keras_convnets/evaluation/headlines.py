"""The sentences that open a report, counted by the answers that `predict` gives."""

from collections import Counter

from keras_convnets.data.classes import indicators
from keras_convnets.evaluation.metrics import NOT_SURE
from keras_convnets.evaluation.results import Results

_MAX_PROMISES = 3


def headlines(results: Results) -> list[str]:
    """The one that matters most comes first: what the model was trained not to miss, if any."""
    labels, answers = results.labels, results.by_image
    right, unsure = int(answers.are_right(labels).sum()), int(answers.unsure.sum())
    several = results.outputs.several_labels
    overall = (
        f"{right:,} of {results.images:,} images "
        f"{'get exactly their labels' if several else 'are answered right'}; "
        f"{results.images - right - unsure:,} wrong and {unsure:,} not sure."
    )
    promised = [*_passed_as_normal(results), *_missed(results)]
    if several:
        missing, extra = (labels & ~answers.decided).sum(), (answers.decided & ~labels).sum()
        by_label = f"{missing:,} of {labels.sum():,} labels are missing, and {extra:,} are extra."
        return [*promised, overall, by_label]
    if promised or len(results.classes) == 2:
        return [*(promised or _confusions(results)), overall]
    return [overall, *(f"The commonest mistake: {text}" for text in _confusions(results)[:1])]


def _missed(results: Results) -> list[str]:
    """For the classes with a promised recall, unless so many have one that none stands out."""
    names, outputs, sentences = results.classes.labels, results.outputs, []
    numbers = [number for number, _ in outputs.recalls if number != outputs.normal]
    for number in numbers if len(numbers) <= _MAX_PROMISES else ():
        has, said = (
            indicators(targets, len(names))[:, number]
            for targets in (results.labels, results.by_image.decided)
        )
        if has.any():
            sentences.append(
                f"{(has & ~said).sum():,} of {has.sum():,} {names[number]} images are missed. "
                f"False alarms: {(said & ~has).sum():,}."
            )
    return sentences


def _passed_as_normal(results: Results) -> list[str]:
    if (normal := results.outputs.normal) is None:
        return []
    names, name = results.classes.labels, results.classes.labels[normal]
    is_normal, passes = results.labels == normal, results.by_image.decided == normal
    others = f"{names[1 - normal]} images" if len(names) == 2 else "images of other classes"
    counts = [
        (passes[~is_normal], f"{others} pass as {name}"),
        (~passes[is_normal], f"{name} images are held back"),
    ]
    return [f"{hits.sum():,} of {len(hits):,} {text}." for hits, text in counts if len(hits)]


def _confusions(results: Results) -> list[str]:
    """The two commonest. Of two classes, the rarer one's comes first: it is the one looked for."""
    names, labels = results.classes.labels, results.labels.tolist()
    totals, pairs = Counter(labels), zip(labels, results.by_image.decided.tolist(), strict=True)
    commonest = Counter(pair for pair in pairs if pair[1] not in (pair[0], NOT_SURE)).most_common(2)
    if len(names) == 2:
        commonest.sort(key=lambda item: totals[item[0][0]])
    return [
        f"{count:,} of {totals[true]:,} {names[true]} images are taken for {names[said]}."
        for (true, said), count in commonest
    ]
