-- The triggers on a replicated table. crates/capture/src/log.rs explains the log's columns and operations.
-- The log has no sequence, which would change the application's lastval(), and so no order.

-- name: function
-- It runs with its owner's rights, so the application needs none on the log.
CREATE OR REPLACE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql
SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {body};
REVOKE ALL ON FUNCTION {name}() FROM PUBLIC;

-- name: capture
-- The application may drop, rename or retype a column at any time, so the row is read into variables where that can be
-- caught. Nothing is written in that block, which would use up a transaction id for each row.
DECLARE -- {types}
  stamp bigint := {now};
  entry smallint;{declarations}
BEGIN
  BEGIN
    IF TG_OP = 'INSERT' THEN
      entry := 1; {take_new_key}
    ELSIF TG_OP = 'DELETE' THEN
      entry := 3; {take_old_key}
    ELSIF TG_OP = 'TRUNCATE' THEN
      EXECUTE {truncated} || TG_RELID::regclass;
      RETURN NULL;
    ELSIF {key_changed} THEN
      entry := 6; {take_new_key} {take_previous_key}
    ELSE
      entry := 2; {take_new_key} {take_edits}
    END IF;
  EXCEPTION WHEN syntax_error_or_access_rule_violation OR data_exception THEN
    entry := 7;
  END;
  IF entry = 2 THEN
    INSERT INTO {log} (op, logged_at, {key_columns}{edit_columns}) VALUES (2, stamp, {key}{edits});
  ELSIF entry = 6 THEN
    INSERT INTO {log} (op, logged_at, {key_columns}, {previous_key_columns})
    VALUES (3, stamp, {previous_key}, {previous_key}), (1, stamp, {key}, {previous_key}), (6, stamp, {key}, {previous_key});
  ELSE
    INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (entry, stamp, {key});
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

-- name: refuse
-- On a replica.
BEGIN
  RAISE EXCEPTION USING MESSAGE = {message};
END;

-- name: refuse_trigger
CREATE OR REPLACE TRIGGER {name} BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON {table} FOR EACH STATEMENT
WHEN (current_setting('hubcap.applying', true) IS DISTINCT FROM 'on') EXECUTE FUNCTION {function}();
