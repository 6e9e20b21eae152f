"""MariaDB: row binlog replication with four threads, and the floor."""

import os
from collections.abc import Callable
from pathlib import Path

from servers import Database, Pair, Server
from shapes import Words
from workload import Contender, Workload, schema


def ports() -> list[str]:
    """A source, a target, and a second source that keeps a binary log."""
    return os.environ["HUBCAP_BENCH_MARIADB"].split()


class MariadbDatabase(Database):
    scheme = "mysql://root"
    past_errors = "--force"
    schema = schema(timestamp="datetime")

    def client(self, database: str | None) -> list[str]:
        return [
            "mariadb",
            "--no-defaults",
            "--local-infile",
            "-N",
            "-h127.0.0.1",
            "-P",
            self.port,
            "-uroot",
            database or "mysql",
        ]

    def run(self, sql: str) -> str:
        setting = "SET GLOBAL innodb_flush_log_at_trx_commit = {};"
        return self.admin(f"{setting.format(0)}{sql};{setting.format(1)}")


class Binlog(Pair):
    def __init__(self, workload: Workload, folder: Path) -> None:
        _, target_port, source_port = ports()
        control = MariadbDatabase(target_port, name="mysql")
        log, position = MariadbDatabase(source_port, name="mysql").admin("SHOW MASTER STATUS").split()[:2]
        source = MariadbDatabase(source_port)
        super().__init__(workload, source, MariadbDatabase(target_port, name=source.name))
        master = f"MASTER_HOST = '127.0.0.1', MASTER_PORT = {source_port}, MASTER_USER = 'root'"
        control.admin(f"CHANGE MASTER TO {master}, MASTER_LOG_FILE = '{log}', MASTER_LOG_POS = {position}")
        self.follow(control)

    def follow(self, target: Database) -> None:
        log, position = self.source.admin("SHOW MASTER STATUS").split()[:2]
        target.admin(f"START SLAVE; SELECT MASTER_POS_WAIT('{log}', {position}, 600)")

    def write(self, phase: str) -> None:
        self.target.admin("STOP SLAVE")
        super().write(phase)

    def catch_up(self, phase: str) -> None:
        self.follow(self.target)

    def close(self) -> None:
        self.target.admin("STOP SLAVE; RESET SLAVE ALL")
        super().close()


class Floor(Pair):
    """The net rows, already serialized, by LOAD DATA and multi-row statements."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        super().__init__(workload, *(MariadbDatabase(port) for port in ports()[:2]))
        self.file = folder / "rows"

    def write(self, phase: str) -> None:
        super().write(phase)
        if phase == "insert":
            self.file.write_text("".join("\t".join(map(str, sale)) + "\n" for sale in self.workload.sales))
            self.script = f"LOAD DATA LOCAL INFILE '{self.file}' INTO TABLE sales"
        elif phase == "delete":
            self.script = (
                f"DELETE FROM sales WHERE id IN ({','.join(str(key + 1) for key in range(self.workload.deleted))})"
            )
        else:
            rows = ",".join(map(str, self.workload.net_quantities(phase)))
            self.script = f"INSERT INTO sales (qty, id) VALUES {rows} ON DUPLICATE KEY UPDATE qty = VALUES(qty)"

    def catch_up(self, phase: str) -> None:
        self.target.admin(self.script)


class Mariadb(Server):
    name = "mariadb"
    database = MariadbDatabase
    words = Words(
        series="(SELECT seq AS n FROM seq_1_to_{count}) s",
        random_text="hex(random_bytes(16))",
        random_megabyte="(SELECT group_concat(random_bytes(1000) SEPARATOR '') FROM seq_1_to_1000)",
        blob="longblob",
        join="concat({}, {})".format,
        trigger="CREATE TRIGGER on_{table} AFTER INSERT ON {table} FOR EACH ROW {statement};\n",
    )

    def __init__(self) -> None:
        self.ports = ports()
        self.peers: dict[str, Callable[[Workload, Path], Contender]] = {"binlog, 4 threads": Binlog, "floor": Floor}
