"""What PostgreSQL and MariaDB share here: databases on the servers that bench/run starts, through their own clients."""

import subprocess
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from hubcap import Hubcap
from workload import CHECKSUM, Workload


class Database:
    """A new database on the server at `port`. `run` is the application's connection, and `admin` a durable one."""

    scheme = ""
    schema = ""
    without_fsync = ""

    def __init__(self, port: str, with_table: bool = True, name: str | None = None) -> None:
        self.port, self.name = port, name or f"bench_{uuid.uuid4().hex[:8]}"
        self.address = f"{self.scheme}@127.0.0.1:{port}/{self.name}"
        if name is None:
            execute(self.client(None), f"CREATE DATABASE {self.name}")
            self.admin(self.schema if with_table else "")

    def client(self, database: str | None) -> list[str]:
        raise NotImplementedError

    def admin(self, sql: str) -> str:
        return execute(self.client(self.name), sql)

    def run(self, sql: str) -> str:
        return self.admin(self.without_fsync + sql)

    def drop(self) -> None:
        execute(self.client(None), f"DROP DATABASE {self.name}")


def execute(client: list[str], sql: str) -> str:
    return subprocess.run(client, input=sql, text=True, check=True, stdout=subprocess.PIPE).stdout.strip()


def wait_until(is_done: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 600
    while not is_done():
        if time.monotonic() > deadline:
            raise SystemExit("a peer did not catch up")
        time.sleep(0.02)


class Pair:
    """A peer's source and target."""

    def __init__(self, workload: Workload, source: Database, target: Database) -> None:
        self.workload, self.source, self.target = workload, source, target

    def write(self, phase: str) -> None:
        self.source.run(self.workload.script(phase))

    def is_equal(self) -> bool:
        return self.source.run(CHECKSUM) == self.target.run(CHECKSUM)

    def close(self) -> None:
        self.target.drop()
        self.source.drop()


class Server:
    """An engine whose source and target are on two servers. hubcap's hub is a third database, beside the source."""

    database: type[Database]
    ports: list[str]

    def hubcap(self, workload: Workload, folder: Path) -> Hubcap:
        source, target = (self.database(port) for port in self.ports[:2])
        return Hubcap(workload, folder, source, target, self.database(self.ports[0], with_table=False))

    def application_seconds(self, workload: Workload, folder: Path, captured: bool) -> float:
        """Small transactions: ten inserts each, then ten updates each."""
        source = self.hubcap(workload, folder).source if captured else self.database(self.ports[0])
        script = workload.script("insert") + workload.script("hot")
        start = time.perf_counter()
        source.run(script)
        seconds = time.perf_counter() - start
        source.drop()
        return seconds
