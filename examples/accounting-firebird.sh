#!/bin/sh
# Two shops run one accounting program on Firebird, in WIN1251. North's database is also the hub.
# Needs hubcap and isql-fb on the PATH, and an account that may create databases in ISC_USER and ISC_PASSWORD:
#
#   accounting-firebird.sh HOST PORT FOLDER_ON_THE_SERVER
set -eu
host=$1 port=$2 folder=$3
archive=$(mktemp -d)
address() { echo "firebird://$host:$port/$folder/$1.fdb"; }
sql() { echo "$2" | isql-fb -q -b -ch UTF8 "$host/$port:$folder/$1.fdb"; }
sync_and_show() {
  for shop in north south north; do hubcap sync "$(address $shop)" --quiet; done
  for shop in north south; do
    sql $shop "SET HEADING OFF; SELECT CAST('$shop has ' || units || ' in stock; documents: ' ||
      (SELECT LIST(memo, ', ') FROM (SELECT memo FROM document ORDER BY id)) AS VARCHAR(80)) FROM stock;" | sed 's/ *$//; /^$/d'
  done
}

for shop in north south; do
  isql-fb -q -b <<SQL
    CREATE DATABASE '$host/$port:$folder/$shop.fdb' DEFAULT CHARACTER SET WIN1251;
    CREATE GENERATOR ids;
    CREATE TABLE document (id INTEGER PRIMARY KEY, memo VARCHAR(40), posted SMALLINT DEFAULT 0 NOT NULL);
    CREATE TABLE line (id INTEGER PRIMARY KEY, document_id INTEGER NOT NULL REFERENCES document, units INTEGER);
    CREATE TABLE stock (units INTEGER);
    INSERT INTO stock VALUES (0);
    SET TERM ^;
    CREATE TRIGGER number_document FOR document BEFORE INSERT AS BEGIN IF (NEW.id IS NULL) THEN NEW.id = GEN_ID(ids, 1); END^
    CREATE TRIGGER number_line FOR line BEFORE INSERT AS BEGIN NEW.id = GEN_ID(ids, 1); END^
    CREATE TRIGGER post FOR document AFTER UPDATE AS BEGIN
      UPDATE stock SET units = units + (NEW.posted - OLD.posted) * (SELECT COALESCE(SUM(units), 0) FROM line WHERE document_id = NEW.id);
    END^
SQL
done

echo "== The register stays out of replication, and documents are drafts while posted is 0"
hub=$(address north)
hubcap install "$hub" --hub "$hub" --node north --archive "$archive" --all --exclude stock --doc-header document.posted
hubcap install "$(address south)" --hub "$hub" --node south --archive "$archive"

echo "== North receives 10 and south sells 4. Each writes and posts its document between two syncs"
write() {
  sql "$1" "
    INSERT INTO document (memo) VALUES ('$2');
    INSERT INTO line (document_id, units) SELECT id, $3 FROM document WHERE memo = '$2';
    UPDATE document SET posted = 1 WHERE memo = '$2';"
}
write north опечатка 10
write south продажа -4
sync_and_show

echo "== It was 7, not 10. North unposts the receipt, corrects it, and posts it again"
sql north "
  UPDATE document SET posted = 0 WHERE memo = 'опечатка';
  UPDATE line SET units = 7 WHERE units = 10;
  UPDATE document SET memo = 'приход' WHERE memo = 'опечатка';
  UPDATE document SET posted = 1 WHERE memo = 'приход';"
sync_and_show
echo "The databases are in $folder on $host, and the session files in $archive"
