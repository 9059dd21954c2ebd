"""The routes of `serve`: a page, `POST /predict`, and TF Serving's REST calls."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from keras_convnets.core.errors import UserError
from keras_convnets.inference.ensemble import Ensemble, Result
from keras_convnets.inference.prediction import Prediction, prediction_of
from keras_convnets.inference.predictors.base import Predictor, batch_size
from keras_convnets.web import tf_serving
from keras_convnets.web.batching import Batcher
from keras_convnets.web.guards import busy, json_response
from keras_convnets.web.pages import STATIC, page_routes

MAX_QUEUED_IMAGES = 128

_TOP = 5
# The folder as it stands classifies on the device. With one file exchanged, it asks this server.
_PAGE = {
    "/": STATIC / "index.html",
    "/page.css": STATIC / "page.css",
    "/page.js": STATIC / "page.js",
    "/on_device.js": STATIC / "on_server.js",
}


class Classifier:
    """One model or an ensemble, in float32, under TF Serving's `name` and `version`."""

    def __init__(self, members: Sequence[Predictor], name: str, version: int) -> None:
        ensemble, spec = Ensemble(members), members[0].spec
        self._name, self._version, self._ensemble = name, version, ensemble
        self._batcher = Batcher(
            ensemble.prepare, ensemble.score, batch_size(spec), MAX_QUEUED_IMAGES
        )
        # A Keras model is traced in its first call, which no client should wait for.
        ensemble.score([ensemble.prepare(np.zeros((*spec.crop, 3), np.uint8))])

    def routes(self) -> list[Route]:
        routes = [*page_routes(_PAGE), Route("/predict", self._predict, methods=["POST"])]
        for path in ("/v1/models/{name}", "/v1/models/{name}/versions/{version:int}"):
            routes.append(Route(f"{path}:predict", self._predict_as_tf_serving, methods=["POST"]))
            routes.append(Route(path, self._status))
        return routes

    async def _results(self, files: Sequence[bytes]) -> list[Result | UserError]:
        try:
            results: list[Any] = await self._batcher.submit(files)
        except asyncio.QueueFull:
            raise busy() from None
        for result in results:
            if not isinstance(result, Result | UserError):
                raise result
        return results

    async def _predict(self, request: Request) -> Response:
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise HTTPException(415, "Send the file itself, as curl's --data-binary does; no form.")
        (result,) = await self._results([await request.body()])
        if isinstance(result, UserError):
            return json_response(Prediction(None, error=str(result)).to_dict(), 400)
        return json_response(prediction_of(None, result, self._ensemble, _TOP).to_dict())

    async def _predict_as_tf_serving(self, request: Request) -> Response:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name != self._name or version not in (None, self._version):
            wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
            raise HTTPException(404, f"Servable not found for request: {wanted}")
        files, in_rows = tf_serving.parse_request(await request.body(), MAX_QUEUED_IMAGES)
        outputs = self._ensemble.outputs
        rows = [tf_serving.output_row(x, outputs) for x in await self._results(files)]
        return json_response(tf_serving.predict_response(rows, in_rows))

    async def _status(self, request: Request) -> Response:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name != self._name or version not in (None, self._version):
            wanted = "any versions" if version is None else f"version {version}"
            raise HTTPException(404, f"Could not find {wanted} of model {name}")
        return json_response(tf_serving.status_response(self._version))
