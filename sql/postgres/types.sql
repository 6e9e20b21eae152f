-- What the placeholders in sql/common stand for.

-- name: name
text;

-- name: text
text;

-- name: bytes
bytea;

-- name: options
;

-- name: now
(date_part('epoch', clock_timestamp()) * 1000)::bigint;
