"""A run from start to end. With the default recipe: frame, embed, solve and fine-tune."""

from typing import Any

from keras_convnets.data.examples import DataSet
from keras_convnets.data.splits import Split
from keras_convnets.heads.thresholds import with_recall_targets
from keras_convnets.models.model_files import read_keras_model
from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs.folder import RunFolder
from keras_convnets.runtime.replicas import Replicas
from keras_convnets.training.announcing import announce_data, announce_network, announce_solution
from keras_convnets.training.fine_tuning import fine_tune
from keras_convnets.training.finishing import finish
from keras_convnets.training.framing import frame
from keras_convnets.training.holdout import held_out_split
from keras_convnets.training.mobile import search_sizes
from keras_convnets.training.network import Network, outputs_for
from keras_convnets.training.pool import label_pool
from keras_convnets.training.sgd.callbacks import KerasCallbacks
from keras_convnets.training.sgd.fit import fit_by_steps
from keras_convnets.training.solving import embed, embedder_for, solve, solved_outcome


def run_recipe(
    dataset: DataSet,
    stated: Recipe,
    folder: RunFolder,
    replicas: Replicas,
    callbacks: KerasCallbacks,
) -> None:
    """Train, or resume, the run in `folder`. `stated` is the recipe before the data sizes it."""
    # 1. Frame: read the images, and fit the input's shape to them.
    data, recipe = frame(dataset, stated, folder.class_order)
    outputs, earlier = outputs_for(data, folder.run_id()), folder.progress
    with_recall_targets(outputs, recipe.recall, recipe.normal)  # refuses a wrong name early
    is_finished = earlier.get("complete_at") == recipe.epochs
    if not earlier:
        announce_data(data)
    sizes = search_sizes(data, stated, replicas) if recipe.max_mb and not is_finished else None
    if chosen := recipe.max_mb and (earlier.get("network") or (sizes and sizes.choose().settings)):
        data, recipe = frame(dataset, stated.with_settings(chosen), data.classes.names)

    network = Network(recipe, outputs, data.spec, replicas)
    split = folder.resume(data, recipe, network.fingerprint, network.frozen_layers())
    record = folder.new_record(data, recipe, network.fingerprint, outputs.run_id)

    def remember(split: Split | None, record: dict[str, Any] = record) -> None:
        state = recipe.to_toml(), data.identity(), split and split.roles.tobytes()
        replicas.require_agreement(repr(state), "recipes, precisions or data")
        replicas.on_chief(lambda: folder.write(record, stated, split))

    if is_finished and split:  # only the thresholds can have changed
        remember(split, earlier | record)
        model = read_keras_model(folder.path)
        replicas.on_chief(lambda: finish(folder.outcome(model, data), model, data, recipe, folder))
        return
    announce_network(recipe, data.spec, replicas)
    remember(split)
    if recipe.solves_head:
        # 2. Embed: run the pretrained network once over a few views of each image.
        embedder = embedder_for(network, data.train.cache)
        features = embed(data, network, embedder=embedder)
        pool = label_pool(data, embedder, network)  # unlabelled images, if there are any
        # 3. Solve: a ridge regression on those features, with its settings chosen on folds.
        solution = solve(
            features, data, recipe, split or (sizes.split if sizes else None), pool=pool
        )
        remember(solution.split)
        announce_solution(solution)
        # 4. Fine-tune, and keep that only if it beats the solved head.
        tuned = fine_tune(solution, data, network, folder.path, callbacks)
        outcome = tuned or solved_outcome(solution, data, network)
    else:
        remember(split := split or held_out_split(data, recipe))
        outcome = fit_by_steps(data, split, network, folder.path, callbacks)
    if sizes and not len(data.validation):
        outcome = outcome._replace(scores=sizes.with_honest_estimate(outcome.scores))
    replicas.on_chief(lambda: finish(outcome, network.inference_model, data, recipe, folder))
