#!/bin/sh
# Two shops run one accounting program. Posting a document moves a stock register, which each shop keeps for itself.
# Needs hubcap and sqlite3 on the PATH, and works in a new temporary folder.
set -eu
cd "$(mktemp -d)"
sync_and_show() {
  for shop in north south north; do hubcap sync $shop.db --quiet; done
  for shop in north south; do
    sqlite3 $shop.db "SELECT '$shop has ' || units || ' in stock; documents: ' ||
      (SELECT group_concat(memo, ', ') FROM (SELECT memo FROM document ORDER BY id)) FROM stock"
  done
}

for shop in north south; do
  sqlite3 $shop.db "
    CREATE TABLE document (id INTEGER PRIMARY KEY, memo TEXT, posted INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE line (id INTEGER PRIMARY KEY, document_id INTEGER NOT NULL REFERENCES document, units INTEGER);
    CREATE TABLE stock (units INTEGER);
    INSERT INTO stock VALUES (0);
    CREATE TRIGGER post AFTER UPDATE OF posted ON document BEGIN
      UPDATE stock SET units = units + (NEW.posted - OLD.posted) * (SELECT total(units) FROM line WHERE document_id = NEW.id);
    END;"
done

echo "== The register stays out of replication, and documents are drafts while posted is 0"
hubcap install north.db --hub hub.db --node north --all --exclude stock --doc-header document.posted
hubcap install south.db --hub hub.db --node south

echo "== North receives 10 and south sells 4. Each writes and posts its document between two syncs"
write() {
  sqlite3 "$1.db" "
    INSERT INTO document (memo) VALUES ('$2');
    INSERT INTO line (document_id, units) VALUES (last_insert_rowid(), $3);
    UPDATE document SET posted = 1 WHERE memo = '$2';"
}
write north typo 10
write south sale -4
sync_and_show

echo "== It was 7, not 10. North unposts the receipt, corrects it, and posts it again"
sqlite3 north.db "
  UPDATE document SET posted = 0 WHERE memo = 'typo';
  UPDATE line SET units = 7 WHERE units = 10;
  UPDATE document SET memo = 'corrected' WHERE memo = 'typo';
  UPDATE document SET posted = 1 WHERE memo = 'corrected';"
sync_and_show
echo "The files are in $PWD"
