-- What the placeholders in sql/common stand for.

-- name: name
text;

-- name: key
text;

-- name: text
text;

-- name: bytes
bytea;

-- name: whole
bigint;

-- name: options
;

-- name: blobs_as_they_are
-- They are compressed already, and the server would try again.
; ALTER TABLE rpl_blob ALTER data SET STORAGE EXTERNAL;

-- name: merge
merge;

-- name: from_nothing
;

-- name: first_row
LIMIT 1;

-- name: now
(date_part('epoch', clock_timestamp()) * 1000)::bigint;
