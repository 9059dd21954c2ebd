"""Which labels are likely to be wrong, by out-of-fold logits."""

import numpy as np

FOLDS = 50  # so many that an image is judged by nearly all the others


def best_alternatives(
    logits: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, list[list[int]]]:
    """The log odds for the best other labelling of each image, and that labelling's classes."""
    rows = np.arange(len(logits))
    if targets.ndim == 1:
        others = logits.copy()
        others[rows, targets] = -np.inf
        return others.max(1) - logits[rows, targets], others.argmax(1)[:, None].tolist()
    against, changed = np.where(targets, -logits, logits), targets.copy()
    changed[rows, against.argmax(1)] ^= True
    return against.max(1), [np.flatnonzero(row).tolist() for row in changed]
