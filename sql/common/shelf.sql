-- name: span
(holder = ? AND origin = ? AND session_number BETWEEN ? AND ? AND part BETWEEN ? AND ?);

-- name: read
SELECT origin, session_number, part, data FROM rpl_blob WHERE {spans};

-- name: list
SELECT origin, session_number, part FROM rpl_blob WHERE {spans};

-- name: next_origin
SELECT origin FROM rpl_blob WHERE holder = 0 AND origin > ? ORDER BY holder, origin {first_row};

-- name: write
INSERT INTO rpl_blob (holder, origin, session_number, part, data);

-- name: remove_overflow
DELETE FROM rpl_blob WHERE holder = -1 AND origin IN ({ids});

-- name: clear_retained
DELETE FROM rpl_blob WHERE holder <= 0;
