-- What a folder's mirror has besides a node's usual tables.

-- name: create
-- `place` is a key as one value. `hash` is NULL while the key's record cannot be read, or has a twin.
CREATE TABLE IF NOT EXISTS rpl_folder (state BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS rpl_records (
  source INTEGER, place, number INTEGER NOT NULL, hash INTEGER,
  PRIMARY KEY (source, place)
) WITHOUT ROWID;

-- name: create_temporary
-- The records that this transaction will write, and the unique index keys that they will have. A new record has no
-- number. One whose `place` is in no row is deleted. Being tables, these follow savepoints.
CREATE TEMP TABLE rpl_dirty (id INTEGER PRIMARY KEY, source INTEGER NOT NULL, place, number INTEGER);
CREATE UNIQUE INDEX temp.rpl_dirty_place ON rpl_dirty (source, place);
CREATE UNIQUE INDEX temp.rpl_dirty_number ON rpl_dirty (source, number);
CREATE TEMP TABLE rpl_claims (
  dirty INTEGER, tag INTEGER, source INTEGER, index_key BLOB,
  PRIMARY KEY (dirty, tag), UNIQUE (source, tag, index_key)
) WITHOUT ROWID;

-- name: state
SELECT state FROM rpl_folder;

-- name: keep_state
INSERT OR REPLACE INTO rpl_folder (rowid, state) VALUES (1, ?);

-- name: triggers_of
SELECT sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = ?;

-- name: rebuild
-- Dropping a table fires no trigger.
CREATE TEMP TABLE rpl_copy AS SELECT {values} FROM {table} WHERE {has_key};
DROP TABLE {table};
{create};
INSERT OR IGNORE INTO {table} SELECT * FROM temp.rpl_copy;
DROP TABLE temp.rpl_copy;

-- name: records_after
SELECT place, number, hash FROM rpl_records WHERE source = ? AND place > ? ORDER BY place LIMIT 4096;

-- name: record
SELECT number, hash FROM rpl_records WHERE source = ? AND place = ?;

-- name: keep_record
INSERT OR REPLACE INTO rpl_records (source, place, number, hash) VALUES (?, ?, ?, ?);

-- name: forget_record
DELETE FROM rpl_records WHERE source = ? AND place = ?;

-- name: forget_records
DELETE FROM rpl_records WHERE source = ?;

-- name: dirty_at
SELECT id, number FROM rpl_dirty WHERE source = ? AND place = ?;

-- name: is_dirty
SELECT 1 FROM rpl_dirty WHERE source = ? AND number = ?;

-- name: add_dirty
INSERT INTO rpl_dirty (source, place, number) VALUES (?, ?, ?) RETURNING id;

-- name: vacate
UPDATE rpl_dirty SET place = NULL WHERE source = ? AND place = ?;

-- name: move_dirty
UPDATE rpl_dirty SET place = ?, number = ? WHERE id = ?;

-- name: dirty_after
SELECT id, place, number FROM rpl_dirty WHERE +source = ? AND id > ? ORDER BY id LIMIT 4096;

-- name: release_claims
DELETE FROM rpl_claims WHERE dirty = ?;

-- name: claim
INSERT OR IGNORE INTO rpl_claims (dirty, tag, source, index_key) VALUES (?, ?, ?, ?) RETURNING 1;

-- name: any_dirty
SELECT 1 FROM rpl_dirty LIMIT 1;

-- name: clear_dirty
DELETE FROM rpl_dirty;
DELETE FROM rpl_claims;
