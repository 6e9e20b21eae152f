-- name: has_table
SELECT 1 FROM RDB$RELATIONS WHERE RDB$RELATION_NAME = ?;

-- name: is_no_administrator
SELECT CURRENT_USER FROM RDB$RELATIONS
WHERE RDB$RELATION_NAME = 'RDB$DATABASE' AND CURRENT_USER NOT IN ('SYSDBA', RDB$OWNER_NAME) AND CURRENT_ROLE <> 'RDB$ADMIN';

-- name: other_connections
-- Other runs of hubcap can only be using this database as their hub.
SELECT COALESCE(MON$REMOTE_PROCESS, 'a program'), MON$USER, COALESCE(MON$REMOTE_ADDRESS, 'this machine'), MON$ATTACHMENT_ID FROM MON$ATTACHMENTS
WHERE MON$SYSTEM_FLAG = 0 AND MON$ATTACHMENT_ID <> CURRENT_CONNECTION AND MON$REMOTE_PROCESS IS DISTINCT FROM ?;

-- name: charset_named
SELECT c.RDB$CHARACTER_SET_NAME FROM RDB$TYPES t JOIN RDB$CHARACTER_SETS c ON c.RDB$CHARACTER_SET_ID = t.RDB$TYPE
WHERE t.RDB$FIELD_NAME = 'RDB$CHARACTER_SET_NAME' AND c.RDB$CHARACTER_SET_ID > 1
  AND REPLACE(REPLACE(TRIM(t.RDB$TYPE_NAME), '_', ''), '-', '') = CAST(? AS VARCHAR(200));

-- name: letters
-- The character of each byte, or nothing at all unless the character set has one byte to a character.
EXECUTE BLOCK (name VARCHAR(63) = ?) RETURNS (letter VARCHAR(4) CHARACTER SET UTF8) AS
  DECLARE byte INTEGER = 0;
BEGIN
  IF (NOT EXISTS (SELECT 1 FROM RDB$CHARACTER_SETS WHERE RDB$CHARACTER_SET_NAME = :name AND RDB$BYTES_PER_CHARACTER = 1)) THEN EXIT;
  WHILE (byte < 256) DO BEGIN
    BEGIN
      letter = CAST(ASCII_CHAR(byte) AS VARCHAR(1) CHARACTER SET {charset});
      WHEN ANY DO letter = NULL;
    END
    SUSPEND;
    byte = byte + 1;
  END
END;

-- name: collations
SELECT s.RDB$CHARACTER_SET_NAME, c.RDB$COLLATION_NAME FROM RDB$COLLATIONS c JOIN RDB$CHARACTER_SETS s USING (RDB$CHARACTER_SET_ID);

-- name: create_lock
CREATE TABLE {table} (nothing SMALLINT);

-- name: create_log
CREATE TABLE {table} ({columns});

-- name: create_undo
CREATE GLOBAL TEMPORARY TABLE {table} ({columns}, UNIQUE (rpl_order)) ON COMMIT DELETE ROWS;

-- name: begin_apply
SELECT RDB$SET_CONTEXT('USER_TRANSACTION', 'hubcap.applying', 1) FROM RDB$DATABASE;

-- name: end_apply
SELECT RDB$SET_CONTEXT('USER_TRANSACTION', 'hubcap.applying', NULL) FROM RDB$DATABASE;

-- name: block
EXECUTE BLOCK ({parameters}) RETURNS (written INTEGER, noted BIGINT) AS
BEGIN
  written = 0;
  {statements}
  noted = RDB$GET_CONTEXT('USER_TRANSACTION', 'hubcap.noted');
  SUSPEND;
END;

-- name: claim
-- Tells the table's guards that the next write is hubcap's own.
RDB$SET_CONTEXT('USER_TRANSACTION', 'hubcap.own', '{id}');

-- name: set_generator
-- This also moves an identity's generator, which ALTER SEQUENCE does not.
SELECT GEN_ID({generator}, {last} - GEN_ID({generator}, 0)) FROM RDB$DATABASE;

-- name: create_refusal
CREATE OR ALTER EXCEPTION rpl_read_only 'this database is a read-only replica';

-- name: drop_refusal
DROP EXCEPTION rpl_read_only;
