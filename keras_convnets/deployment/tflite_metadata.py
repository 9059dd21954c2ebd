"""The "TFLite Metadata" flatbuffer that MediaPipe and the mobile task libraries read.

Slot numbers and enum values are those of version 1.0.0 of its `metadata_schema.fbs`. The
official writers come only with packages that pin other versions of our dependencies.
"""

from collections.abc import Sequence

import numpy as np

from keras_convnets.core.errors import import_extra

METADATA_NAME = "TFLITE_METADATA"
LABELS_FILE = "labels.txt"
NOVELTY_LABEL_FILE = "novelty.txt"

_FEATURE_PROPERTIES, _IMAGE_PROPERTIES = 1, 2
_RGB = _NORMALIZATION_OPTIONS = 1
_TENSOR_AXIS_LABELS = 2


def classifier_metadata(name: str, output_names: Sequence[str]) -> bytes:
    """MediaPipe takes each output for a classifier's head, and wants labels for them all."""
    builder = import_extra("flatbuffers", "tflite").Builder()
    text = builder.CreateString

    def table(offsets: dict[int, int], enums: dict[int, int] | None = None) -> int:
        builder.StartObject(8)
        for slot, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        for slot, value in (enums or {}).items():
            builder.PrependInt8Slot(slot, value, 0)
        return builder.EndObject()

    def vector(tables: Sequence[int]) -> int:
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    # The network normalises for itself, so callers pass 0-255 unchanged.
    mean, std = (builder.CreateNumpyVector(np.array([value], np.float32)) for value in (0, 1))
    normalisation = table({1: table({0: mean, 1: std})}, {0: _NORMALIZATION_OPTIONS})
    rgb = table({1: table({}, {0: _RGB})}, {0: _IMAGE_PROPERTIES})
    image = table({0: text("image"), 3: rgb, 4: vector([normalisation])})
    feature = table({1: table({})}, {0: _FEATURE_PROPERTIES})
    outputs = []
    for output in output_names:
        file = NOVELTY_LABEL_FILE if output == "novelty" else LABELS_FILE
        labels = table({0: text(file)}, {2: _TENSOR_AXIS_LABELS})
        outputs.append(table({0: text(output), 3: feature, 6: vector([labels])}))
    subgraph = table({2: vector([image]), 3: vector(outputs)})
    builder.Finish(table({0: text(name), 3: vector([subgraph]), 7: text("1.0.0")}), b"M001")
    return bytes(builder.Output())
