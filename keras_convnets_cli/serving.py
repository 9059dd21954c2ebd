"""The command `serve`."""

from pathlib import Path
from urllib.parse import quote

from keras_convnets.core.errors import UserError, import_extra
from keras_convnets_cli.commands import Models
from keras_convnets_cli.startup import library


def serve(
    *,
    model: Models,
    host: str = "127.0.0.1",
    port: int = 8501,
    name: str | None = None,
    allow_host: list[str] | None = None,
) -> None:
    """Answer over HTTP: a page, POST /predict, and TF Serving's REST calls.

    Args:
        host: The address to listen on. 0.0.0.0 lets other machines in.
        port: 0 takes any free one.
        name: The model's name in TF Serving's URLs. By default that of its file or folder.
        allow_host: A further name by which clients call this server. May be repeated.
    """
    for module in ("starlette", "uvicorn"):
        import_extra(module, "serve")
    from keras_convnets.web.classifier import Classifier
    from keras_convnets.web.server import Server

    own_name, version = _name_and_version(model[0])
    name = own_name if name is None else name
    if not name or {"/", ":"} & set(name):
        raise UserError(f"{name!r} cannot name a model in a URL. Give a --name without / or :.")
    server = Server(host, port, allow_host or ())
    members = list(map(library(*model).open_predictor, model))
    status_url = f"{server.url}/v1/models/{quote(name, errors='replace')}"
    greeting = f"Open {server.url} in a browser. TF Serving's API is at {status_url}"
    server.run(Classifier(members, name, version).routes(), greeting)


def _name_and_version(model: str) -> tuple[str, int]:
    """A SavedModel's are those that TF Serving would use. Any other model is version 1."""
    from keras_convnets.api.opening import run_folder_of
    from keras_convnets.inference.formats import newest_version

    path = (run_folder_of(model) or Path(model)).resolve()
    if (saved := newest_version(path)) and saved.name.isdecimal():
        return saved.parent.name, int(saved.name)
    return path.stem if path.is_file() else path.name, 1
