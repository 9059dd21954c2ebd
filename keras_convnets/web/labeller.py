"""The routes of `label`. A request names an image by an id from our own list, never by a path."""

import hashlib
import io
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from keras_convnets.core.errors import ImageError, UserError
from keras_convnets.data.classes import in_class_order
from keras_convnets.data.images.decoding import decode
from keras_convnets.labelling.advice import Advice, Embedded, Suggestion
from keras_convnets.labelling.label_table import Change, LabelTable
from keras_convnets.web.guards import json_response
from keras_convnets.web.pages import page_routes

SCREENFUL = 20

_OWN, _REPORTS = (
    Path(__file__).parent / "label_page",
    Path(__file__).parents[1] / "evaluation/templates",
)
_PAGE = {
    "/": _OWN / "index.html",
    **{f"/{name}": _OWN / name for name in ("label.css", "label.js", "view.js")},
    **{f"/{name}": _REPORTS / name for name in ("page.css", "grid.css")},
}
_SIDES = {"small": 400, "large": 1600}


class Progress(Protocol):
    """Of the embedding, which goes on in another thread."""

    embedded: Embedded | None
    error: str | None
    done: int
    total: int


class _ScreenRequest(BaseModel):
    review: bool = False
    skipped: list[str] = []


class _ChangeRequest(BaseModel):
    changes: list[Change]  # with ids for files


def _id_of(file: str) -> str:
    """The same after a restart, so that a page which stayed open still means the same images."""
    return hashlib.sha256(os.fsencode(file)).hexdigest()[:20]


class Labeller:
    def __init__(
        self, folder: Path, files: Iterable[str], table: LabelTable, progress: Progress
    ) -> None:
        self._folder, self._table, self._progress = folder.resolve(), table, progress
        self._files, self._lock = {_id_of(file): file for file in files}, threading.Lock()

    def routes(self) -> list[Route]:
        return [
            *page_routes(_PAGE),
            Route("/progress", lambda _: json_response(self._progress_now())),
            Route("/images/{id}/{size}", self._image),
            self._post("/screen", _ScreenRequest, self._screen),
            self._post("/labels", _ChangeRequest, self._change),
        ]

    def _post[Body: BaseModel](
        self, path: str, kind: type[Body], answer: Callable[[Body], Any]
    ) -> Route:
        def in_turn(body: bytes) -> Response:
            try:
                with self._lock:
                    return json_response(answer(kind.model_validate_json(body)))
            except ValidationError:
                raise HTTPException(400, "The request is not one of the page's.") from None
            except (UserError, OSError) as error:
                raise HTTPException(
                    400 if isinstance(error, UserError) else 500, str(error)
                ) from None

        async def respond(request: Request) -> Response:
            return await run_in_threadpool(in_turn, await request.body())

        return Route(path, respond, methods=["POST"])

    def _file(self, image_id: str) -> str:
        if image_id not in self._files:
            raise HTTPException(404, "There is no such image. Load the page again.")
        return self._files[image_id]

    def _image(self, request: Request) -> Response:
        file, side = self._file(request.path_params["id"]), _SIDES.get(request.path_params["size"])
        if not side:
            raise HTTPException(404)
        try:
            image, buffer = decode(file, side).image, io.BytesIO()
        except ImageError as error:
            raise HTTPException(404, str(error)) from None
        image.thumbnail((side, side))
        image.save(buffer, "JPEG", quality=90)
        return Response(buffer.getvalue(), media_type="image/jpeg")

    def _progress_now(self) -> dict[str, Any]:
        done, embedded = self._progress.done, self._progress.embedded
        ready = len(embedded.files) if embedded else 0
        return {
            "done": done,
            "ready": ready,
            "total": self._progress.total,
            "error": self._progress.error,
        }

    def _classes(self) -> list[tuple[str, int]]:
        counts = Counter(row.label for row in self._table.rows().values())
        return [(name, counts[name]) for name in in_class_order(counts)]

    def _screen(self, request: _ScreenRequest) -> dict[str, Any]:
        """Solve the head on the labels as they are now, and choose a screenful."""
        screen: dict[str, Any] = {"folder": self._folder.name, "table": str(self._table.path)}
        screen |= {"tiles": [], "classes": self._classes(), "progress": self._progress_now()}
        if not (embedded := self._progress.embedded):
            return screen
        rows, skipped = self._table.rows(), {self._files.get(x, "") for x in request.skipped}
        advice = Advice(embedded, {file: row.label for file, row in rows.items()})
        suspects = advice.suspects({x for x, row in rows.items() if not row.labelled_at} - skipped)
        shown = suspects[:SCREENFUL] if request.review else advice.next_to_label(SCREENFUL, skipped)

        def tile(suggestion: Suggestion) -> dict[str, Any]:
            file = suggestion.file
            return {
                "id": _id_of(file),
                "name": file.removeprefix(f"{self._folder}{os.sep}"),
                "label": rows[file].label if file in rows else None,
                "guess": suggestion.label,
                "probability": suggestion.probability,
            }

        figures = {
            "accuracy": advice.accuracy,
            "changed": advice.changed,
            "suspects": len(suspects),
        }
        return screen | figures | {"tiles": list(map(tile, shown))}

    def _change(self, request: _ChangeRequest) -> dict[str, Any]:
        """Answer with the labels that those images have now, which another tab may have given."""
        changes = [change._replace(file=self._file(change.file)) for change in request.changes]
        refused, rows = self._table.apply(changes), self._table.rows()
        labels = [rows[x.file].label if x.file in rows else None for x in changes]
        return {"labels": labels, "refused": refused, "classes": self._classes()}
