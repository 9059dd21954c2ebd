"""Exporting a model: rebuild it, write it aside, check it, and only then move it into place."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import keras

from keras_convnets.core.errors import UserError, require_choice
from keras_convnets.core.files import remove_drafts, replacing, require_replaceable, staging_folder
from keras_convnets.data.examples import DataSet
from keras_convnets.deployment import verification
from keras_convnets.deployment.calibration_images import Sample, real_sample, synthetic_images
from keras_convnets.deployment.compression import compress
from keras_convnets.deployment.onnx_writer import write_onnx
from keras_convnets.deployment.saved_model_writer import write_saved_model
from keras_convnets.deployment.tflite_writer import write_tflite
from keras_convnets.inference.ensemble import class_orders, joint_outputs
from keras_convnets.inference.formats import (
    ONNX,
    SAVED_MODEL,
    TFLITE,
    Format,
    format_for,
    newest_version,
    next_version,
)
from keras_convnets.inference.manifest import MANIFEST_NAME, Manifest
from keras_convnets.inference.predictors.saved_model_predictor import (
    BakedPredictor,
    SavedModelPredictor,
)
from keras_convnets.inference.protocols import Protocol
from keras_convnets.models.description import image_spec, model_digest, output_spec
from keras_convnets.models.graph import main_path
from keras_convnets.models.layers.backend import require_tensorflow
from keras_convnets.models.rewrites import for_inference, in_float32, to_fully_convolutional
from keras_convnets.runs.provenance import Provenance
from keras_convnets.runtime.hardware import exact_float32

DEFAULT_BUDGET = 1.25
DEFAULT_FLOOR = 0.9

_INT8_SHARE_OF_BUDGET = 0.2
_FLOAT16_TOLERANCE = 0.03
_DECISION_IMAGES = 4
_MISLEADING_SUFFIXES = (".keras", ".h5", ".pb", ".lite", ".pt", ".pth")


@dataclass(frozen=True)
class Export:
    path: Path
    format: str
    precision: str
    bytes: int
    latency_ms: float  # one image, on this machine
    images: int  # that the next figures were measured on
    agreement: float
    max_difference: float
    accuracy_lost: float  # a fraction: by the labels, or else by the model's own probabilities
    accuracy_lost_interval: tuple[float, float]
    labelled: bool
    estimated: bool  # whether out-of-fold scores stood in for those of images that were learned
    float_operations: dict[str, int]  # left unquantised in an int8 export
    rank: int | None  # of a compressed model's dense layers

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "path": str(self.path)}


def _check_request(
    kind: Format,
    path: Path,
    members: int,
    protocol: Protocol,
    quantize: str | None,
    compressed: bool,
) -> None:
    require_tensorflow()
    require_choice("quantize", quantize, (None, "float16", "int8"))
    if kind is not SAVED_MODEL:
        possible = ("whole", "center", "dense") if kind is ONNX else ("whole", "center")
        if members > 1 or protocol.name not in possible:
            raise UserError(
                "Only a SavedModel can hold an ensemble or a protocol; ONNX also takes dense. "
                "predict and evaluate can apply the others to any export."
            )
        require_replaceable(path, MANIFEST_NAME.encode(), "export")
    elif path.suffix.lower() in _MISLEADING_SUFFIXES or path.is_file():
        raise UserError(f"Export to a .tflite file, an .onnx file or a folder; not to {path}.")
    elif newest_version(path) == path:
        raise UserError(
            f"{path} is one version of a model. Export to its base folder, {path.parent}."
        )
    elif quantize:
        raise UserError("TF Serving runs float32. To quantise, export to a .tflite or .onnx file.")
    if compressed and members > 1:
        raise UserError("Compress one model at a time.")


@contextmanager
def _new_version(path: Path) -> Iterator[Path]:
    """TF Serving loads a numbered folder as soon as it appears, so it must appear whole."""
    with staging_folder(path.parent) as staging:
        yield staging / "draft"
        (staging / "draft").rename(path)


def _manifest(models: Sequence[keras.Model], protocol: Protocol, quantize: str | None) -> Manifest:
    members = [output_spec(model) for model in models]
    orders = class_orders([(model.name, own) for model, own in zip(models, members, strict=True)])
    return Manifest(
        image_spec(models[0]),
        joint_outputs(members, orders),
        protocol,
        quantize or "float32",
        len(models),
        judges_novelty=any(member.novelty_detector for member in members),
        model_digest=model_digest(models[0]) if members[0].run_id and not members[1:] else None,
    )


@exact_float32()  # or a correct export would differ from the model by more than the tolerance
def export_models(
    models: Sequence[keras.Model],
    path: Path,
    protocol: Protocol | None,
    quantize: str | None,
    calibration: DataSet | None,
    origin: Provenance | None,
    compressed: bool,
    budget: float,
    floor: float,
) -> Export:
    """Without a `protocol` each model keeps its own. Most arguments are `kc.export`'s.

    `origin` is for a lossy export, which must not be checked on images that the model learned.
    """
    kind, lossy = format_for(path), quantize == "int8" or compressed
    protocols = [protocol or Protocol(image_spec(model).protocol) for model in models]
    _check_request(kind, path, len(models), protocols[0], quantize, compressed)
    manifest = _manifest(models, protocols[0], quantize)
    protocols[0].scales_for(manifest.spec)  # refuses impossible scales before the slow part
    if kind is SAVED_MODEL:
        path = next_version(path)
    if calibration is not None:
        sample = real_sample(calibration, manifest.spec, manifest.outputs.classes, origin)
    elif lossy:
        raise UserError(
            "int8 and compression need real images. Give calibration data: --calibration DATA."
        )
    else:
        sample = Sample(synthetic := synthetic_images(*manifest.spec.crop), synthetic)

    rebuilt, rank = [for_inference(main_path(model)) for model in models], None
    if compressed:
        share = 1 - _INT8_SHARE_OF_BUDGET if quantize == "int8" else 1
        rebuilt[0], rank = compress(rebuilt[0], sample.fitted, share * budget)
    if protocols[0].is_dense:
        rebuilt = [to_fully_convolutional(model) for model in rebuilt]
    with (_new_version if kind is SAVED_MODEL else replacing)(path) as draft:
        float_operations = {}
        if kind is SAVED_MODEL:
            write_saved_model(
                list(zip(rebuilt, protocols, strict=True)), manifest, draft, sample.checked[0]
            )
        else:
            write = write_tflite if kind is TFLITE else write_onnx
            float_operations = write(rebuilt[0], manifest, draft, sample.fitted)
        del rebuilt
        gc.collect()  # the converters leave several copies of the weights behind
        exported, originals = kind.open(draft), list(map(in_float32, models))
        comparison, tolerance = verification.compare(exported, originals, protocol, sample)
        if lossy:
            comparison.require_agreement(floor)
            comparison.require_loss_within(budget)
        else:
            comparison.require_within(_FLOAT16_TOLERANCE if quantize else tolerance)
        if not isinstance(exported, BakedPredictor) and not compressed:
            verification.check_decisions(exported, originals[0], sample.checked[:_DECISION_IMAGES])
        if type(exported) is SavedModelPredictor:
            verification.check_encoded_input(exported)
        latency = verification.latency_ms(exported, sample.checked[0])
        del exported  # Windows cannot move a file that is mapped
    remove_drafts(path.parent)
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    return Export(
        path,
        kind.name,
        manifest.precision,
        size,
        latency,
        comparison.images,
        comparison.agreement,
        comparison.max_difference,
        comparison.accuracy_lost,
        comparison.loss_interval,
        sample.truth is not None,
        sample.out_of_fold is not None,
        float_operations,
        rank,
    )
