"""Times every command on each of the shapes, at a usual size and at ten times that."""

import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import hubcap
from shapes import SHAPES, Shape, Words

STEPS = ("install", "load", "send", "receive", "idle", "replay", "inspect", "status", "conflicts", "uninstall")


class Engine(Protocol):
    name: str

    @property
    def words(self) -> Words: ...

    def empty(self, folder: Path, name: str) -> hubcap.Database: ...


class Timer:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(STEPS, 0.0)
        self.peaks = dict.fromkeys(STEPS, 0)

    def run(self, step: str, *arguments: str, status: int = 0) -> None:
        start = time.perf_counter()
        self.peaks[step] = max(self.peaks[step], hubcap.run(*arguments, status=status))
        self.seconds[step] += time.perf_counter() - start


def go_through(engine: Engine, shape: Shape, folder: Path) -> Timer:
    """The third node never syncs again after joining, and gets the source's edits as files."""
    timer, attention = Timer(), 3 if shape.held else 0
    source, target, third, hub = (engine.empty(folder, name) for name in ("source", "target", "third", "hub"))
    for node in (source, target, third):
        node.run(shape.schema)
    source.run(shape.rows)
    os.sync()
    for step, name, node in (("install", "source", source), ("load", "target", target), ("", "third", third)):
        arguments = ["install", node.address, "--hub", hub.address, "--node", name, "--archive", str(folder / name)]
        if step:
            timer.run(step, *arguments, *(["--all", *shape.flags] if node is source else []))
        else:
            hubcap.run(*arguments)

    target.run(shape.target_edits)
    for _ in range(shape.sessions - 1):
        source.run(shape.source_edits)
        hubcap.run("sync", source.address, "--offline")
    source.run(shape.source_edits)
    os.sync()
    timer.run("send", "sync", source.address)
    timer.run("replay", "replay", third.address, str(folder / "source"))
    if third.run(shape.checksum) != source.run(shape.checksum):
        raise SystemExit("the node that replayed the files differs")
    timer.run("receive", "sync", target.address, status=attention)
    hubcap.run("sync", source.address, status=attention)
    if target.run(shape.checksum) != source.run(shape.checksum):
        raise SystemExit("the target differs")

    timer.run("idle", "sync", target.address, status=attention)
    timer.run("inspect", "inspect", str(max((folder / "source").iterdir(), key=lambda file: file.stat().st_size)))
    timer.run("status", "status", target.address, status=attention)
    timer.run("conflicts", "conflicts", target.address, status=attention)
    timer.run("uninstall", "uninstall", target.address)
    for database in (source, target, third, hub):
        database.drop()
    return timer


def measure(
    engine: Engine, names: list[str], scale: float, scratch: Callable[[], AbstractContextManager[Path]]
) -> None:
    print(f"\n{engine.name}: seconds at the large size, and how many times those at a tenth of it")
    print(f"{'':26}" + "".join(f"{step:>12}" for step in STEPS) + "  peak MB")
    for name in names or SHAPES:
        make, size = SHAPES[name]
        size = int(size * scale)
        with scratch() as one, scratch() as other:
            usual = go_through(engine, make(engine.words, size // 10), one)
            large = go_through(engine, make(engine.words, size), other)
        cells = (f"{large.seconds[step]:7.2f} {large.seconds[step] / usual.seconds[step]:3.0f}x" for step in STEPS)
        hungriest = max(STEPS, key=large.peaks.__getitem__)
        print(f"{name:15}{size:11,}{''.join(cells)}  {large.peaks[hungriest] / 1024:.0f} ({hungriest})", flush=True)
