"""hubcap as a contender, on any engine: whole processes, archive files, default settings."""

import subprocess
import tempfile
from pathlib import Path
from typing import Protocol

from workload import CHECKSUM, Cost, Workload

BINARY = Path(__file__).parent.parent / "target/release/hubcap"


class Database(Protocol):
    address: str

    def run(self, sql: str) -> str:
        """Runs a script as the application, without waiting for the disk, and returns what it selects."""

    def drop(self) -> None: ...


class Hubcap:
    def __init__(self, workload: Workload, folder: Path, source: Database, target: Database, hub: Database) -> None:
        self.workload, self.source, self.target, self.hub = workload, source, target, hub
        self.costs: dict[str, Cost] = {}
        for name, node in (("source", source), ("target", target)):
            run("install", node.address, "--hub", hub.address, "--node", name, "--all", "--archive", str(folder / name))

    def uploaded(self) -> int:
        return int(self.hub.run("SELECT sum(octet_length(data)) FROM rpl_blob"))

    def write(self, phase: str) -> None:
        self.source.run(self.workload.script(phase))
        self.costs[phase] = Cost(uploaded=-self.uploaded())

    def catch_up(self, phase: str) -> None:
        self.costs[phase].peak_kilobytes = max(run("sync", node.address) for node in (self.source, self.target))

    def is_equal(self) -> bool:
        next(reversed(self.costs.values())).uploaded += self.uploaded()
        return self.source.run(CHECKSUM) == self.target.run(CHECKSUM)

    def close(self) -> None:
        for database in (self.source, self.target, self.hub):
            database.drop()


def run(*arguments: str, status: int = 0) -> int:
    """Returns the peak memory in kilobytes. GNU time measures it, since a child of ours would start from our own."""
    with tempfile.NamedTemporaryFile("r") as peak:
        command = ["/usr/bin/time", "-q", "-f", "%M", "-o", peak.name, str(BINARY), *arguments]
        done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        if done.returncode != status:
            raise SystemExit(f"hubcap {' '.join(arguments)} ended with {done.returncode}\n{done.stderr}")
        return int(peak.read())
