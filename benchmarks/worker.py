"""One contender's process.

Its function either does a whole job and returns nothing, or sets up and returns a function
that does some work and says how many units that was. Each input line then asks for a timing.
"""

import contextlib
import importlib
import json
import sys
import time


def main() -> None:
    module, name = sys.argv[1].split(".")
    function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    work = function(**json.loads(sys.argv[2]))
    for _ in sys.stdin if work else ():
        with contextlib.redirect_stdout(sys.stderr):
            started = time.perf_counter()
            units = work()
        print((time.perf_counter() - started) / units, flush=True)


if __name__ == "__main__":
    main()
