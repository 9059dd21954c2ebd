"""Ordered, bounded background work. The decoders release the GIL, so threads are enough."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

_THREADS_PER_DEVICE = 16


def thread_count(devices: int = 1) -> int:
    """How many threads prepare images for this many devices."""
    return min(os.process_cpu_count() or 1, _THREADS_PER_DEVICE * devices)


WORKERS = thread_count()


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def parallel_map[T, R](
    function: Callable[[T], R], items: Iterable[T], chunk: int = 1, threads: int = WORKERS
) -> Iterator[R]:
    """Like `map`, running a few chunks ahead of the consumer."""
    iterator = iter(items)
    first = list(islice(iterator, 2))
    if len(first) < 2:  # not worth a thread
        yield from map(function, first)
        return
    pending: deque[Future[list[R]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for group in chunks(chain(first, iterator), chunk):
            pending.append(pool.submit(list, map(function, group)))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
