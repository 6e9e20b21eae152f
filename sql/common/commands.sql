-- name: open
SELECT id, node, action, argument, state, answer, ticket, asked_at, batch, entered FROM rpl_commands
WHERE LOWER(TRIM(state)) IN ('new', 'sent', 'answered') ORDER BY id;

-- name: of_batch
SELECT id, node, action, argument, state, answer, ticket, asked_at, batch, entered FROM rpl_commands
WHERE id = ? OR batch = ? ORDER BY id;

-- name: any_new
SELECT 1 FROM rpl_commands WHERE LOWER(TRIM(state)) = 'new' {first_row};

-- name: add
INSERT INTO rpl_commands (node, action, argument, ticket, asked_at, batch);

-- name: first_of_batch
SELECT MIN(id) FROM rpl_commands WHERE state = 'new' AND batch = ?;

-- name: name_batch
UPDATE rpl_commands SET batch = ? WHERE state = 'new' AND batch = ?;

-- name: give_ticket
UPDATE rpl_commands SET ticket = ?, asked_at = ? WHERE id = ? AND ticket IS NULL;

-- name: advance
-- A sync and a waiting command may both be at a row, and neither may take it back a step.
UPDATE rpl_commands SET state = ?, answer = ? WHERE id = ? AND LOWER(TRIM(state)) = ?;

-- name: prune
DELETE FROM rpl_commands WHERE state IN ('done', 'failed') AND asked_at < ?;

-- name: queries
SELECT name, sql_text FROM rpl_queries;

-- name: disown
UPDATE rpl_commands SET state = 'failed', answer = 'it was asked by the node that this one is a copy of'
WHERE LOWER(TRIM(state)) IN ('new', 'sent', 'answered');
