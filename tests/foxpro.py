"""Stands in for a FoxPro program, with none of hubcap's code. It reads with dbfread and with Perl's XBase."""

import datetime
import decimal
import fcntl
import sqlite3
import struct
import subprocess
import sys
from pathlib import Path

import dbfread

WIDTHS = {"I": 4, "M": 4, "G": 4, "L": 1, "D": 8, "T": 8, "Y": 8, "B": 8}
BLOCK = 64


class Table:
    """A free table. `fields` is like "id I+, name C20, note C9?, price N8.2", where + counts and ? is nullable."""

    def __init__(self, name, fields, mark=0x03):
        self.path, self.mark, self.fields = Path(name + ".DBF"), mark, []
        self.memos = self.path.with_suffix(".fpt")
        for field in fields.split(", "):
            name, kind = field.split()
            width, _, decimals = kind[1:].rstrip("+?").partition(".")
            flags = {"+": 12, "?": 2}.get(kind[-1], 0)
            self.fields.append((name, kind[0], int(width or WIDTHS[kind[0]]), int(decimals or 0), flags))
        if any(flags == 2 for *_, flags in self.fields):
            self.fields.append(("_NullFlags", "0", 1, 0, 5))
        self.start = 32 * len(self.fields) + 33 + 263
        self.length = 1 + sum(field[2] for field in self.fields)

    def create(self, *rows):
        """Also what PACK and ALTER TABLE do."""
        header = struct.pack("<4BIHH17xB2x", 0x30, 26, 1, 1, 0, self.start, self.length, self.mark)
        offset = 1
        for name, kind, width, decimals, flags in self.fields:
            layout = (name.upper().encode(), kind.encode(), offset, width, decimals, flags, len(rows) + 1, 1)
            header += struct.pack("<11scIBBBiB8x", *layout)
            offset += width
        self.path.write_bytes(header + b"\r" + bytes(263) + b"\x1a")
        self.memos.write_bytes(struct.pack(">I2xH", 512 // BLOCK, BLOCK).ljust(512, b"\0"))
        self.append(*rows)
        return self

    def cell(self, kind, width, value):
        if isinstance(value, str):
            value = value.encode("cp1251" if self.mark == 0xC9 else "cp1252")
        if value is None:
            return (b"\0" if kind in "IMGTYB" else b" ") * width
        if kind == "M":
            memos = self.memos.read_bytes()
            memos += bytes(-len(memos) % BLOCK)
            memo = struct.pack(">II", 1, len(value)) + value
            blocks = -(-(len(memos) + len(memo)) // BLOCK)
            self.memos.write_bytes(struct.pack(">I", blocks) + memos[4:] + memo)
            return struct.pack("<I", len(memos) // BLOCK)
        if kind in "IYB":
            return struct.pack({"I": "<i", "Y": "<q", "B": "<d"}[kind], value)
        if kind == "T":
            return struct.pack("<ii", *value)
        return value.rjust(width) if kind == "N" else value.ljust(width)

    def write(self, offset, data):
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def append(self, *rows):
        (count,) = struct.unpack_from("<I", self.path.read_bytes(), 4)
        records = []
        for row in rows:
            nullable = [value for field, value in zip(self.fields, row, strict=False) if field[4] == 2]
            flags = bytes([sum(1 << bit for bit, value in enumerate(nullable) if value is None)])
            cells = zip(self.fields, [*row, flags], strict=False)
            records.append(b" " + b"".join(self.cell(field[1], field[2], value) for field, value in cells))
        self.write(self.start + count * self.length, b"".join(records) + b"\x1a")
        self.write(4, struct.pack("<I", count + len(rows)))

    def index(self, **tags):
        """Gives an empty table its tags: each a key's length, an expression, a FOR clause and options."""
        names, body = [], b""
        for name, (length, key, condition, options) in tags.items():
            names.append((name.upper().encode(), 1536 + len(body)))
            options |= 8 if condition else 0
            body += tag_header(1536 + len(body) + 1024, length, options, key, condition) + leaf([])
        self.path.with_suffix(".Cdx").write_bytes(tag_header(1024, 10, 0x80, "", "") + leaf(sorted(names)) + body)
        self.write(28, b"\1")


def tag_header(root, length, options, key, condition):
    start = struct.pack("<I8xHBB", root, length, 0x60 | options, 1).ljust(504, b"\0")
    lengths = struct.pack("<4H", len(key) + 1, len(condition) + 1, 0, len(key) + 1)
    return (start + lengths + f"{key}\0{condition}".encode()).ljust(1024, b"\0")


def leaf(names):
    front = b"".join(struct.pack("<HB", offset, 10 - len(name) << 4) for name, offset in names)
    back = b"".join(name for name, _ in reversed(names))
    free = 488 - len(front) - len(back)
    return (
        struct.pack("<HHiiHI6B", 3, len(names), -1, -1, free, 0xFFFF, 15, 15, 16, 4, 4, 3) + front + bytes(free) + back
    )


def file_of(table, extension="dbf"):
    return next(path for path in Path().iterdir() if path.name.lower() == f"{table}.{extension}")


def poke(table, number, field, data):
    """Overwrites the start of a field, or the deletion mark, in any table."""
    opened = dbfread.DBF(file_of(table), lowernames=True, encoding="latin1")
    before = opened.fields[: opened.field_names.index(field)] if field else None
    offset = 0 if before is None else 1 + sum(field.length for field in before)
    with file_of(table).open("r+b") as file:
        file.seek(opened.header.headerlen + (number - 1) * opened.header.recordlen + offset)
        file.write(data)


def show(table, fields, **options):
    records = dbfread.DBF(file_of(table), lowernames=True, **options)
    print("; ".join(",".join(str(record[field]) for field in fields.split()) for record in records))


def seek(table, tag, kind="char"):
    """Each key of a tag with its record's number, in the index's order."""
    script = """use XBase::Index;
        my $index = new XBase::Index $ARGV[0], tag => $ARGV[1], type => $ARGV[2] or die;
        $index->prepare_select;
        while (my ($key, $number) = $index->fetch) { print unpack("H*", $key), " $number\\n" }"""
    words = ["perl", "-e", script, file_of(table, "cdx"), tag.upper(), {"char": "C", "number": "N"}[kind]]
    lines = subprocess.run(words, check=True, capture_output=True, text=True).stdout.splitlines()
    keys = [
        (bytes.fromhex(key).decode("latin1"), int(number)) for key, _, number in (line.partition(" ") for line in lines)
    ]
    return [(key.rstrip() if kind == "char" else float(key), number) for key, number in keys]


def hold(table, offset=None):
    """Locks one byte, or opens the table exclusively, until the input ends."""
    with file_of(table).open("r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, offset) if offset else fcntl.flock(file, fcntl.LOCK_EX)
        print("held", flush=True)
        sys.stdin.read()


def compare(table, database, encoding):
    """Every value that dbfread finds must be in the SQLite `database`. Prints how many there are."""

    def plain(value):
        if isinstance(value, datetime.date):
            return str(value).rstrip("0").rstrip(".") if "." in str(value) else str(value)
        if isinstance(value, int | float | decimal.Decimal):
            return decimal.Decimal(str(value + 0))
        return value

    def is_same(theirs, ours):
        if isinstance(theirs, decimal.Decimal):
            return ours is not None and theirs == decimal.Decimal(str(ours))
        # dbfread has None for an empty memo, and knows nothing of NULL flags.
        return theirs == ours or (theirs in (None, "") and ours in (None, ""))

    records = dbfread.DBF(file_of(table), encoding=encoding, recfactory=lambda items: [plain(v) for _, v in items])
    kept = [at for at, field in enumerate(records.fields) if field.type not in "0G"]
    rows = sqlite3.connect(database).execute(f'SELECT * FROM "{table}"').fetchall()
    assert len(rows) == len(records), (len(rows), len(records))
    for record in records:
        record = [record[at] for at in kept]
        nearest = max(rows, key=lambda row: sum(map(is_same, record, row)))
        assert all(map(is_same, record, nearest)), [
            pair for pair in zip(record, nearest, strict=True) if not is_same(*pair)
        ]
    print(len(rows) * len(kept))
