"""The predictors for a SavedModel."""

import math
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.data.images.geometry import cover_box, scaled_size
from keras_convnets.inference.formats import EXTRA_ASSETS, newest_version
from keras_convnets.inference.manifest import MANIFEST_NAME, Manifest
from keras_convnets.inference.predictors.base import ExportPredictor, Scores
from keras_convnets.inference.protocols import Protocol
from keras_convnets.inference.views import MAX_DENSE_PIXELS, TOO_LONG, Views
from keras_convnets.runtime.stalls import with_min_batch


class SavedModelPredictor(ExportPredictor):
    """Runs through the Session loader, as TF Serving does."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        super().__init__(str(folder), manifest)
        self._can_stall = not manifest.constant_kernels
        graph = tf.Graph()
        self._session = tf.compat.v1.Session(graph=graph)
        weakref.finalize(self, self._session.close)
        with graph.as_default():
            meta_graph = tf.compat.v1.saved_model.loader.load(self._session, ["serve"], str(folder))
        self._signatures = meta_graph.signature_def

    def call(self, signature_name: str, batch: np.ndarray | list[bytes]) -> dict[str, np.ndarray]:
        signature = self._signatures[signature_name]
        (source,) = signature.inputs.values()
        fetches = {name: tensor.name for name, tensor in signature.outputs.items()}
        outputs = self._session.run(fetches, {source.name: batch})
        if error := next(filter(None, outputs["error"]), None):
            raise UserError(f"{self.name} refused an image: {error.decode()}.")
        return outputs

    def raw_outputs(self, crops: np.ndarray) -> dict[str, np.ndarray]:
        if not self._can_stall:
            return self.call("pixels", crops)
        return with_min_batch(lambda batch: self.call("pixels", np.asarray(batch)), crops)


class BakedPredictor(SavedModelPredictor):
    """A SavedModel with a protocol or an ensemble built in, which takes whole images."""

    def views(self, image: Image.Image, protocol: Protocol) -> Views:
        baked = self.default_protocol
        if protocol.name != baked.name or protocol.scales not in (None, baked.scales):
            raise UserError(
                f"{self.name} has the protocol {baked.name} built in, and takes no other."
            )
        box = cover_box(self.spec.crop, max(baked.scales_for(self.spec)))
        if (
            baked.is_dense
            and math.prod(scaled_size(image.height, image.width, box)) > MAX_DENSE_PIXELS
        ):
            raise ImageError(TOO_LONG)
        return Views([np.asarray(image)], [1])

    def score(self, images: Sequence[Views]) -> Scores:
        return Scores.joined([self.run(views.crops[0][None]) for views in images])


def open_saved_model(path: Path) -> SavedModelPredictor:
    folder = newest_version(path) or path
    manifest = Manifest.from_json((folder / EXTRA_ASSETS / MANIFEST_NAME).read_bytes())
    kind = BakedPredictor if manifest.takes_whole_images else SavedModelPredictor
    return kind(folder, manifest)
