-- The triggers on a replicated table. crates/capture/src/log.rs explains the log's columns and operations.
-- The log has no sequence, which would change the application's lastval(), and so no order.

-- name: function
-- It runs with its owner's rights, so the application needs none on the log.
CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {body};
REVOKE ALL ON FUNCTION {name}() FROM PUBLIC;

-- name: capture
-- An assignment is set up once for a transaction, and an expression in an INSERT for every row.
DECLARE
  stamp bigint := {now};{declare_masks}
BEGIN
  IF TG_OP = 'INSERT' THEN
    INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (1, stamp, {new_key});
  ELSIF TG_OP = 'UPDATE' THEN
    IF {key_changed} THEN
      INSERT INTO {log} (op, logged_at, {key_columns}, {previous_key_columns})
      VALUES (3, stamp, {old_key}, {old_key}), (1, stamp, {new_key}, {old_key}), (6, stamp, {new_key}, {old_key});
    ELSE
      {set_masks}INSERT INTO {log} (op, logged_at, {key_columns}{edit_columns}) VALUES (2, stamp, {new_key}{edit_values});
    END IF;
  ELSIF TG_OP = 'DELETE' THEN
    INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (3, stamp, {old_key});
  ELSE
    EXECUTE {truncated} || TG_RELID::regclass;
  END IF;
  RETURN NULL;
END;

-- name: truncated
INSERT INTO {log} (op, logged_at, {key_columns}) SELECT 3, {now}, {key} FROM {only};

-- name: rows
CREATE OR REPLACE TRIGGER {name} AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW
WHEN (current_setting('hubcap.applying', true) IS DISTINCT FROM 'on') EXECUTE FUNCTION {function}();

-- name: truncate
CREATE OR REPLACE TRIGGER {name} BEFORE TRUNCATE ON {table} FOR EACH STATEMENT EXECUTE FUNCTION {function}();

-- name: guard_function
CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql AS {body};

-- name: guard
-- Runs only during an apply, before and after the application's BEFORE triggers. The origin has captured what the
-- application's triggers did to replicated columns, so here that must not last. A cascade is told from a trigger's
-- write by its parent being gone.
DECLARE
  saved text[];
BEGIN
  IF pg_trigger_depth() > 1 THEN
    IF TG_OP = 'INSERT' THEN
      RETURN NULL;
    ELSIF TG_OP = 'DELETE' THEN
      RETURN CASE WHEN {is_cascade} THEN OLD END;
    END IF;
    {keep_old}
  ELSIF TG_OP = 'DELETE' THEN
    RETURN OLD;
  ELSIF TG_ARGV[0] = 'first' THEN
    PERFORM set_config('hubcap.row', ARRAY[{save}]::text, true);
  ELSE
    saved := current_setting('hubcap.row')::text[];
    {restore}
  END IF;
  RETURN NEW;
END;

-- name: guard_trigger
-- Triggers fire in the order of their names, which is why these start with ! and with a prefix that ends in ~.
CREATE OR REPLACE TRIGGER {name} BEFORE INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW
WHEN (current_setting('hubcap.applying', true) = 'on') EXECUTE FUNCTION {function}('{place}');
