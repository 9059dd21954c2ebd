"""The learning rate, the epoch to keep and when to stop, all as functions of the history.

With no counters of their own, they cannot be lost in a restart.
"""

import math

from keras_convnets.recipes.schema import Recipe
from keras_convnets.runs.checkpoint import History

_PLATEAU_DROPS = 3


def merit(row: dict[str, float]) -> tuple[float, float]:
    """An epoch's score on the images that choices are made on; the lower loss breaks a tie."""
    if "tuning_recall" in row:
        return row["tuning_recall"], -row["tuning_loss"]
    prefix = "val_" if "val_loss" in row else ""  # a warm start may leave nothing to hold out
    return row[f"{prefix}accuracy"], -row[f"{prefix}loss"]


def kept_epoch(recipe: Recipe, history: History) -> int:
    """The index of the epoch whose weights are released.

    A cosine schedule ends on its best weights, so choosing among its epochs would only add the
    noise of a few images. Neither is anything chosen when no images were set aside for it.
    """
    runs_its_course = recipe.schedule == "cosine" and not recipe.early_stopping
    if recipe.choose_on == "tuning" and (runs_its_course or "tuning_recall" not in history[-1]):
        return len(history) - 1
    return max(range(len(history)), key=lambda epoch: merit(history[epoch]))


def _plateaus(history: History, patience: int) -> int:
    best, waited, plateaus = -math.inf, 0, 0
    for score, _ in map(merit, history):
        waited = 0 if score > best else waited + 1
        best = max(best, score)
        if waited == patience:
            waited, plateaus = 0, plateaus + 1
    return plateaus


def rate_factor(recipe: Recipe, history: History, step: int, steps_per_epoch: int) -> float:
    """What multiplies the recipe's learning rate at this step of the epoch after `history`."""
    done = len(history) * steps_per_epoch + step
    total = recipe.epochs * steps_per_epoch
    warmup = min(round(recipe.warmup_epochs * steps_per_epoch), total // 4)
    if done < warmup:
        return (done + 1) / warmup
    if recipe.schedule == "cosine":
        return (1 + math.cos(math.pi * (done - warmup) / (total - warmup))) / 2
    if recipe.schedule == "step":
        return recipe.decay_factor ** (len(history) // recipe.decay_epochs)
    if recipe.schedule == "plateau":
        return recipe.decay_factor ** _plateaus(history, recipe.decay_epochs)
    return 1.0


def is_finished(recipe: Recipe, history: History) -> bool:
    if recipe.schedule == "plateau" and _plateaus(history, recipe.decay_epochs) > _PLATEAU_DROPS:
        return True
    if recipe.early_stopping and _plateaus(history, recipe.early_stopping):
        return True
    return len(history) >= recipe.epochs
