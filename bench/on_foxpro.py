"""One large FoxPro table with a candidate index: how long each kind of sync takes, and its memory."""

import struct
import time
from pathlib import Path

import hubcap
from on_sqlite import File

FIELDS = (("ID", "I", 4, 0), ("NAME", "C", 60, 0), ("NOTE", "C", 215, 0), ("PRICE", "N", 12, 2), ("DAY", "D", 8, 0))
START = 32 * len(FIELDS) + 33 + 263
LENGTH = 1 + sum(width for _, _, width, _ in FIELDS)


def tag_header(root: int, length: int, options: int, key: str) -> bytes:
    return (struct.pack("<I8xHBB", root, length, options, 1).ljust(512, b"\0") + key.encode()).ljust(1024, b"\0")


def create(folder: Path) -> Path:
    """The table is empty, and hubcap fills it."""
    folder.mkdir()
    header = struct.pack("<4BIHH16xBB2x", 0x30, 26, 1, 1, 0, START, LENGTH, 1, 3)
    for name, kind, width, decimals in FIELDS:
        header += struct.pack("<11sc4xBB14x", name.encode(), kind.encode(), width, decimals)
    (folder / "item.dbf").write_bytes(header + b"\r" + bytes(263) + b"\x1a")
    leaf = struct.Struct("<HHiiHI6B")
    names = leaf.pack(3, 1, -1, -1, 483, 0xFFFF, 15, 15, 16, 4, 4, 3) + struct.pack("<HB", 1536, 8 << 4)
    tag = tag_header(2560, 4, 0x64, "id") + leaf.pack(3, 0, -1, -1, 488, 0xFFFF, 15, 15, 16, 4, 4, 3).ljust(512, b"\0")
    (folder / "item.cdx").write_bytes(tag_header(1024, 10, 0xE0, "") + names.ljust(510, b"\0") + b"ID" + tag)
    return folder / "item.dbf"


def timed(label: str, *arguments: str) -> None:
    start = time.perf_counter()
    kilobytes = hubcap.run(*arguments)
    print(f"{label}: {time.perf_counter() - start:.2f} s, {kilobytes / 1000:.0f} MB", flush=True)


def edit(table: Path, numbers: range, text: bytes) -> None:
    with table.open("r+b") as file:
        for number in numbers:
            file.seek(START + number * LENGTH + 65)
            file.write(text)


def measure(records: int, folder: Path) -> None:
    table, web, hub = create(folder / "fox"), File(folder / "web.db", with_table=False), str(folder / "hub.db")
    fox = f"dbf:{table.parent}"
    hubcap.run("install", fox, "--hub", hub, "--node", "fox", "--write")
    hubcap.run("install", web.address, "--hub", hub, "--node", "web")
    web.run(
        f"WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {records}) INSERT INTO item "
        "SELECT i, hex(randomblob(12)), 'note ' || hex(randomblob(40)), i % 9999 / 100.0, '2026-03-04' FROM n"
    )
    hubcap.run("sync", web.address)
    timed(f"write {records} records", "sync", fox)
    print(f"the table has {table.stat().st_size / 1e6:.0f} MB")
    timed("nothing has changed", "sync", fox)
    edit(table, range(1), b"one")
    timed("scan, one record has changed", "sync", fox)
    edit(table, range(0, records, 10), b"tenth")
    timed("scan, a tenth have", "sync", fox)
    web.run("INSERT INTO item (id) VALUES (0)")
    hubcap.run("sync", web.address)
    timed("write one record", "sync", fox)
    timed("check", "check", fox)
    hubcap.run("uninstall", fox)
    other = ("--hub", str(folder / "other.db"), "--node", "fox", "--key", "item=name")
    timed("install, with a text key in no order", "install", fox, *other)
    edit(table, range(1), b"two")
    timed("scan by that key, one record has changed", "sync", fox)
