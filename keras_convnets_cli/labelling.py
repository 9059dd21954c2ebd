"""The command `label`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from keras_convnets.core.errors import import_extra
from keras_convnets_cli.commands import RecipeOptions
from keras_convnets_cli.startup import library


def label(
    folder: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    port: int = 8502,
    model: str | None = None,
    weights: str | None = None,
    set: list[str] | None = None,
    ignore_folders: bool = False,
) -> None:
    """Label a folder's images on a local page, which asks for those that teach the most.

    Args:
        folder: Images at any depth. If they are in class folders, the page reviews those labels.
        output: The CSV file of labels, which train reads. It is continued if it exists.
        port: 0 takes any free one.
        model: The pretrained network. By default that of --weights, or vgg16.
        weights: Its weights. By default imagenet.
        set: KEY=VALUE, to change one key of the recipe, such as teacher=none. May be repeated.
        ignore_folders: The sub-folders are not classes, but dates or cameras, say.
    """
    for module in ("starlette", "uvicorn"):
        import_extra(module, "serve")
    from keras_convnets.labelling.label_table import open_table
    from keras_convnets.web.labeller import Labeller
    from keras_convnets.web.server import Server

    server = Server("127.0.0.1", port)
    table, unlabelled = open_table(output, folder, ignore_folders)
    library()
    from keras_convnets.labelling.embedding import BackgroundEmbedding
    from keras_convnets.recipes.loading import load_recipe

    settings = RecipeOptions(model=model, weights=weights, set=set or []).settings()
    labelled = list(table.rows())
    embedding = BackgroundEmbedding(load_recipe(None, settings), labelled, unlabelled)
    labeller = Labeller(folder, [*labelled, *unlabelled], table, embedding)
    embedding.start()
    try:
        server.run(labeller.routes(), f"Open {server.url} in a browser. Ctrl-C ends it.")
    finally:
        embedding.stop()
    if output.exists():
        from keras_convnets_cli import printing

        stated = [f"--set={key}={value}" for key, value in settings.items()]
        printing.labels(len(table.rows()), output, ["--unlabelled", folder, *stated])
