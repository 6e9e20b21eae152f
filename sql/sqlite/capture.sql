-- The triggers on a replicated table. crates/capture/src/log.rs explains the log's columns and operations.
-- The log has no constraints, so no OR clause of the application's statement can make it fail or lose an entry.

-- name: now
CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS INTEGER);

-- name: insert
CREATE TRIGGER {name} AFTER INSERT ON {table} BEGIN
  INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (1, {now}, {new_key});
END;

-- name: delete
-- Before the delete, so that none of the application's triggers can come first and put the row back or skip this one.
CREATE TRIGGER {name} BEFORE DELETE ON {table} BEGIN
  INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (4, {now}, {old_key});
END;

-- name: update
CREATE TRIGGER {name} AFTER UPDATE{of} ON {table} BEGIN
  INSERT INTO {log} (op, logged_at, {key_columns}, {previous_key_columns}{edit_columns})
  VALUES (CASE WHEN {key_changed} THEN 5 ELSE 2 END, {now}, {new_key},
    {previous_key}{edit_values});
END;

-- name: insert_replaces
-- A row that OR REPLACE displaces fires no delete trigger, so every row in the way is noted beforehand.
CREATE TRIGGER {name} BEFORE INSERT ON {table} BEGIN
  {probes};
END;

-- name: update_replaces
CREATE TRIGGER {name} BEFORE UPDATE{of} ON {table} BEGIN
  {probes};
END;

-- name: probe
INSERT INTO {log} (op, logged_at, {key_columns})
  SELECT 4, {now}, {key} FROM {table} WHERE {clash};

-- name: refuse
-- On a replica. hubcap sets the mark within its own transaction, so nobody else ever sees it.
CREATE TRIGGER {name} BEFORE {event} ON {table} WHEN (SELECT applying FROM rpl_node) = 0 BEGIN
  SELECT RAISE(ABORT, {message});
END;
