-- name: highest
SELECT max({column}) FROM {table};

-- name: last
SELECT seq FROM sqlite_sequence WHERE name = ?;

-- name: add_counter
INSERT INTO sqlite_sequence (name, seq) SELECT ?1, 0 WHERE NOT EXISTS (SELECT 1 FROM sqlite_sequence WHERE name = ?1);

-- name: raise
UPDATE sqlite_sequence SET seq = max(seq, ?2) WHERE name = ?1;

-- name: definition
SELECT sql FROM sqlite_master WHERE type = 'table' AND name = ?;

-- name: unlock_schema
-- Without sqlite_sequence, which only an AUTOINCREMENT table brings, inserts would find the database malformed.
CREATE TABLE rpl_sequence_maker (id INTEGER PRIMARY KEY AUTOINCREMENT);
DROP TABLE rpl_sequence_maker;
PRAGMA writable_schema = ON;

-- name: redefine
UPDATE sqlite_master SET sql = ? WHERE type = 'table' AND name = ? AND sql = ?;

-- name: check
SELECT * FROM pragma_quick_check(?);
