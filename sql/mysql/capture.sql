-- The triggers on a replicated table. crates/capture/src/log.rs explains the log's columns and operations.
-- They run with their definer's rights, so the application needs none on the log.
-- During an apply, @rpl_applying is the number of the table that hubcap is writing.

-- name: now
-- A connection can move UTC_TIMESTAMP with SET timestamp, but not SYSDATE, and their difference is free of time zones.
(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) + TIMESTAMPDIFF(MICROSECOND, NOW(3), SYSDATE(3))) DIV 1000;

-- name: on_gap
-- The application may drop, rename or retype a column at any time, and its writes must not fail for that.
DECLARE EXIT HANDLER FOR 1054, 1264, 1265, 1292, 1366, 1406 INSERT INTO {log} (op, logged_at) VALUES (7, {now});

-- name: insert
CREATE TRIGGER {name} AFTER INSERT ON {table} FOR EACH ROW IF @rpl_applying IS NULL THEN BEGIN
  {on_gap};
  INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (1, {now}, {new_key});
END; END IF;

-- name: delete
CREATE TRIGGER {name} AFTER DELETE ON {table} FOR EACH ROW IF @rpl_applying IS NULL THEN BEGIN
  {on_gap};
  INSERT INTO {log} (op, logged_at, {key_columns}) VALUES (4, {now}, {old_key});
END; END IF;

-- name: update
CREATE TRIGGER {name} AFTER UPDATE ON {table} FOR EACH ROW IF @rpl_applying IS NULL THEN BEGIN
  {on_gap};
  IF {key_changed} THEN
    INSERT INTO {log} (op, logged_at, {key_columns}, {previous_key_columns}) VALUES (5, {now}, {new_key}, {old_key});
  ELSE
    INSERT INTO {log} (op, logged_at, {key_columns}{edit_columns}) VALUES (2, {now}, {new_key}{edit_values});
  END IF;
END; END IF;

-- name: cascade
-- A cascade fires no triggers, so the table where it starts logs the rows that it is about to reach.
-- A table on the way that has been dropped (1146) must not fail the application's statement.
CREATE TRIGGER {name} BEFORE {event} ON {ancestor} FOR EACH ROW IF @rpl_applying IS NULL AND @@foreign_key_checks THEN BEGIN
  DECLARE CONTINUE HANDLER FOR 1146 BEGIN END;
  {on_gap};
  {statements};
END; END IF;

-- name: reached
IF {condition} THEN
    INSERT INTO {log} (op, logged_at, {columns}) SELECT {op}, {now}, {values} FROM {reached} LOCK IN SHARE MODE;
  END IF;

-- name: guard_first
-- The origin has captured what the application's triggers did to replicated columns, so here that must not last.
CREATE TRIGGER {name} BEFORE {event} ON {table} FOR EACH ROW PRECEDES {first} IF @rpl_applying = {id} THEN
  SET {save};
END IF;

-- name: guard_last
CREATE TRIGGER {name} BEFORE {event} ON {table} FOR EACH ROW IF {condition} THEN
  SET {restore};
END IF;

-- name: guard_undo
-- A trigger cannot call off an insert or a delete, so those are noted, and undone when the statement is over.
CREATE TRIGGER {name} AFTER {event} ON {table} FOR EACH ROW IF @rpl_applying <> {id} THEN
  INSERT INTO rpl_undo_{id} (rpl_noted, {columns}) VALUES ({noted}, {values});
  SET @rpl_undo = CONCAT_WS(',', {id}, NULLIF(@rpl_undo, '{id}'));
END IF;

-- name: guard_cascade
CREATE TRIGGER {name} BEFORE DELETE ON {ancestor} FOR EACH ROW IF @rpl_applying IS NOT NULL AND @@foreign_key_checks THEN
  {statements};
END IF;

-- name: note_reached
INSERT INTO rpl_undo_{id} (rpl_noted, {columns}) SELECT {noted}, {values} FROM {reached} LOCK IN SHARE MODE;
  SET @rpl_undo = IF(ROW_COUNT() > 0, CONCAT_WS(',', {id}, NULLIF(@rpl_undo, '{id}')), @rpl_undo);

-- name: undo_table
CREATE TABLE rpl_undo_{id} (rpl_order BIGINT NOT NULL AUTO_INCREMENT PRIMARY KEY, rpl_noted TINYINT, {columns}) ENGINE = InnoDB;

-- name: refuse
-- On a replica.
CREATE TRIGGER {name} AFTER {event} ON {table} FOR EACH ROW IF @rpl_applying IS NULL THEN
  SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = {message};
END IF;
