-- What the placeholders in sql/common stand for.

-- name: name
TEXT;

-- name: key
TEXT;

-- name: text
TEXT;

-- name: bytes
BLOB;

-- name: serial
INTEGER;

-- name: entry_time
TEXT DEFAULT (strftime('%Y-%m-%d %H:%M:%f'));

-- name: whole
INTEGER;

-- name: options
;

-- name: blobs_as_they_are
;

-- name: merge
merge;

-- name: from_nothing
;

-- name: first_row
LIMIT 1;

-- name: now
CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS INTEGER);
