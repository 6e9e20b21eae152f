"""Times hubcap and its peers side by side, checks that each target ends equal, and prints ratios."""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

import crowd
import hubcap
import on_foxpro
import running
import wide
from on_firebird import Firebird
from on_mariadb import Mariadb
from on_postgres import Postgres
from on_sqlite import Sqlite
from servers import Server
from shapes import SHAPES
from workload import PHASES, Contender, Workload


class Engine(wide.Engine, Protocol):
    peers: dict[str, Callable[[Workload, Path], Contender]]

    def hubcap(self, workload: Workload, folder: Path) -> hubcap.Hubcap: ...

    def application_seconds(self, workload: Workload, folder: Path, captured: bool) -> float: ...


ENGINES: dict[str, Callable[[], Engine]] = {
    "sqlite": Sqlite,
    "postgres": Postgres,
    "mariadb": Mariadb,
    "firebird": Firebird,
}


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="hubcap-bench-") as folder:
        os.chmod(folder, 0o755)  # a server may run as another user
        yield Path(folder)


def seconds(work: Callable[..., object], *arguments: str) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def race(contender: Contender) -> list[float]:
    times = []
    for phase in PHASES:
        contender.write(phase)
        os.sync()  # or the first fsync would pay for the application's writes
        times.append(seconds(contender.catch_up, phase))
        if not contender.is_equal():
            raise SystemExit(f"{type(contender).__name__}: the target differs after the {phase} phase")
    return times


def measure(engine: Engine, workload: Workload, repeats: int, alone: bool) -> None:
    runs: dict[str, list[list[float]]] = {}
    idle, slowdowns = [], []
    for _ in range(repeats):
        with scratch() as folder, closing(engine.hubcap(workload, folder)) as ours:
            runs.setdefault("hubcap", []).append(race(ours))
            idle += [seconds(hubcap.run, "sync", ours.source.address) for _ in range(5)]
        if alone:
            continue
        for name, start in engine.peers.items():
            with scratch() as folder, closing(start(workload, folder)) as peer:
                runs.setdefault(name, []).append(race(peer))
        small = Workload(len(workload.sales) // 5)
        with scratch() as one, scratch() as other:
            captured = engine.application_seconds(small, one, True)
            slowdowns.append(captured / engine.application_seconds(small, other, False))

    medians = {name: [statistics.median(phase) for phase in zip(*times, strict=True)] for name, times in runs.items()}
    print(f"\n{engine.name}: catch-up in seconds, median of {repeats}, {len(workload.sales):,} rows")
    print(f"{'':24}" + "".join(f"{label:>8}" for label in (*PHASES, "sum")) + "  hubcap's speed")
    for name, times in medians.items():
        figures = "".join(f"{value:8.2f}" for value in (*times, sum(times)))
        print(f"{name:24}{figures}  {sum(times) / sum(medians['hubcap']):.2f}x")
    rows = len(workload.sales)
    print(f"bytes uploaded a row: {ours.costs['insert'].uploaded / rows:.1f} inserted,", end=" ")
    print(f"{ours.costs['update'].uploaded / rows:.1f} updated")
    print(f"peak memory: {max(cost.peak_kilobytes for cost in ours.costs.values()) / 1024:.0f} MB")
    print(f"a sync with nothing to do: {statistics.median(idle) * 1000:.0f} ms")
    if slowdowns:
        print(f"the application's small transactions take {statistics.median(slowdowns):.2f}x as long")
    if isinstance(engine, Postgres) and not alone:
        with scratch() as one, scratch() as other, scratch() as third:
            print(f"its bulk writes take {engine.bulk_slowdowns([one, other, third])}")
    if isinstance(engine, Server) and not alone:
        with scratch() as folder:
            print(f"contention: {engine.contend(folder)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", action="append", choices=ENGINES, help="all of them unless given")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="time hubcap without its peers")
    parser.add_argument("--wide", nargs="*", choices=SHAPES, help="time every command on these shapes, or on all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes of --wide and --foxpro")
    parser.add_argument("--crowd", type=int, metavar="NODES", help="time this many SQLite nodes on a PostgreSQL hub")
    parser.add_argument("--running", action="store_true", help="time two nodes under `hubcap run`")
    parser.add_argument("--foxpro", action="store_true", help="time a folder of DBF files")
    arguments = parser.parse_args()
    if arguments.foxpro:
        with scratch() as folder:
            on_foxpro.measure(round(500_000 * arguments.scale), folder)
        return
    if arguments.running:
        with scratch() as folder:
            running.measure(folder)
        return
    if arguments.crowd:
        with scratch() as folder:
            crowd.measure(arguments.crowd, folder)
        return
    for name in arguments.engine or ENGINES:
        if arguments.wide is None:
            measure(ENGINES[name](), Workload(arguments.rows), arguments.repeats, arguments.alone)
        else:
            wide.measure(ENGINES[name](), arguments.wide, arguments.scale, scratch)


if __name__ == "__main__":
    main()
