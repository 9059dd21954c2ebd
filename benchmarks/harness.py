"""Running contenders in turn, each in a process of its own."""

import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent


@dataclass(frozen=True)
class Bench:
    """What every job is given. `python -m benchmarks --help` describes the options."""

    data: Path
    scratch: Path
    rounds: int
    precision: str
    compiles: bool
    googlenet: str
    release: str

    @property
    def output(self) -> Path:
        """Where a timed process may write. It is removed before the next one starts."""
        return self.scratch / "output"

    def photos(self, count: int) -> list[Path]:
        return list(islice(cycle(sorted(self.data.glob("*/*/*.jpg"))), count))

    def folder_of(self, count: int) -> Path:
        folder = self.scratch / f"{count} photos"
        (folder / "all").mkdir(parents=True)
        for index, photo in enumerate(self.photos(count)):
            shutil.copy(photo, folder / "all" / f"{index}.jpg")
        return folder


@dataclass
class Contender:
    name: str
    command: Sequence[object]
    seconds: list[float] = field(default_factory=list)
    peak_mb: float = 0
    output: str = ""
    folder: Path = ROOT  # Python looks here first for the package
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def start(self) -> subprocess.Popen[str]:
        pipe = subprocess.PIPE
        errors = None if os.environ.get("BENCHMARK_DEBUG") else subprocess.DEVNULL
        return subprocess.Popen(
            list(map(str, self.command)),
            stdin=pipe,
            stdout=pipe,
            stderr=errors,
            text=True,
            cwd=self.folder,
            env=os.environ | self.environment,
        )

    def finish(self, process: subprocess.Popen[str]) -> None:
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


def time_processes(contenders: Sequence[Contender], bench: Bench) -> None:
    os.environ["KERAS_CONVNETS_CACHE"] = str(bench.scratch / "cache")
    for contender in list(contenders) * bench.rounds:
        for folder in (bench.output, bench.scratch / "cache/embeddings"):
            shutil.rmtree(folder, ignore_errors=True)
        time_once(contender)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.processor()}, {os.cpu_count()} cores"


def report(title: str, contenders: Sequence[Contender]) -> None:
    """The first contender is ours. A ratio above 1 means that it is the faster.

    Ratios are taken within each round, and given as their median, least and greatest.
    """
    print(f"\n{title}")
    for contender in contenders:
        seconds = contender.median
        shown = f"{seconds:8.1f} s " if seconds >= 1 else f"{1000 * seconds:8.2f} ms"
        line = f"  {contender.name:32}{shown}{contender.peak_mb:8.0f} MB"
        if contender is not contenders[0]:
            pairs = zip(contender.seconds, contenders[0].seconds, strict=True)
            ratios = [theirs / ours for theirs, ours in pairs]
            line += f"{statistics.median(ratios):8.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line, flush=True)
