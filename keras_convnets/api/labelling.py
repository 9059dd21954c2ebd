"""`suggest`: which images of a folder to label next."""

from typing import Any

from keras_convnets.core.errors import UserError
from keras_convnets.core.files import PathLike
from keras_convnets.data.sources.opening import Data, unlabelled_in
from keras_convnets.labelling.advice import Advice, Suggestion
from keras_convnets.labelling.embedding import FolderEmbedder
from keras_convnets.labelling.label_table import open_labels, rows_of
from keras_convnets.recipes.loading import load_recipe


def suggest(
    folder: PathLike,
    labels: Data | None = None,
    count: int = 10,
    *,
    recipe: PathLike | None = None,
    columns: str | None = None,
    **settings: Any,
) -> list[Suggestion]:
    """The images whose labels would teach the most: typical ones first, and then close calls.

    Each has its absolute path as `file`, and the present guess as `label` and `probability`. No
    two are shots of one thing, so there may be fewer than `count`.

    Args:
        folder: Images, at any depth. The names of its folders are ignored.
        labels: Those given so far, as any data that `train` takes; or None.
        recipe: As for `train`, like `columns`.
        **settings: Recipe keys, such as `model`, `weights` or `teacher`.
    """
    if count < 1:
        raise UserError(f"count must be 1 or more; got {count}.")
    embedder, dataset = FolderEmbedder(load_recipe(recipe, settings)), open_labels(labels, columns)
    labelled = [example for part in (dataset.foreign, *dataset.splits.values()) for example in part]
    embedder.add([*labelled, *unlabelled_in(folder, dataset)])
    if not (embedded := embedder.embedded()):
        raise UserError(f"There is no usable image in {folder}.")
    given = {file: row.label for file, row in rows_of(dataset).items()}
    return Advice(embedded, given).next_to_label(count)
