"""SQLite: hubcap, the session extension, and the floor."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import apsw

from hubcap import Hubcap
from shapes import Words
from workload import CHECKSUM, Contender, Workload, schema


class File:
    def __init__(self, path: Path, with_table: bool = True) -> None:
        self.address = str(path)
        if with_table:
            self.run(schema(key="integer"))

    def connect(self, durable: bool = False) -> apsw.Connection:
        connection = apsw.Connection(self.address)
        connection.set_busy_timeout(60_000)
        connection.pragma("synchronous", "full" if durable else "off")
        return connection

    def run(self, sql: str) -> str:
        with closing(self.connect()) as connection:
            rows = [row for line in sql.splitlines() for row in connection.execute(line)]
        return "\n".join("|".join(map(str, row)) for row in rows)

    def drop(self) -> None:
        Path(self.address).unlink()


class Pair:
    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        self.source, self.target = File(folder / "source.db"), File(folder / "target.db")
        self.writer, self.applier = self.source.connect(), self.target.connect(durable=True)

    def write(self, phase: str) -> None:
        for line in self.workload.script(phase).splitlines():
            self.writer.execute(line)

    def is_equal(self) -> bool:
        return self.source.run(CHECKSUM) == self.target.run(CHECKSUM)

    def close(self) -> None:
        self.writer.close()
        self.applier.close()


class SessionExtension(Pair):
    def write(self, phase: str) -> None:
        self.session = apsw.Session(self.writer, "main")
        self.session.attach("sales")
        super().write(phase)

    def catch_up(self, phase: str) -> None:
        apsw.Changeset.apply(self.session.changeset(), self.applier)
        self.session.close()


class Floor(Pair):
    """The net rows, already in memory, through one prepared statement."""

    def write(self, phase: str) -> None:
        super().write(phase)
        self.rows: list[tuple[apsw.SQLiteValue, ...]]
        if phase == "insert":
            self.sql, self.rows = "INSERT INTO sales VALUES (?, ?, ?, ?, ?, ?, ?)", [*self.workload.sales]
        elif phase == "delete":
            self.sql, self.rows = "DELETE FROM sales WHERE id = ?", [(key + 1,) for key in range(self.workload.deleted)]
        else:
            self.sql, self.rows = "UPDATE sales SET qty = ? WHERE id = ?", [*self.workload.net_quantities(phase)]

    def catch_up(self, phase: str) -> None:
        with self.applier:
            self.applier.executemany(self.sql, self.rows)


class Sqlite:
    name = "sqlite"
    words = Words(
        series="(WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count}) SELECT n FROM s)",
        random_text="hex(randomblob(16))",
        random_megabyte="randomblob(1000000 + 0 * random())",
        blob="blob",
        join="{} || ({})".format,
        trigger="CREATE TRIGGER on_{table} AFTER INSERT ON {table} BEGIN {statement}; END;\n",
    )

    def __init__(self) -> None:
        self.peers: dict[str, Callable[[Workload, Path], Contender]] = {
            "session extension": SessionExtension,
            "floor": Floor,
        }

    def empty(self, folder: Path, name: str) -> File:
        return File(folder / f"{name}.db", with_table=False)

    def hubcap(self, workload: Workload, folder: Path) -> Hubcap:
        hub = File(folder / "hub.db", with_table=False)
        return Hubcap(workload, folder, File(folder / "source.db"), File(folder / "target.db"), hub)

    def application_seconds(self, workload: Workload, folder: Path, captured: bool) -> float:
        """Small transactions through prepared statements: ten inserts each, then ten updates each."""
        source = File(Path(self.hubcap(workload, folder).source.address), False) if captured else File(folder / "a.db")
        inserts, updates = "INSERT INTO sales VALUES (?, ?, ?, ?, ?, ?, ?)", "UPDATE sales SET qty = ? WHERE id = ?"
        with closing(source.connect()) as connection:
            start = time.perf_counter()
            for sql, rows in ((inserts, workload.sales), (updates, workload.hot)):
                for at in range(0, len(rows), 10):
                    with connection:
                        connection.executemany(sql, rows[at : at + 10])
            return time.perf_counter() - start
