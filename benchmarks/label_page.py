"""How long `label` takes for the next screenful of a large folder, and its peak memory."""

import argparse
import csv
import json
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from urllib.request import urlopen

from benchmarks.commands import enlarged


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.label_page", description=__doc__)
    parser.add_argument("data", type=Path, help="train/ and val/, each with class folders of .jpg")
    parser.add_argument("--images", type=int, default=10_000, help="at least; as turned copies")
    parser.add_argument("--labels", type=int, default=500)
    options, others = parser.parse_known_args()  # the others are `label`'s
    with tempfile.TemporaryDirectory() as scratch:
        times = -(-options.images // len(list(options.data.glob("*/*/*.jpg"))))
        folder, table = (
            enlarged(options.data, Path(scratch, "photos"), times),
            Path(scratch, "a.csv"),
        )
        files = sorted(folder.rglob("*.jpg"))
        labelled = files[:: len(files) // options.labels][: options.labels]
        with table.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("path", "label"), *((x, x.parent.name) for x in labelled)])
        command = [
            sys.executable,
            "-m",
            "keras_convnets_cli",
            "label",
            str(folder),
            f"--output={table}",
        ]
        with subprocess.Popen(
            [*command, "--port=0", *others], stderr=subprocess.PIPE, text=True
        ) as server:
            try:
                assert server.stderr
                addresses = (re.search(r"http://\S+", line) for line in server.stderr)
                measure(next(filter(None, addresses))[0])
            finally:
                server.terminate()
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.1f} GB")


def measure(url: str) -> None:
    def call(path: str, body: object = None) -> Any:
        with urlopen(f"{url}/{path}", None if body is None else json.dumps(body).encode()) as reply:
            return json.load(reply)

    started, first = time.perf_counter(), None
    while (progress := call("progress"))["done"] < progress["total"]:
        if progress["error"]:
            raise SystemExit(progress["error"])
        first = first or (progress["ready"] and time.perf_counter() - started)
        time.sleep(0.5)
    total = time.perf_counter() - started
    print(f"Usable after {first:.0f} s; {progress['ready']:,} images in {total:.0f} s")
    tiles, seconds = call("screen", {})["tiles"], []
    for _ in range(5):
        started = time.perf_counter()
        call("labels", {"changes": [(x["id"], None, Path(x["name"]).parent.name) for x in tiles]})
        tiles = call("screen", {})["tiles"]
        seconds.append(time.perf_counter() - started)
    print(f"The next screenful: {statistics.median(seconds):.2f} s; at most {max(seconds):.2f}")


if __name__ == "__main__":
    main()
