"""Inputs unlike the sales table. Each is SQL that the database runs to make its own rows."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Words:
    """What the engines spell differently."""

    # A FROM clause whose column `n` counts from 1 to {count}.
    series: str
    # 32 random hex digits, and a megabyte that does not compress.
    random_text: str
    random_megabyte: str
    blob: str
    join: Callable[[str, str], str]
    # An AFTER INSERT trigger on {table} that runs {statement}.
    trigger: str

    def rows(self, table: str, values: str, count: int) -> str:
        return f"INSERT INTO {table} SELECT {values} FROM {self.series.format(count=count)};\n"


@dataclass(frozen=True)
class Shape:
    schema: str
    # Written at the source before it is installed, and so loaded by the target.
    rows: str
    # Written once both are nodes.
    source_edits: str
    checksum: str
    target_edits: str = ""
    flags: list[str] = field(default_factory=list)
    # The source's edits are made this often, with a session packed after each.
    sessions: int = 1
    held: int = 0


PLAIN = "CREATE TABLE t (id bigint PRIMARY KEY, qty int, note varchar(40));\n"
ADD_ONE = "UPDATE t SET qty = qty + 1;\n"
SUM = "SELECT count(*), sum(qty) FROM t"


def plain_rows(words: Words, count: int) -> str:
    return words.rows("t", f"n, n % 20, {words.random_text}", count)


def plain(words: Words, count: int) -> Shape:
    return Shape(PLAIN, plain_rows(words, count), ADD_ONE, SUM)


def uuid_keys(words: Words, count: int) -> Shape:
    schema = "CREATE TABLE t (id varchar(36) PRIMARY KEY, qty int);\n"
    return Shape(schema, words.rows("t", f"{words.random_text}, n % 20", count), ADD_ONE, SUM)


def composite_keys(words: Words, count: int) -> Shape:
    schema = "CREATE TABLE t (shop varchar(20), code varchar(20), qty int, PRIMARY KEY (shop, code));\n"
    shop, code = words.join("'shop'", "n % 50"), words.join("'INV-'", "n")
    return Shape(schema, words.rows("t", f"{shop}, {code}, n % 20", count), ADD_ONE, SUM)


def hundred_columns(words: Words, count: int) -> Shape:
    kinds = [("int", "n % {}"), ("varchar(20)", words.join("'v'", "n % {}")), ("numeric(10,2)", "n % {} * 0.25")]
    columns = [(f"c{at}", *kinds[at % 3]) for at in range(98)]
    declared = ", ".join(f"{name} {kind}" for name, kind, _ in columns)
    values = ", ".join(value.format(at * 37 + 11) for at, (_, _, value) in enumerate(columns))
    # Rows change different columns, so that they cannot share one statement.
    edits = "".join(f"UPDATE t SET c{at} = c{at} + 1 WHERE id % {at + 2} = 0;\n" for at in range(0, 98, 9))
    schema = f"CREATE TABLE t (id bigint PRIMARY KEY, qty int, {declared});\n"
    return Shape(schema, words.rows("t", f"n, n % 20, {values}", count), ADD_ONE + edits, f"{SUM} WHERE c9 % 2 = 0")


def megabyte_blobs(words: Words, count: int) -> Shape:
    schema = f"CREATE TABLE t (id bigint PRIMARY KEY, picture {words.blob});\n"
    rows, edits = (
        words.rows("t", f"n, {words.random_megabyte}", count),
        f"UPDATE t SET picture = {words.random_megabyte};",
    )
    return Shape(schema, rows, edits, "SELECT count(*), sum(octet_length(picture)) FROM t")


def linked_tables(words: Words, count: int) -> Shape:
    schema, rows, edits = "", "", ""
    for at in range(count):
        link = f", FOREIGN KEY (parent) REFERENCES t{(at - 1) // 2} (id)" if at else ""
        schema += f"CREATE TABLE t{at} (id bigint PRIMARY KEY, parent bigint, qty int{link});\n"
        schema += f"CREATE INDEX by_parent{at} ON t{at} (parent);\n"
        rows += words.rows(f"t{at}", "n, n, n % 20", 200)
        edits = f"DELETE FROM t{at} WHERE id > 150; UPDATE t{at} SET qty = qty + 1;\n{edits}"
    return Shape(schema, rows, edits, SUM + str(count - 1))


def application_triggers(words: Words, count: int) -> Shape:
    schema = "CREATE TABLE t (id bigint PRIMARY KEY, qty int);\n"
    schema += "CREATE TABLE sale (id bigint PRIMARY KEY, product bigint, FOREIGN KEY (product) REFERENCES t (id));\n"
    schema += words.trigger.format(table="sale", statement="UPDATE t SET qty = qty - 1 WHERE id = NEW.product")
    products = count // 10
    rows, edits = words.rows("t", "n, 1000", products), words.rows("sale", f"n, n % {products} + 1", count)
    return Shape(schema, rows, edits, SUM, flags=["--counter", "t.qty"])


def same_rows_apart(words: Words, count: int) -> Shape:
    return Shape(PLAIN, plain_rows(words, count), ADD_ONE, SUM, target_edits="UPDATE t SET qty = qty + 2;\n")


def held_rows(words: Words, count: int) -> Shape:
    ours, theirs = plain_rows(words, count), plain_rows(words, count)
    return Shape(PLAIN, "", ours, SUM, target_edits=theirs, held=count)


def one_row_sessions(words: Words, count: int) -> Shape:
    return Shape(PLAIN, plain_rows(words, 100), "UPDATE t SET qty = qty + 1 WHERE id = 7;\n", SUM, sessions=count)


def ten_rows_of_many(words: Words, count: int) -> Shape:
    keys = ", ".join(str(count // 11 * nth) for nth in range(1, 11))
    schema, edits = "CREATE TABLE t (id bigint PRIMARY KEY, qty int);\n", f"UPDATE t SET qty = 99 WHERE id IN ({keys});"
    return Shape(schema, words.rows("t", "n, n % 20", count), edits, SUM)


def all_rows_of_many(words: Words, count: int) -> Shape:
    """Both nodes change every row, each in a column of its own."""
    schema = "CREATE TABLE t (id bigint PRIMARY KEY, qty int, price int);\n"
    rows, theirs = words.rows("t", "n, n % 20, 0", count), "UPDATE t SET price = id % 1000 + 1;\n"
    return Shape(schema, rows, ADD_ONE, "SELECT sum(qty), sum(price) FROM t", target_edits=theirs)


# Each with its large size. The usual size is a tenth of that.
SHAPES: dict[str, tuple[Callable[[Words, int], Shape], int]] = {
    "plain": (plain, 200_000),
    "uuid-keys": (uuid_keys, 200_000),
    "composite-keys": (composite_keys, 200_000),
    "100-columns": (hundred_columns, 20_000),
    "1-mb-blobs": (megabyte_blobs, 200),
    "linked-tables": (linked_tables, 200),
    "triggers": (application_triggers, 100_000),
    "same-rows": (same_rows_apart, 200_000),
    "held-rows": (held_rows, 10_000),
    "sessions": (one_row_sessions, 10_000),
    "10-of-many": (ten_rows_of_many, 10_000_000),
    "all-of-many": (all_rows_of_many, 10_000_000),
}
