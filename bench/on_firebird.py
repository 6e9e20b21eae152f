"""Firebird: hubcap and the floor. Firebird 3 has no replication of its own."""

import os
import re
import shutil
import subprocess
import time
import uuid
from collections.abc import Callable
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from pathlib import Path

from firebird.driver import Connection, connect

from hubcap import Hubcap
from shapes import Words
from workload import CHECKSUM, Contender, Workload, schema

UPDATE = "UPDATE sales SET qty = ? WHERE id = ?"
INSERT = "INSERT INTO sales VALUES (?, ?, ?, ?, ?, ?, ?)"


def in_dialect(sql: str) -> str:
    """There is no % and no LENGTH, and short text is not a blob."""
    sql = re.sub(r"(\w+) % (\d+)", r"mod(\1, \2)", sql)
    return re.sub(r"\blength\(", "char_length(", sql).replace("note text", "note varchar(60)")


class Database:
    """A new database on the source's server or the target's, with forced writes as by default."""

    def __init__(self, is_target: bool, with_table: bool = True) -> None:
        port, folder = os.environ["HUBCAP_BENCH_FIREBIRD"].split()[is_target].split(":")
        self.file = Path(folder) / f"bench_{uuid.uuid4().hex[:8]}.fdb"
        shutil.copy(Path(folder) / "empty.fdb", self.file)
        self.address, self.native = f"firebird://shop@127.0.0.1:{port}/{self.file}", f"127.0.0.1/{port}:{self.file}"
        self.run(schema() if with_table else "")

    def connect(self) -> Connection:
        return connect(self.native, user="shop", password=os.environ["ISC_PASSWORD"], charset="UTF8")

    def run(self, sql: str) -> str:
        """In one transaction, but for DDL: the application's commits cannot be kept from waiting for the disk."""
        rows = []
        statements = re.findall(r"CREATE TRIGGER.*END|[^;\s][^;]*", in_dialect(sql))
        with closing(self.connect()) as connection:
            for statement in statements:
                if statement.startswith("SELECT"):
                    with connection.cursor() as cursor:
                        rows += cursor.execute(statement).fetchall()
                elif statement not in ("BEGIN", "COMMIT"):
                    connection.execute_immediate(statement)
                if statement.startswith("CREATE"):
                    connection.commit()
            if connection.is_active():
                connection.commit()
        return "\n".join("|".join(map(str, row)) for row in rows)

    def drop(self) -> None:
        self.file.unlink()


def typed_sales(workload: Workload) -> list[tuple[object, ...]]:
    return [(*sale[:4], Decimal(str(sale[4])), sale[5], datetime.fromisoformat(sale[6])) for sale in workload.sales]


class Floor:
    """The net rows, already in memory, through one prepared statement in one transaction."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload, self.source, self.target = workload, Database(False), Database(True)

    def write(self, phase: str) -> None:
        self.source.run(self.workload.script(phase))
        self.rows: list[tuple[object, ...]]
        if phase == "insert":
            self.sql, self.rows = INSERT, typed_sales(self.workload)
        elif phase == "delete":
            self.sql, self.rows = "DELETE FROM sales WHERE id = ?", [(key + 1,) for key in range(self.workload.deleted)]
        else:
            self.sql, self.rows = UPDATE, [*self.workload.net_quantities(phase)]

    def catch_up(self, phase: str) -> None:
        with closing(self.target.connect()) as connection, connection.cursor() as cursor:
            cursor.executemany(cursor.prepare(self.sql), self.rows)
            connection.commit()

    def is_equal(self) -> bool:
        return self.source.run(CHECKSUM) == self.target.run(CHECKSUM)

    def close(self) -> None:
        self.source.drop()
        self.target.drop()


class ServersOwnLoop(Floor):
    """The same rows copied by the server from a table of its own, so that no driver's time is in it."""

    def write(self, phase: str) -> None:
        super().write(phase)
        self.target.run("CREATE TABLE staged (qty int, id bigint)" if phase == "update" else "")
        if phase == "insert":
            self.target.run(schema().split(";")[0].replace("sales", "arrived").replace(" PRIMARY KEY", ""))
            self.sql, self.copy = INSERT.replace("sales", "arrived"), "INSERT INTO sales SELECT * FROM arrived"
        elif phase == "delete":
            self.copy = f"DELETE FROM sales WHERE id <= {self.workload.deleted}"
            return
        else:
            self.target.run("DELETE FROM staged")
            self.sql = "INSERT INTO staged VALUES (?, ?)"
            self.copy = "MERGE INTO sales s USING staged v ON s.id = v.id WHEN MATCHED THEN UPDATE SET qty = v.qty"
        super().catch_up(phase)

    def catch_up(self, phase: str) -> None:
        self.target.run(self.copy)


class Firebird:
    name = "firebird"
    words = Words(
        series="counting({count})",
        random_text="replace(uuid_to_char(gen_uuid()), '-', '')",
        random_megabyte="(SELECT list(gen_uuid(), '') FROM counting(62500))",
        blob="blob",
        join="{} || ({})".format,
        trigger="CREATE TRIGGER on_{table} FOR {table} AFTER INSERT AS BEGIN {statement}; END\n",
    )

    def __init__(self) -> None:
        self.peers: dict[str, Callable[[Workload, Path], Contender]] = {
            "floor": Floor,
            "the server's own loop": ServersOwnLoop,
        }

    def empty(self, folder: Path, name: str) -> Database:
        database = Database(name in ("target", "third"), with_table=False)
        with closing(database.connect()) as connection:
            body = "BEGIN n = 0; WHILE (n < most) DO BEGIN n = n + 1; SUSPEND; END END"
            connection.execute_immediate(f"CREATE PROCEDURE counting (most int) RETURNS (n int) AS {body}")
            connection.commit()
        return database

    def hubcap(self, workload: Workload, folder: Path) -> Hubcap:
        return Hubcap(workload, folder, Database(False), Database(True), Database(False, with_table=False))

    def application_seconds(self, workload: Workload, folder: Path, captured: bool) -> float:
        """Small transactions through prepared statements: ten inserts each, then ten updates each."""
        source = Database(False)
        if captured:
            Hubcap(workload, folder, source, Database(True), Database(False, with_table=False))
        subprocess.run(["gfix", "-user", "shop", "-write", "async", source.native], check=True)
        with closing(source.connect()) as connection, connection.cursor() as cursor:
            start = time.perf_counter()
            for sql, rows in ((INSERT, typed_sales(workload)), (UPDATE, workload.hot)):
                statement = cursor.prepare(sql)
                for at in range(0, len(rows), 10):
                    cursor.executemany(statement, rows[at : at + 10])
                    connection.commit()
            return time.perf_counter() - start
