"""Merging the items of requests that arrive together into batches."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from keras_convnets.core.parallel import WORKERS


class Batcher[R]:
    """Prepares items in threads, and runs one batch at a time of those that are ready.

    No item waits for company: a batch is whatever became ready while the last one ran.

    Args:
        prepare: From an item to what `run` takes.
        run: From a list of prepared items to a result for each.
        capacity: How many items may be unanswered at once.
    """

    def __init__(
        self,
        prepare: Callable[[Any], Any],
        run: Callable[[list[Any]], Sequence[R]],
        batch_size: int,
        capacity: int,
    ) -> None:
        self._prepare, self._run = prepare, run
        self._batch_size, self._free_places = batch_size, capacity
        self._preparers, self._runner = ThreadPoolExecutor(WORKERS), ThreadPoolExecutor(1)
        # Prepared items may be far larger than their files, so few are made ahead.
        self._ahead, self._turn = asyncio.Semaphore(2 * batch_size), asyncio.Lock()
        self._ready: list[tuple[Any, asyncio.Future[R | Exception]]] = []

    async def submit(self, items: Sequence[Any]) -> list[R | BaseException]:
        """Return each item's result or exception. Raise `asyncio.QueueFull` if there is no room."""
        if len(items) > self._free_places:
            raise asyncio.QueueFull
        self._free_places -= len(items)
        try:
            return await asyncio.gather(*map(self._result, items), return_exceptions=True)
        finally:
            self._free_places += len(items)

    async def _result(self, item: Any) -> R | Exception:
        loop = asyncio.get_running_loop()
        async with self._ahead:
            prepared = await loop.run_in_executor(self._preparers, self._prepare, item)
            own: asyncio.Future[R | Exception] = loop.create_future()
            self._ready.append((prepared, own))
            async with self._turn:  # taken in order, so an unanswered item is first in line
                if not own.done():
                    batch, futures = zip(*self._ready[: self._batch_size], strict=True)
                    del self._ready[: self._batch_size]
                    results = await loop.run_in_executor(self._runner, self._isolated, list(batch))
                    for future, result in zip(futures, results, strict=True):
                        future.set_result(result)
        return own.result()

    def _isolated(self, batch: list[Any]) -> Sequence[R | Exception]:
        """If a batch fails, run its items singly, so that only the one at fault fails."""
        try:
            return self._run(batch)
        except Exception as error:
            return [error] if len(batch) == 1 else [self._isolated([x])[0] for x in batch]
