-- name: span
(origin = ? AND session_number BETWEEN ? AND ? AND part BETWEEN ? AND ?);

-- name: read
SELECT origin, session_number, part, data FROM rpl_blob WHERE {holder} AND ({spans});

-- name: list
SELECT origin, session_number, part, tag FROM rpl_blob WHERE {holder} AND ({spans});

-- name: remove
DELETE FROM rpl_blob WHERE {holder} AND ({spans});

-- name: next_origin
SELECT origin FROM rpl_blob WHERE holder = 0 AND origin > ? ORDER BY origin {first_row};

-- name: letters
SELECT DISTINCT origin FROM rpl_blob WHERE origin < 0 AND holder = ?;

-- name: write
INSERT INTO rpl_blob (origin, session_number, part, holder, tag, data);

-- name: remove_overflow
DELETE FROM rpl_blob WHERE holder = -1 AND origin IN ({ids});

-- name: clear_retained
DELETE FROM rpl_blob WHERE holder <= 0;
