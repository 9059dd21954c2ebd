"""What every export says about itself, so that it can be used without the model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from keras_convnets.core.outputs import OutputSpec, to_probabilities
from keras_convnets.core.specs import FORMAT_VERSION, Classes, ImageSpec, require_known_format
from keras_convnets.inference.predictors.base import Predictor, Scores
from keras_convnets.inference.protocols import Protocol

MANIFEST_NAME = "keras_convnets.json"


@dataclass(frozen=True)
class Manifest:
    spec: ImageSpec
    outputs: OutputSpec
    protocol: Protocol
    precision: str
    members: int = 1
    judges_novelty: bool = False
    model_digest: str | None = None  # of the one model that was exported, if it came from a run

    def to_json(self) -> str:
        return json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "image": self.spec.to_config(),
                "classes": self.outputs.classes.names,
                "labels": self.outputs.classes.labels,
                # The summary of the training data is in the graph already.
                "meaning": replace(self.outputs, novelty_detector=None).to_config(),
                "judges_novelty": self.judges_novelty,
                "protocol": self.protocol.name,
                "scales": self.protocol.scales,
                "precision": self.precision,
                "members": self.members,
                "model_digest": self.model_digest,
            }
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = json.loads(text)
        require_known_format(fields["format_version"], "This export")
        classes, meaning = Classes.named(fields["classes"], fields["labels"]), fields.get("meaning")
        return cls(
            ImageSpec.from_config(fields["image"]),
            OutputSpec.from_config(classes, meaning) if meaning else OutputSpec(classes),
            Protocol.parse(fields["protocol"], fields["scales"]),
            fields["precision"],
            fields["members"],
            fields.get("judges_novelty", False),
            fields.get("model_digest"),
        )


class ExportPredictor(Predictor):
    """Subclasses give `raw_outputs`."""

    def __init__(self, name: str, manifest: Manifest) -> None:
        self.name, self.spec, self.outputs = name, manifest.spec, manifest.outputs
        self.default_protocol, self.precision = manifest.protocol, manifest.precision
        self.judges_novelty, self._digest = manifest.judges_novelty, manifest.model_digest

    def digest(self) -> str | None:
        return self._digest

    def raw_outputs(self, crops: np.ndarray) -> Mapping[str, np.ndarray]:
        """The export's own outputs for a uint8 batch, by their names."""
        raise NotImplementedError

    def run(self, crops: np.ndarray) -> Scores:
        found = self.raw_outputs(crops)
        novelty = found.get("novelty", np.zeros((len(crops), 1), np.float32))
        if "score_map" in found:
            logits = found["score_map"].mean((1, 2))
            return Scores(to_probabilities(logits, self.outputs.kind), novelty)
        return Scores(found["probabilities"], novelty)
