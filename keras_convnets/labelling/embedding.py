"""Embedding a folder for labelling, all at once or while a page is already in use."""

import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from keras_convnets.core.console import note
from keras_convnets.core.errors import UserError
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.parallel import chunks
from keras_convnets.core.specs import Classes
from keras_convnets.data.examples import Example
from keras_convnets.data.images.image_set import PixelCache
from keras_convnets.data.images.survey import Checked, announce, survey
from keras_convnets.data.near_duplicates import unit_rows
from keras_convnets.features.embedding import Embedder, ImageView
from keras_convnets.features.scaled import ScaledFeatures
from keras_convnets.features.teacher import joint_vectors, teacher_embedder
from keras_convnets.labelling.advice import Embedded
from keras_convnets.labelling.label_table import file_key
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runtime.replicas import Replicas, choose_strategy
from keras_convnets.training.framing import framing_for
from keras_convnets.training.holdout import unlabelled_groups
from keras_convnets.training.network import Network
from keras_convnets.training.solving import embedder_for

_STEP = 64  # images


class FolderEmbedder:
    """Embeds images as `train` would, so that a later run finds them in the cache."""

    def __init__(self, recipe: Recipe) -> None:
        if not recipe.solves_head:
            raise UserError("Choosing images to label needs pretrained weights and a solved head.")
        self._recipe = recipe.with_settings({"views": 1, "freeze": "backbone"}).for_this_machine()
        self._images: list[Checked] = []
        self._embedders: tuple[Embedder, Embedder | None] | None = None

    def _start(self, images: Sequence[Checked]) -> tuple[Embedder, Embedder | None]:
        """The first images choose the input's shape."""
        pixels, replicas = PixelCache(framing_for(self._recipe, 0), 0), Replicas(choose_strategy())
        pixels.settle(images, [])
        spec, unused_outputs = pixels.framing.spec, OutputSpec(Classes.named(["a", "b"]))
        network = Network(self._recipe, unused_outputs, spec, replicas)
        return embedder_for(network, pixels), teacher_embedder(
            self._recipe, spec.white_level, replicas
        )

    def add(self, examples: Sequence[Example], aloud: bool = True) -> None:
        """Unusable files are named and skipped."""
        usable, problems = survey(examples)
        announce(problems)
        if not usable:
            return
        own, teacher = self._embedders = self._embedders or self._start(usable)
        images = [replace(x, position=place) for place, x in enumerate(usable, len(self._images))]
        items = [ImageView(image, 0) for image in images]
        own.add(items, "images" if aloud else None)
        if teacher:
            teacher.add(items, "images for the teacher" if aloud else None)
        self._images += images

    def embedded(self) -> Embedded | None:
        """All that was added so far, in an order that does not depend on the files' names."""
        if not self._embedders:
            return None
        own, teacher = self._embedders
        images = sorted(self._images, key=lambda image: image.digest)
        return Embedded(
            [file_key(image.example.name) for image in images],
            unit_rows(joint_vectors(own, teacher, images)),
            unlabelled_groups(images, ScaledFeatures.fit(own.store, images), self._recipe.group),
        )


class BackgroundEmbedding(threading.Thread):
    """Publishes `embedded` each time that the number of images has doubled, and at the end."""

    def __init__(self, recipe: Recipe, labelled: Sequence[str], others: Sequence[str]) -> None:
        super().__init__()
        # Shuffled, so that the first part stands for the whole folder.
        rng = np.random.default_rng(0)
        self._files = [x[row] for x in (labelled, others) for row in rng.permutation(len(x))]
        self._embedder, self._stopping = FolderEmbedder(recipe), threading.Event()
        self.embedded: Embedded | None = None
        self.error: str | None = None
        self.done, self.total = 0, len(self._files)

    def run(self) -> None:
        published = 0
        try:
            for files in chunks(self._files, _STEP):
                if self._stopping.is_set():
                    return
                self._embedder.add([Example(file, ()) for file in files], aloud=False)
                if (done := self.done + len(files)) >= min(2 * published, self.total):
                    self.embedded, published = self._embedder.embedded(), done
                self.done = done
            if not self.embedded:
                raise UserError("None of the files is a usable image.")
        except Exception as error:  # nobody waits for this thread, so the page must tell
            self.error = str(error)
            note(f"Error: {error}")
            if not isinstance(error, UserError | OSError):
                raise

    def stop(self) -> None:
        self._stopping.set()
        self.join()
