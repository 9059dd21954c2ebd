"""The JSON of TF Serving's REST API, for the signature `serving_default`.

The forms and the wording of errors follow `json_tensor.cc` and `http_rest_api_handler.cc` in
tensorflow/serving.
"""

import base64
import json
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException

from keras_convnets.core.errors import UserError
from keras_convnets.core.outputs import OutputSpec
from keras_convnets.inference.ensemble import Result

_SIGNATURE, _INPUT, _TOP = "serving_default", "image_bytes", 5
_MARKS_PER_IMAGE = 8  # commas and opening brackets, with room to spare


def _invalid(message: str) -> HTTPException:
    return HTTPException(400, message)


def parse_request(body: bytes, max_images: int) -> tuple[list[bytes], bool]:
    """Return the image files, and whether they came in the row form or else in columns."""
    too_many = HTTPException(413, f'Send at most {max_images} images, each as {{"b64": ...}}.')
    # Parsed, a list of millions of numbers would take many times the memory of its text.
    if sum(map(body.count, b",[{")) > _MARKS_PER_IMAGE * max_images:
        raise too_many
    try:
        request = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise _invalid(f"JSON Parse error: {error if body else 'The document is empty'}") from None
    if not isinstance(request, dict):
        raise _invalid("JSON Value: Is not object")
    if (signature := request.get("signature_name", "")) not in ("", _SIGNATURE):
        raise _invalid(f'Serving signature name: "{signature!s:.100}" not found in signature def')
    in_rows = "instances" in request
    if in_rows and "inputs" in request:
        raise _invalid(
            "Not formatted correctly expecting only one of 'inputs' or 'instances' keys to exist"
        )
    if not in_rows and "inputs" not in request:
        raise _invalid("Missing 'inputs' or 'instances' key")
    values = _rows(request["instances"]) if in_rows else _column(request["inputs"])
    if len(values) > max_images:
        raise too_many
    return list(map(_file, values)), in_rows


def _is_named(value: Any) -> bool:
    """Whether this is an object of named inputs, as opposed to one encoded value."""
    return isinstance(value, dict) and value.keys() != {"b64"}


def _rows(instances: Any) -> list[Any]:
    if not isinstance(instances, list):
        raise _invalid("Expecting 'instances' to be an list/array")
    if not instances:
        raise _invalid("No values in 'instances' array")
    if not _is_named(instances[0]):
        return instances
    for number, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != {_INPUT}:
            raise _invalid(
                f"Failed to process element: {number} of 'instances' list. "
                f"JSON object: keys must be equal to: {_INPUT}"
            )
    return [instance[_INPUT] for instance in instances]


def _column(inputs: Any) -> list[Any]:
    if _is_named(inputs):
        if _INPUT not in inputs:
            raise _invalid(f"Missing named input: {_INPUT} in 'inputs' object.")
        inputs = inputs[_INPUT]
    if not isinstance(inputs, list) or not inputs:
        raise _invalid(f"{_INPUT} must be a list of one image or more")
    return inputs


def _file(value: Any) -> bytes:
    if isinstance(value, str):  # the string's own bytes, and never a path
        return value.encode(errors="replace")
    if not isinstance(value, dict) or _is_named(value) or not isinstance(value["b64"], str):
        raise _invalid('JSON Value: not formatted correctly for base64 data. Send {"b64": ...}.')
    try:  # TF Serving's decoder also takes line breaks, and does without padding
        text = "".join(value["b64"].split())
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise _invalid("Unable to base64 decode") from None


def output_row(result: Result | UserError, outputs: OutputSpec) -> dict[str, Any]:
    """What an exported `serving_default` gives for one image. A refused one gets zeros."""
    names, labels, error = outputs.classes.names, outputs.classes.labels, ""
    if isinstance(result, UserError):
        names = labels = ("",) * len(names)
        zeros = np.zeros((1, len(names)))
        result, error = Result(zeros, zeros, np.zeros(1)), str(result)
    probabilities, decision, novelty = (rows[-1] for rows in result)
    best = np.argsort(-probabilities, kind="stable")[:_TOP]
    return {
        "probabilities": probabilities.tolist(),
        "labels": [labels[i] for i in best],
        "classes": [names[i] for i in best],
        "scores": probabilities[best].tolist(),
        "answer": "|".join(names[i] for i in np.flatnonzero(decision)),
        "decision": decision.astype(float).tolist(),
        "novelty": [float(novelty)],
        "error": error,
    }


def predict_response(rows: list[dict[str, Any]], in_rows: bool) -> dict[str, Any]:
    if in_rows:
        return {"predictions": rows}
    return {"outputs": {name: [row[name] for row in rows] for name in rows[0]}}


def status_response(version: int) -> dict[str, Any]:
    status = {"error_code": "OK", "error_message": ""}
    entry = {"version": str(version), "state": "AVAILABLE", "status": status}
    return {"model_version_status": [entry]}
