"""Predictions for the images a user names."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.core.files import PathLike
from keras_convnets.data.images.decoding import ImageLike
from keras_convnets.data.sources.class_folders import NO_LABEL, NOT_SURE, folder_name
from keras_convnets.data.sources.folders import files_in
from keras_convnets.inference.ensemble import Ensemble, Result

Images = ImageLike | Iterable[ImageLike]


class Guess(NamedTuple):
    name: str
    label: str
    probability: float


@dataclass(frozen=True)
class Prediction:
    """What a model makes of one image. For an unusable file, `error` says why and `top` is empty.

    `answer` is the decision to act on: a class name, a list of them from a model for several
    labels, or None for an image unlike the training data. `top` lists the likeliest classes
    whatever the decision. `novelty` is above 1 for such an image, or None if it is not measured.
    """

    file: str | None
    top: list[Guess] = field(default_factory=list)
    probabilities: np.ndarray | None = field(default=None, repr=False, compare=False)
    error: str | None = None
    answer: str | list[str] | None = None
    novelty: float | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        if self.error:
            raise ImageError(f"{self.file}: {self.error}")
        return self.top[0].label

    def to_dict(self) -> dict[str, Any]:
        """What `predict --json` prints."""
        if self.error:
            return {"file": self.file, "error": self.error}
        keys = ("class", "label", "probability")
        return {
            "file": self.file,
            "answer": self.answer,
            "top": [dict(zip(keys, guess, strict=True)) for guess in self.top],
        }


def file_name(image: ImageLike) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike) else None


def list_images(images: Images, skipped: Collection[Path] = ()) -> list[ImageLike]:
    """One entry per image: a batch is taken apart, and a folder stands for its files.

    The `skipped` folders are left out where they lie inside a given one.
    """
    given: Any = images
    single = isinstance(given, str | bytes | bytearray | os.PathLike | Image.Image)
    if hasattr(given, "shape"):
        given = np.asarray(given)
        single = given.ndim != 4 and given.dtype.kind not in "OSU"
    listed: list[ImageLike] = []
    for image in [given] if single else given:
        if file_name(image) and Path(image).is_dir():
            if not (files := files_in(Path(image), skipped)) and not files_in(Path(image)):
                raise UserError(f"There are no images in {image}.")
            listed += files
        else:
            listed.append(image)
    return listed


def prediction_of(file: str | None, result: Result, ensemble: Ensemble, top: int) -> Prediction:
    outputs = ensemble.outputs
    classes, probabilities = outputs.classes, result.probabilities[-1]
    ranked = np.argsort(-probabilities, kind="stable")
    guesses = [
        Guess(classes.names[i], classes.labels[i], float(probabilities[i])) for i in ranked[:top]
    ]
    answered = [classes.names[i] for i in ranked[result.decisions[-1][ranked]]]
    answer: str | list[str] | None
    if outputs.several_labels:
        answer = None if result.novelty[-1] > 1 else answered
    else:
        answer = answered[0] if answered else None
    judges = any(member.judges_novelty for member in ensemble.members)
    novelty = float(result.novelty[-1]) if judges else None
    return Prediction(file, guesses, probabilities, answer=answer, novelty=novelty)


def predictions(
    ensemble: Ensemble, images: Images, top: int = 5, sort_into: PathLike | None = None
) -> Iterator[Prediction]:
    """`sort_into` is where copies of the images go. Earlier copies there are not read again."""
    if top < 1:
        raise UserError(f"top must be 1 or more; got {top}.")
    names = ["", NOT_SURE, NO_LABEL, *map(folder_name, ensemble.outputs.classes.names)]
    copies = set() if sort_into is None else {Path(sort_into, name).resolve() for name in names}
    sources = list_images(images, copies)
    for index, (source, result) in enumerate(zip(sources, ensemble.run(sources), strict=True)):
        file = file_name(source)
        if not isinstance(result, ImageError):
            yield prediction_of(file, result, ensemble, top)
        elif file is None and not isinstance(source, bytes):  # a fault in the calling program
            raise ImageError(f"Image {index}: {result}")
        else:
            yield Prediction(file, error=str(result))
