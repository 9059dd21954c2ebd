"""Finding copies of an image by their pixels: resized, saved again, mirrored or turned."""

from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image

THUMBNAIL_SIDE = 16
EXACT_UP_TO = 4096  # past this many images, only those that share a leaf of a tree are compared

_BLUR = 1.5  # in a thumbnail's pixels
# Shots moved by a few pixels correlate above the first. Nothing but a copy reaches the second.
_LIKELY, _CERTAIN = 0.8, 0.98
# Catalogue photos all correlate, so a pair must be this much closer than a farther neighbour.
_STANDS_OUT = 0.25
_NEIGHBOUR, _NEIGHBOUR_IN_A_LEAF = 50, 5
_LEAF_SIZE, _TREES = 256, 4


def thumbnail_of(image: Image.Image) -> bytes:
    size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
    return image.convert("L").resize(size, Image.Resampling.BILINEAR, reducing_gap=4).tobytes()


def similar_thumbnails(thumbnails: Sequence[bytes]) -> np.ndarray:
    """(pairs, 2) indices that link images whose fine structure correlates, in any orientation."""
    if len(thumbnails) < 2:
        return np.empty((0, 2), int)
    places = np.arange(THUMBNAIL_SIDE, dtype=np.float32)
    blur = np.exp(-((places[:, None] - places) ** 2) / (2 * _BLUR**2))
    blur /= blur.sum(1, keepdims=True)
    pixels = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(-1, *blur.shape)
    details = unit_rows((pixels - blur @ pixels @ blur.T).reshape(len(pixels), -1), min_length=1)
    # What all the images share, such as a vignette, tells nothing.
    shared = details.mean(0) if len(details) > 10 else 0
    grid = np.arange(blur.size).reshape(blur.shape)
    orientations = [np.rot90(side, n).ravel() for side in (grid, grid.T) for n in range(4)]

    def pairs_in(rows: np.ndarray, neighbour: int) -> np.ndarray:
        own = details[rows]
        upright, cosines = unit_rows(own - shared), np.zeros((len(rows),) * 2, np.float32)
        for order in orientations:
            np.maximum(cosines, upright @ unit_rows(own[:, order] - shared).T, out=cosines)
        cosines[~own.any(1)] = cosines[:, ~own.any(1)] = 0  # blank images
        rank = max(0, len(rows) - 1 - min(neighbour, (len(rows) + 2) // 2))
        usual = np.partition(cosines, rank, axis=1)[:, rank]
        needed = np.clip(1 - _STANDS_OUT * (1 - usual), _LIKELY, _CERTAIN)
        linked = np.argwhere((cosines > needed) & (cosines > needed[:, None]))
        return rows[pairs_sharing(connected(len(rows), linked))]

    if len(details) <= EXACT_UP_TO:
        return pairs_in(np.arange(len(details)), _NEIGHBOUR)
    in_any_orientation = sum(abs(details[:, order]) for order in orientations)
    leaves = tree_leaves(np.asarray(in_any_orientation), _LEAF_SIZE, _TREES)
    return np.concatenate([pairs_in(leaf, _NEIGHBOUR_IN_A_LEAF) for leaf in leaves])


def unit_rows(vectors: np.ndarray, min_length: float = 0.02) -> np.ndarray:
    """Scale rows to length 1, in place. One under `min_length` is mere rounding, and becomes 0."""
    lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    vectors /= np.where(lengths < min_length, np.inf, lengths)
    return vectors


def tree_leaves(vectors: np.ndarray, size: int, trees: int) -> Iterator[np.ndarray]:
    """Halve the rows along random directions, again and again, which seldom parts close ones."""
    depth = max(0, int(np.ceil(np.log2(len(vectors) / size))))
    rng = np.random.default_rng(len(vectors))
    for _ in range(trees):
        heights = vectors @ rng.standard_normal((vectors.shape[1], depth), np.float32)
        leaves = [np.arange(len(vectors))]
        for level in range(depth):
            ordered = (leaf[np.argsort(heights[leaf, level])] for leaf in leaves)
            leaves = [half for leaf in ordered for half in np.array_split(leaf, 2)]
        yield from leaves


def pairs_sharing(keys: np.ndarray) -> np.ndarray:
    """(pairs, 2) indices that link each key, or row of keys, to the first one equal to it."""
    axis = 0 if keys.ndim > 1 else None
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True, axis=axis)
    pairs = np.stack([first[inverse.ravel()], np.arange(len(keys))], 1)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def connected(count: int, *pairs: np.ndarray) -> np.ndarray:
    """A group number for each of `count` items, equal for those that pairs link."""
    links = np.concatenate(pairs)
    if not len(links):
        return np.arange(count)
    from scipy import sparse

    graph = sparse.coo_array((np.ones(len(links), bool), tuple(links.T)), (count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1]
