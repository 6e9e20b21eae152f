"""PostgreSQL: logical replication, Bucardo, and the floor."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from servers import Database, Pair, Server, execute, wait_until
from shapes import Words
from workload import Contender, Workload, schema


def ports() -> list[str]:
    return os.environ["HUBCAP_BENCH_POSTGRES"].split()


class PostgresDatabase(Database):
    scheme = "postgres://postgres"
    schema = schema()
    past_errors = "-vON_ERROR_STOP=0"
    without_fsync = "SET synchronous_commit = off;"

    def client(self, database: str | None) -> list[str]:
        return [
            "psql",
            "-XqAt",
            "-vON_ERROR_STOP=1",
            "-h127.0.0.1",
            "-p",
            self.port,
            "-Upostgres",
            database or "postgres",
        ]


class PostgresPair(Pair):
    def __init__(self, workload: Workload, folder: Path) -> None:
        super().__init__(workload, *(PostgresDatabase(port) for port in ports()))


class LogicalReplication(PostgresPair):
    def __init__(self, workload: Workload, folder: Path) -> None:
        super().__init__(workload, folder)
        for database in (self.source, self.target):
            database.admin("CREATE TABLE marker (phase text PRIMARY KEY)")
        self.source.admin("CREATE PUBLICATION bench FOR ALL TABLES")
        origin = f"host=127.0.0.1 port={self.source.port} user=postgres dbname={self.source.name}"
        options = "copy_data = false, enabled = false"
        self.target.admin(f"CREATE SUBSCRIPTION bench CONNECTION '{origin}' PUBLICATION bench WITH ({options})")

    def write(self, phase: str) -> None:
        self.target.admin("ALTER SUBSCRIPTION bench DISABLE")
        wait_until(lambda: self.source.admin("SELECT active FROM pg_replication_slots") == "f")
        # Twice, so that the slot's restart point moves too and earlier phases are not decoded again.
        for _ in range(2):
            self.source.admin("CHECKPOINT; SELECT pg_replication_slot_advance('bench', pg_current_wal_lsn())")
        super().write(phase)
        self.source.admin(f"INSERT INTO marker VALUES ('{phase}')")

    def catch_up(self, phase: str) -> None:
        marked = f"EXISTS (SELECT FROM marker WHERE phase = '{phase}')"
        wait = f"DO $$ BEGIN WHILE NOT {marked} LOOP PERFORM pg_sleep(0.005); COMMIT; END LOOP; END $$"
        self.target.admin(f"ALTER SUBSCRIPTION bench ENABLE; SET statement_timeout = '600s'; {wait}")

    def close(self) -> None:
        self.target.admin("DROP SUBSCRIPTION bench")
        super().close()


class Bucardo(PostgresPair):
    """A two-source sync that is kicked by hand, without the quick delta check and with fresh statistics."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        super().__init__(workload, folder)
        self.folder = folder
        self.bucardo("install", "--batch", "--dbname=postgres", "--dbuser=postgres")
        for name, database in (("source", self.source), ("target", self.target)):
            self.bucardo(
                "add", "db", name, f"dbname={database.name}", "host=127.0.0.1", f"port={database.port}", "user=postgres"
            )
        self.bucardo("add", "table", "sales", "db=source", "relgroup=sales")
        self.bucardo("add", "sync", "bench", "relgroup=sales", "dbs=source:source,target:source", "autokick=0")
        self.bucardo("set", "quick_delta_check=0", f"piddir={folder}", f"reason_file={folder}/reason")
        self.bucardo("start")
        wait_until(lambda: any(folder.glob("bucardo.kid.*")))

    def bucardo(self, *arguments: str) -> None:
        options = ["--no-bucardorc", "--dbhost=127.0.0.1", f"--dbport={self.source.port}", f"--pid-dir={self.folder}"]
        command = ["bucardo", *options, f"--log-destination={self.folder}", *arguments]
        with (self.folder / "output").open("a") as output:
            environment = os.environ | {"HOME": str(self.folder)}
            subprocess.run(command, check=True, cwd=self.folder, env=environment, stdout=output, stderr=output)

    def write(self, phase: str) -> None:
        super().write(phase)
        for database in (self.source, self.target):
            database.admin("ANALYZE")

    def catch_up(self, phase: str) -> None:
        self.bucardo("kick", "bench", "0")

    def close(self) -> None:
        self.bucardo("stop")
        wait_until(lambda: not any(self.folder.glob("*.pid")))
        execute(self.source.client(None), "DROP DATABASE bucardo WITH (FORCE)")
        super().close()


class Floor(PostgresPair):
    """The net rows, already serialized, by COPY and one join."""

    def write(self, phase: str) -> None:
        super().write(phase)
        if phase == "insert":
            rows = "".join("\t".join(map(str, sale)) + "\n" for sale in self.workload.sales)
            self.script = f"COPY sales FROM STDIN;\n{rows}\\.\n"
        elif phase == "delete":
            keys = ",".join(str(key + 1) for key in range(self.workload.deleted))
            self.script = f"DELETE FROM sales USING unnest('{{{keys}}}'::bigint[]) gone WHERE id = gone"
        else:
            quantities, keys = (
                ",".join(map(str, part)) for part in zip(*self.workload.net_quantities(phase), strict=True)
            )
            arrays = f"unnest('{{{quantities}}}'::int[], '{{{keys}}}'::bigint[]) v (qty, id)"
            # Naming the indexed column spares the server a search for dead rows before each page split.
            self.script = f"UPDATE sales SET qty = v.qty, product = product FROM {arrays} WHERE sales.id = v.id"

    def catch_up(self, phase: str) -> None:
        self.target.admin(self.script)


class Postgres(Server):
    name = "postgres"
    database = PostgresDatabase
    words = Words(
        series="generate_series(1, {count}) n",
        random_text="md5(random()::text)",
        random_megabyte="(SELECT string_agg(sha512(random()::text::bytea), '') FROM generate_series(1, 15625))",
        blob="bytea",
        join="{} || ({})".format,
        trigger="CREATE FUNCTION on_{table}() RETURNS trigger LANGUAGE plpgsql "
        "AS 'BEGIN {statement}; RETURN NULL; END';"
        "CREATE TRIGGER on_{table} AFTER INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION on_{table}();\n",
    )

    def __init__(self) -> None:
        self.ports = ports()
        self.peers: dict[str, Callable[[Workload, Path], Contender]] = {
            "logical replication": LogicalReplication,
            "Bucardo, tuned": Bucardo,
            "floor": Floor,
        }

    def bulk_slowdowns(self, folders: list[Path]) -> str:
        none = Workload(0)
        plain, ours = PostgresPair(none, folders[0]), self.hubcap(none, folders[1])
        base = self.bulk_seconds(plain, plain.source)
        with_hubcap = self.bulk_seconds(ours, ours.source) / base
        bucardo = Bucardo(none, folders[2])
        return f"{with_hubcap:.2f}x as long, and under Bucardo {self.bulk_seconds(bucardo, bucardo.source) / base:.2f}x"
