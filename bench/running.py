"""Two nodes under `hubcap run`: how long a change takes, and what a node costs while nothing happens."""

import random
import statistics
import subprocess
import time
from pathlib import Path

import hubcap
from on_postgres import PostgresDatabase, ports
from on_sqlite import File

CHANGES = 21
IDLE_SECONDS = 60
# The looks have slowed to their longest interval by then.
QUIET_SECONDS = 8
BULK = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 300000) "


def processor_seconds(process: int) -> float:
    """Of all its threads, also those that have ended."""
    return time.clock_gettime((~process << 3) | 2)


def resident_megabytes(process: int) -> float:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * 4096 / 1e6


def delay(source: File, target: File, sql: str) -> float:
    count = "SELECT MAX(id) FROM sale"
    source.run(sql)
    start, expected = time.perf_counter(), source.run(count)
    while target.run(count) != expected:
        time.sleep(0.005)
    return time.perf_counter() - start


def measure_on(label: str, hub: hubcap.Database, folder: Path) -> None:
    source, target = nodes = [File(folder / f"{label}-{name}.db", with_table=False) for name in ("a", "b")]
    source.run("CREATE TABLE sale (id INTEGER PRIMARY KEY, note TEXT)")
    for name, node in zip("ab", nodes, strict=True):
        hubcap.run("install", node.address, "--hub", hub.address, "--node", name, "--all")
    running = [subprocess.Popen([hubcap.BINARY, "run", node.address, "--quiet"]) for node in nodes]
    try:
        for traffic, pause in (("steady", 0.5), ("rare", QUIET_SECONDS)):
            delays = []
            for _ in range(CHANGES):
                time.sleep(pause + random.random())
                delays.append(delay(source, target, "INSERT INTO sale (note) VALUES ('tea')"))
            print(f"{label} hub, {traffic} changes: {statistics.median(delays):.2f} s, at most {max(delays):.2f} s")
        delay(source, target, BULK + "INSERT INTO sale (note) SELECT hex(randomblob(20)) FROM n")
        time.sleep(QUIET_SECONDS)
        before = [processor_seconds(process.pid) for process in running]
        time.sleep(IDLE_SECONDS)
        used = max(processor_seconds(process.pid) - then for process, then in zip(running, before, strict=True))
        memory = max(resident_megabytes(process.pid) for process in running)
        print(f"{label} hub, idle: {100 * used / IDLE_SECONDS:.2f}% of a core, {memory:.0f} MB", flush=True)
    finally:
        for process in running:
            process.terminate()
            process.wait()
    hub.drop()


def measure(folder: Path) -> None:
    measure_on("SQLite", File(folder / "hub.db", with_table=False), folder)
    measure_on("PostgreSQL", PostgresDatabase(ports()[0], with_table=False), folder)
