"""What every export says about itself, so that it can be used without the model."""

import json
from dataclasses import dataclass
from typing import Self

from keras_convnets.inference.predictors import Predictor
from keras_convnets.inference.protocols import Protocol
from keras_convnets.specs import FORMAT_VERSION, Classes, ImageSpec, require_known_format

MANIFEST_NAME = "keras_convnets.json"


@dataclass(frozen=True)
class Manifest:
    spec: ImageSpec
    classes: Classes
    protocol: Protocol
    precision: str
    members: int = 1

    def to_json(self) -> str:
        return json.dumps(
            {
                "format_version": FORMAT_VERSION,
                "image": self.spec.to_config(),
                "classes": self.classes.names,
                "labels": self.classes.labels,
                "protocol": self.protocol.name,
                "scales": self.protocol.scales,
                "precision": self.precision,
                "members": self.members,
            }
        )

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        fields = json.loads(text)
        require_known_format(fields["format_version"], "This export")
        return cls(
            ImageSpec.from_config(fields["image"]),
            Classes.named(fields["classes"], fields["labels"]),
            Protocol.parse(fields["protocol"], fields["scales"]),
            fields["precision"],
            fields["members"],
        )


class ExportPredictor(Predictor):
    def __init__(self, name: str, manifest: Manifest) -> None:
        self.name, self.spec, self.classes = name, manifest.spec, manifest.classes
        self.default_protocol, self.precision = manifest.protocol, manifest.precision
