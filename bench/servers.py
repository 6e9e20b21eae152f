"""What PostgreSQL and MariaDB share here: databases on the servers that bench/run starts, through their own clients."""

import random
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from hubcap import Database as AnyDatabase
from hubcap import Hubcap
from shapes import Words
from workload import CHECKSUM, Workload

BULK_ROWS = 200_000


class Database:
    """A new database on the server at `port`. `run` is the application's connection, and `admin` a durable one."""

    scheme = ""
    schema = ""
    without_fsync = ""
    past_errors = ""

    def __init__(self, port: str, with_table: bool = True, name: str | None = None) -> None:
        self.port, self.name = port, name or f"bench_{uuid.uuid4().hex[:8]}"
        self.address = f"{self.scheme}@127.0.0.1:{port}/{self.name}"
        if name is None:
            execute(self.client(None), f"CREATE DATABASE {self.name}")
            self.admin(self.schema if with_table else "")

    def client(self, database: str | None) -> list[str]:
        raise NotImplementedError

    def persistent_client(self) -> list[str]:
        """A client that goes on after an error."""
        return [*self.client(self.name), self.past_errors]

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
    words: Words

    def empty(self, folder: Path, name: str) -> Database:
        return self.database(self.ports[name in ("target", "third")], with_table=False)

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

    def bulk_seconds(self, contender: Hubcap | Pair, source: AnyDatabase) -> float:
        """One statement that inserts many rows, and one that updates them all."""
        with closing(contender):
            rows = self.words.rows("sales", "n, n % 50, n % 9973, 1, 9.95, 'a note', NULL", BULK_ROWS)
            start = time.perf_counter()
            source.run(f"{rows} UPDATE sales SET qty = qty + 1;")
            return time.perf_counter() - start

    def contend(self, folder: Path) -> str:
        """One application on each node updates 100 shared rows, five to a transaction, while both keep syncing."""
        rng, count = random.Random(2), 20_000
        with closing(self.hubcap(Workload(100), folder)) as pair:
            pair.write("insert")
            pair.catch_up("insert")
            writers = []
            for port, node in zip(self.ports, (pair.source, pair.target), strict=False):
                update = "UPDATE sales SET qty = qty + 1 WHERE id = {};"
                rows = (rng.sample(range(1, 101), 5) for _ in range(count))
                (folder / port).write_text(
                    "".join(f"BEGIN; {''.join(map(update.format, keys))} COMMIT;\n" for keys in rows)
                )
                client = self.database(port, name=node.address.rsplit("/", 1)[1]).persistent_client()
                with (folder / port).open() as script, (folder / "errors").open("a") as errors:
                    writers.append(subprocess.Popen(client, stdin=script, stdout=errors, stderr=errors))
            syncs = 0
            while any(writer.poll() is None for writer in writers):
                pair.catch_up("insert")
                syncs += 2
            for _ in range(3):
                pair.catch_up("insert")
            if not pair.is_equal():
                raise SystemExit("the nodes differ after contention")
        deadlocks = (folder / "errors").read_text().lower().count("deadlock")
        return f"{deadlocks} deadlocks in {2 * count:,} transactions, beside {syncs:,} syncs"
