"""Running contenders in turn, each in a process of its own."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


@dataclass
class Contender:
    name: str
    command: Sequence[object]
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0
    output: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def start(self) -> "subprocess.Popen[str]":
        pipe = subprocess.PIPE
        errors = None if os.environ.get("BENCHMARK_DEBUG") else subprocess.DEVNULL
        return subprocess.Popen(
            list(map(str, self.command)),
            stdin=pipe,
            stdout=pipe,
            stderr=errors,
            text=True,
            cwd=ROOT,
        )

    def finish(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin and process.stdout
        process.stdin.close()
        self.output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"{self.name} failed. Set BENCHMARK_DEBUG=1 to see why.")
        self.peak_mb = max(self.peak_mb, usage.ru_maxrss / 1000)


def worker(name: str, function: str, /, **arguments: Any) -> Contender:
    """A contender that runs `benchmarks.<function>`; see worker.py."""
    return Contender(
        name,
        [sys.executable, "-m", "benchmarks.worker", function, json.dumps(arguments, default=str)],
    )


def command(name: str, *arguments: object) -> Contender:
    return Contender(name, [sys.executable, "-m", "keras_convnets_cli", *arguments])


def time_warm(contenders: Sequence[Contender], rounds: int) -> None:
    """Set each one up, then ask each in turn for one timing. The first round only warms up."""
    processes = [contender.start() for contender in contenders]
    for number in range(rounds + 1):
        for contender, process in zip(contenders, processes, strict=True):
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                contender.finish(process)
            if number:
                contender.seconds.append(float(line))
            time.sleep(0.1)  # idle thread pools spin for a moment
    for contender, process in zip(contenders, processes, strict=True):
        contender.finish(process)


def time_once(contender: Contender) -> None:
    started = time.perf_counter()
    contender.finish(contender.start())
    contender.seconds.append(time.perf_counter() - started)


def report(title: str, contenders: Sequence[Contender]) -> None:
    """The first contender is ours; a ratio above 1 means that it is the faster."""
    print(f"\n{title}")
    for contender in contenders:
        seconds = contender.median
        shown = f"{seconds:8.2f} s " if seconds >= 1 else f"{1000 * seconds:8.2f} ms"
        ratio = seconds / contenders[0].median
        print(f"  {contender.name:48}{shown}{ratio:8.2f}x{contender.peak_mb:8.0f} MB", flush=True)
