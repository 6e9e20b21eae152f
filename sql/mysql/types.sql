-- What the placeholders in sql/common stand for.

-- name: name
VARCHAR(190);

-- name: key
VARCHAR(190);

-- name: text
LONGTEXT;

-- name: bytes
LONGBLOB;

-- name: serial
BIGINT NOT NULL AUTO_INCREMENT;

-- name: entry_time
DATETIME(6) DEFAULT CURRENT_TIMESTAMP(6);

-- name: whole
SIGNED;

-- name: options
ENGINE = InnoDB DEFAULT CHARSET = utf8mb4 COLLATE = utf8mb4_bin;

-- name: blobs_as_they_are
;

-- name: merge
merge;

-- name: from_nothing
;

-- name: first_row
LIMIT 1;

-- name: now
(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000);
