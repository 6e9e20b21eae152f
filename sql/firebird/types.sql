-- What the placeholders in sql/common stand for.

-- name: name
VARCHAR(190) CHARACTER SET UTF8;

-- name: key
-- An index on the smallest pages holds two of these.
VARCHAR(63) CHARACTER SET UTF8;

-- name: text
BLOB SUB_TYPE 1 CHARACTER SET UTF8;

-- name: bytes
BLOB SUB_TYPE 0;

-- name: whole
BIGINT;

-- name: options
;

-- name: blobs_as_they_are
;

-- name: merge
"MERGE";

-- name: from_nothing
FROM RDB$DATABASE;

-- name: first_row
ROWS 1;

-- name: now
-- Firebird 3 knows only its local time. Stamps are corrected by the hub's clock, whatever zone that is in.
CAST(DATEDIFF(MILLISECOND FROM TIMESTAMP '1970-01-01 00:00:00' TO CAST('NOW' AS TIMESTAMP)) AS BIGINT);
