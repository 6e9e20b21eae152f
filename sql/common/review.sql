-- What waits for a person: conflicts and held rows.

-- name: known_conflicts
SELECT id, settled FROM rpl_conflicts WHERE id IN ({ids});

-- name: add_conflict
INSERT INTO rpl_conflicts (id, table_name, row_key, field_name, kind, lost_value, kept_value, lost_node, kept_node,
  found_at, settled, unsent, data);

-- name: open_conflicts
SELECT found_at, id, data FROM rpl_conflicts WHERE settled = 0 ORDER BY found_at, table_name, id;

-- name: open_deleted_rows
SELECT found_at, id, data FROM rpl_conflicts WHERE settled = 0 AND kind = 'row deleted';

-- name: settle
UPDATE rpl_conflicts SET settled = 1, unsent = ? WHERE id = ? AND settled = 0;

-- name: unsent
SELECT settled, id, data FROM rpl_conflicts WHERE unsent = 1;

-- name: sent
UPDATE rpl_conflicts SET unsent = 0 WHERE unsent = 1;

-- name: long_settled
SELECT id FROM rpl_conflicts WHERE settled = 1 AND unsent = 0 AND found_at <= ?;

-- name: forget_conflicts
DELETE FROM rpl_conflicts WHERE id IN ({ids});

-- name: counts
SELECT (SELECT COUNT(*) FROM rpl_held WHERE state = 'held'), (SELECT COUNT(*) FROM rpl_held WHERE state = 'busy'),
  (SELECT COUNT(*) FROM rpl_conflicts WHERE settled = 0), (SELECT COUNT(*) FROM rpl_conflicts WHERE unsent = 1) {from_nothing};

-- name: held
SELECT id, table_name, held_at, data FROM rpl_held;

-- name: hold
INSERT INTO rpl_held (id, table_name, row_key, operation, row_values, state, reason, from_node, held_at, data);

-- name: release
DELETE FROM rpl_held WHERE id IN ({ids});

-- name: release_table
DELETE FROM rpl_held WHERE table_name = ?;

-- name: held_example
SELECT table_name, row_key, reason FROM rpl_held WHERE state = 'held' {first_row};

-- name: conflict_example
SELECT table_name, row_key, lost_value, kept_value FROM rpl_conflicts WHERE settled = 0 {first_row};
