#!/bin/sh
# Two shops that share a price list and a stock. Needs hubcap and sqlite3 on the PATH, and works in a new temporary folder.
set -eu
cd "$(mktemp -d)"
show() {
  for shop in north south; do
    echo "$shop: $(sqlite3 $shop.db "SELECT name, price, stock FROM product WHERE id = $1")"
  done
}

echo "== The north shop's program already has its database"
sqlite3 north.db "
  CREATE TABLE product (id INTEGER PRIMARY KEY, name TEXT NOT NULL, price NUMERIC, stock INTEGER);
  INSERT INTO product VALUES (1, 'Tea', 3.50, 10), (2, 'Coffee', 4.25, 20);"
hubcap check north.db

echo "== It founds the network. Stock is a counter, so sales add up"
hubcap install north.db --hub hub.db --node north --all --counter product.stock

echo "== The south shop starts from nothing"
hubcap install south.db --hub hub.db --node south

echo "== Both sell tea and change its price while apart; then cron syncs them"
sqlite3 north.db "UPDATE product SET stock = stock - 3, price = 3.75 WHERE id = 1"
sleep 1
sqlite3 south.db "UPDATE product SET stock = stock - 4, price = 3.95 WHERE id = 1"
for shop in north south north; do hubcap sync $shop.db; done
show 1

echo "== The later price won. The other is kept, and can be put back"
hubcap conflicts north.db
hubcap conflicts north.db restore "$(sqlite3 north.db 'SELECT id FROM rpl_conflicts')"
for shop in north south; do hubcap sync $shop.db --quiet; done
show 1

echo "== The link is down, so the day's sessions travel as files"
sqlite3 south.db "UPDATE product SET stock = stock - 2 WHERE id = 2"
hubcap sync south.db --offline
hubcap replay north.db south.db-archive
show 2

hubcap status north.db
echo "The files are in $PWD"
