-- The triggers on a replicated table. crates/capture/src/log.rs explains the log's columns and operations.
-- The log reuses its space, and so has no order. Each trigger is granted what it needs, so the application needs nothing.

-- name: capture
CREATE TRIGGER {name} FOR {table} AFTER INSERT OR UPDATE OR DELETE POSITION 0 AS
  DECLARE stamp BIGINT;
BEGIN
  IF (RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.applying') IS NOT NULL) THEN EXIT;
  stamp = {now};
  IF (INSERTING) THEN
    INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (1, :stamp, {new_key});
  ELSE IF (DELETING) THEN
    INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (3, :stamp, {old_key});
  ELSE IF ({key_changed}) THEN BEGIN
    INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (3, :stamp, {old_key});
    INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (1, :stamp, {new_key});
    INSERT INTO {log} (op, logged_at, {key_columns}, {previous_key_columns}) VALUES (6, :stamp, {new_key}, {old_key});
  END ELSE
    INSERT INTO {log} (op, logged_at, {key_columns}{edit_columns}) VALUES (2, :stamp, {new_key}{edit_values});
END;

-- name: first
-- The guards act only during an apply, before and after the application's BEFORE triggers. The origin has captured what
-- the application's triggers did to replicated columns, so here that must not last. Triggers of one position fire in
-- the order of their names, which is why these start with ! and ~.
--
-- This one saves the row that hubcap is writing, as row 0 of the undo table.
CREATE TRIGGER {name} FOR {table} BEFORE INSERT OR UPDATE OR DELETE POSITION 0 AS
  DECLARE noted BIGINT;
BEGIN
  IF (RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.applying') IS NULL) THEN EXIT;
  IF (RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.own') = '{id}') THEN BEGIN
    RDB$SET_CONTEXT('USER_TRANSACTION', 'hubcap.own', IIF(INSERTING, 'new {id}', NULL));
    IF (DELETING) THEN EXIT;
    UPDATE OR INSERT INTO {undo} (rpl_order, {old_key_columns}, {columns}) VALUES (0, {old_key}, {new}) MATCHING (rpl_order);
    {save_generators}
  END ELSE IF (DELETING) THEN BEGIN
    {note_delete};
  END
END;

-- name: last
-- Puts the saved row back. A trigger's update changes no replicated column, unless it is a cascade.
CREATE TRIGGER {name} FOR {table} BEFORE INSERT OR UPDATE POSITION 32767 AS
  DECLARE noted BIGINT;
BEGIN
  IF (RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.applying') IS NULL) THEN EXIT;
  IF (RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.own') = 'new {id}' AND INSERTING) THEN BEGIN
    RDB$SET_CONTEXT('USER_TRANSACTION', 'hubcap.own', NULL);
    SELECT {columns} FROM {undo} WHERE rpl_order = 0 INTO {new};
    {restore_generators}
  END ELSE IF (INSERTING) THEN BEGIN
    {note_insert};
  END ELSE IF ({is_cascade}) THEN BEGIN
    {keep_all_but_references}
    {note_cascade};
  END ELSE BEGIN
    SELECT {columns} FROM {undo} WHERE rpl_order = 0 AND {is_saved} INTO {new};
    IF (ROW_COUNT = 0) THEN BEGIN
      {keep_old}
    END
  END
END;

-- name: note
-- A trigger cannot call off an insert or a delete, so those are noted, and undone when the statement is over.
noted = COALESCE(CAST(RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.noted') AS BIGINT), 0) + 1;
    RDB$SET_CONTEXT('USER_TRANSACTION', 'hubcap.noted', noted);
    INSERT INTO {undo} (rpl_order, rpl_noted, {columns}) VALUES (:noted, {noted}, {values});

-- name: save_generator
RDB$SET_CONTEXT('USER_TRANSACTION', 'hubcap.generator.{nth}', GEN_ID({generator}, 0));

-- name: restore_generator
-- Some triggers raise their generator to any id that they are given, and so into another node's range.
noted = RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.generator.{nth}');
    IF ({id} > noted + 1000 AND GEN_ID({generator}, 0) >= {id}) THEN noted = GEN_ID({generator}, noted - {id});

-- name: refuse
-- On a replica.
CREATE TRIGGER {name} FOR {table} AFTER INSERT OR UPDATE OR DELETE POSITION 0 AS
BEGIN
  IF (RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.applying') IS NULL) THEN EXCEPTION rpl_read_only {message};
END;
