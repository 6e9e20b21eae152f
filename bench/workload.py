"""The sales table, and the four phases that are written to it while replication rests."""

import random
import string
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Protocol

PHASES = ("insert", "update", "hot", "delete")
COLUMNS = "shop int, product int, qty int, price numeric(10,2), note text, sold_at {timestamp}"
CHECKSUM = "SELECT count(*), sum(id), sum(qty * (id % 97 + 1)), sum(length(note)), max(sold_at) FROM sales"

Sale = tuple[int, int, int, int, float, str, str]


def schema(key: str = "bigint", timestamp: str = "timestamp") -> str:
    columns = COLUMNS.format(timestamp=timestamp)
    return f"CREATE TABLE sales (id {key} PRIMARY KEY, {columns}); CREATE INDEX by_product ON sales (product);"


def transactions(statements: list[str]) -> Iterator[str]:
    for at in range(0, len(statements), 10):
        yield f"BEGIN; {'; '.join(statements[at : at + 10])}; COMMIT;"


class Workload:
    def __init__(self, rows: int) -> None:
        rng = random.Random(1)
        words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 9))) for _ in range(3000)]
        start = datetime(2026, 1, 1)
        self.sales: list[Sale] = [
            (
                key,
                rng.randint(1, 50),
                rng.randint(1, 10_000),
                rng.randint(1, 20),
                rng.randint(100, 99_999) / 100,
                " ".join(rng.choices(words, k=6)),
                str(start + timedelta(seconds=7 * key)),
            )
            for key in range(1, rows + 1)
        ]
        hot = rng.sample(range(1, rows + 1), rows // 100)
        self.hot = [(rng.randint(1, 20), rng.choice(hot)) for _ in range(rows)]
        self.deleted = rows // 2

    def script(self, phase: str) -> str:
        if phase == "insert":
            return "\n".join(transactions([f"INSERT INTO sales VALUES {sale}" for sale in self.sales]))
        if phase == "hot":
            return "\n".join(transactions([f"UPDATE sales SET qty = {qty} WHERE id = {key}" for qty, key in self.hot]))
        if phase == "update":
            return "UPDATE sales SET qty = qty + 1;"
        return f"DELETE FROM sales WHERE id <= {self.deleted};"

    def net_quantities(self, phase: str) -> list[tuple[int, int]]:
        """The last quantity of each row that an updating phase touches, as (quantity, key) in key order."""
        if phase == "update":
            return [(sale[3] + 1, sale[0]) for sale in self.sales]
        return [(qty, key) for key, qty in sorted({key: qty for qty, key in self.hot}.items())]


class Contender(Protocol):
    """A source and a target, and one way to bring the target up to date."""

    def write(self, phase: str) -> None: ...

    def catch_up(self, phase: str) -> None: ...

    def is_equal(self) -> bool: ...

    def close(self) -> None: ...


@dataclass
class Cost:
    """What hubcap took besides time."""

    uploaded: int = 0
    peak_kilobytes: int = 0
