"""What every export says about itself, so that it can be used without the model."""

import json
from dataclasses import dataclass, replace
from typing import Self

from keras_convnets.core.outputs import OutputSpec
from keras_convnets.core.specs import FORMAT_VERSION, Classes, ImageSpec, require_known_format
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
    constant_kernels: bool = False  # in a SavedModel; before format 3 they were variables

    @property
    def takes_whole_images(self) -> bool:
        """Whether a SavedModel cuts its own views, as it must for an ensemble or a protocol."""
        return self.members > 1 or self.protocol != Protocol(self.spec.protocol)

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
                "constant_kernels": self.constant_kernels,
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
            fields.get("constant_kernels", False),
        )
