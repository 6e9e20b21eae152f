-- Temporary triggers, which exist only on the applying connection and fire before all others.
-- rpl_own_write() is true once for each row that hubcap writes, so it is false for what other triggers then write.

-- name: guard
-- The origin has captured what the application's triggers did to replicated rows, so here they must do nothing.
CREATE TEMP TRIGGER {name} BEFORE {event} ON main.{table} WHEN CASE WHEN rpl_own_write() THEN {own} ELSE 1 END BEGIN
  SELECT RAISE(IGNORE);
END;

-- name: guard_update
-- What they do to the columns that stay local is kept.
CREATE TEMP TRIGGER {name} BEFORE UPDATE ON main.{table} WHEN CASE WHEN rpl_own_write() THEN {own} ELSE {changed} END BEGIN
  {keep_local}SELECT RAISE(IGNORE);
END;

-- name: refuse_clash
-- For a table whose constraints say ON CONFLICT. OR ABORT would also override the OR clauses in its triggers.
CASE WHEN {is_taken} THEN RAISE(ABORT, 'UNIQUE constraint failed') ELSE 0 END;

-- name: keep_local
UPDATE {table} SET {assignments} WHERE {same_row} AND {changed};

-- name: foreign_key
-- Apply runs without foreign keys, to carry what the origin allowed. This stands in for those of unreplicated tables.
CREATE TEMP TRIGGER {name} AFTER {event} ON main.{parent} WHEN {condition} BEGIN
  {action} WHERE {refers};
END;

-- name: temporary_triggers
SELECT name FROM sqlite_temp_master WHERE type = 'trigger';

-- name: mark_applying
UPDATE rpl_node SET applying = {mark};
