"""Many SQLite shops on one PostgreSQL hub: what a sync costs when it is idle, when all sell, and after an absence."""

import select
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import hubcap
from on_postgres import PostgresDatabase, ports
from on_sqlite import File

SALE = "INSERT INTO sale (note) VALUES ('tea')"
COUNT = "SELECT COUNT(*) FROM sale"


def sell(shop: File) -> int:
    shop.run(SALE)
    return sync(shop)


def sync(shop: File) -> int:
    return hubcap.run("sync", shop.address)


def sweep(label: str, step: Callable[[File], int], shops: Sequence[File]) -> None:
    start = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        peak = max(pool.map(step, shops))
    print(f"{label}: {len(shops) / (time.perf_counter() - start):.1f} a second, {peak / 1024:.0f} MB", flush=True)


def metered_sync(label: str, shop: File, hub: PostgresDatabase) -> None:
    """Through a relay that counts the bytes of both directions."""
    passed: list[int] = []

    def relay() -> None:
        with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", int(hub.port))) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := (source := select.select([near, far], [], [])[0][0]).recv(1 << 20):
                passed.append(len(data))
                (far if source is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        address = hub.address.replace(f":{hub.port}/", f":{listener.getsockname()[1]}/")
        start = time.perf_counter()
        peak = hubcap.run("sync", shop.address, "--hub", address)
    print(
        f"{label}: {time.perf_counter() - start:.2f} s, {sum(passed) / 1000:.1f} kB, {peak / 1024:.0f} MB", flush=True
    )


def measure(nodes: int, folder: Path) -> None:
    hub = PostgresDatabase(ports()[0], with_table=False)
    shops = [File(folder / f"shop{nth}.db", with_table=False) for nth in range(nodes)]

    def join(shop: File, *flags: str) -> int:
        return hubcap.run("install", shop.address, "--hub", hub.address, "--node", Path(shop.address).stem, *flags)

    shops[0].run("CREATE TABLE sale (id INTEGER PRIMARY KEY, note TEXT)")
    join(shops[0], "--all")
    sweep(f"joins of {nodes:,} nodes", join, shops[1:])
    sweep("first syncs", sync, shops)
    sweep("idle syncs", sync, shops)
    sweep("syncs in which each shop has a sale, and gets those before it", sell, shops)

    busy, steady, away, far_away = shops[-4:]
    for shop in (busy, steady, away, far_away) * 2:
        sync(shop)
    metered_sync("an idle sync", steady, hub)
    sell(busy)
    metered_sync("a sync that gets one sale", steady, hub)
    steady.run(SALE)
    metered_sync("a sync that sends one sale", steady, hub)
    sold = 0
    for missed, shop in ((nodes, away), (6 * nodes, far_away)):
        for _ in range(missed - sold):
            busy.run(SALE)
            hubcap.run("sync", busy.address, "--offline")
        sold = missed
        sync(busy)
        metered_sync(f"catching up on {missed:,} sessions", shop, hub)
        if shop.run(COUNT) != str(nodes + 2 + missed):
            raise SystemExit("a shop that caught up lacks sales")
    hub.drop()
