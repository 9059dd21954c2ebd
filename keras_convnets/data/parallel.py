"""Ordered, bounded background work. The decoders release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
WORKERS = min(_CORES or 1, 16)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def parallel_map(function: Callable[[T], R], items: Iterable[T], chunk: int = 1) -> Iterator[R]:
    """Like `map`, running a few chunks ahead of the consumer."""
    iterator = iter(items)
    first = list(islice(iterator, 2))
    if len(first) < 2:  # not worth a thread
        yield from map(function, first)
        return
    pending: deque[Future[list[R]]] = deque()
    pool = ThreadPoolExecutor(WORKERS)
    try:
        for group in chunks(chain(first, iterator), chunk):
            pending.append(pool.submit(list, map(function, group)))
            if len(pending) > 2 * WORKERS:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
