-- name: settings
-- Whatever the server's sql_mode, nothing is cut or rounded, an id of 0 stays 0, and zero dates can be carried.
SET NAMES utf8mb4, time_zone = '+00:00', autocommit = 1, completion_type = 0, foreign_key_checks = 1, unique_checks = 1, sql_safe_updates = 0,
  sql_select_limit = DEFAULT, sql_auto_is_null = 0, auto_increment_increment = 1, lock_wait_timeout = 2, innodb_lock_wait_timeout = 10,
  sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,ALLOW_INVALID_DATES,NO_ENGINE_SUBSTITUTION'
  /*M! , max_statement_time = 0 */ /*!80000 , max_execution_time = 0 */;
SELECT VERSION(), @@max_allowed_packet, @@log_bin AND @@binlog_format = 'STATEMENT';

-- name: lock
SELECT GET_LOCK(CONCAT('hubcap.', LEFT(HEX(SHA2(DATABASE(), 256)), 40)), 0);

-- name: has_table
SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = ?;

-- name: begin_read
SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT;

-- name: begin_write
-- Takes no gap locks, which would block the application's inserts. A dead link's locks would stay for eight hours.
SET wait_timeout = 600; SET TRANSACTION ISOLATION LEVEL READ COMMITTED; START TRANSACTION;

-- name: commit
COMMIT; SET wait_timeout = DEFAULT;

-- name: rollback
ROLLBACK; SET wait_timeout = DEFAULT;

-- name: begin_apply
-- MariaDB takes 0 for "do not wait"; MySQL makes it 1.
SET @rpl_applying = 0, innodb_lock_wait_timeout = {wait};

-- name: end_apply
SET @rpl_applying = NULL, innodb_lock_wait_timeout = 10, foreign_key_checks = 1;

-- name: clear_range
-- A range locks the entry at its end too, so it stops one short.
DELETE FROM {log} WHERE seq >= {first} AND seq < {last};

-- name: clear_exactly
-- For an IN list the server may scan the table, and so wait for entries that are not ours.
DELETE {log} FROM JSON_TABLE('[{list}]', '$[*]' COLUMNS (seq BIGINT PATH '$')) v
STRAIGHT_JOIN {log} FORCE INDEX (PRIMARY) ON {log}.seq = v.seq;

-- name: account
SELECT CURRENT_USER(), DATABASE(), @@log_bin AND NOT @@log_bin_trust_function_creators;

-- name: collation_exists
SELECT 1 FROM information_schema.collations WHERE collation_name = ?;

-- name: next_ids
SELECT table_name, auto_increment FROM information_schema.tables WHERE table_schema = DATABASE() AND auto_increment IS NOT NULL;

-- name: raise_by_rollback
SET @rpl_applying = 0, @rpl_id = NULL, foreign_key_checks = 0, innodb_lock_wait_timeout = 1;
SET TRANSACTION ISOLATION LEVEL READ COMMITTED; START TRANSACTION;
SELECT {id} INTO @rpl_id FROM {table} ORDER BY {id} LIMIT 1 FOR UPDATE SKIP LOCKED;
UPDATE {table} SET {id} = {last} WHERE {id} = @rpl_id LIMIT 1;

-- name: raise_by_alter
SET lock_wait_timeout = 1; ALTER TABLE {table} AUTO_INCREMENT = {next};

-- name: end_raise
ROLLBACK; SET @rpl_applying = NULL, @rpl_undo = NULL, foreign_key_checks = 1, innodb_lock_wait_timeout = 10, lock_wait_timeout = 2;

-- name: stride
SELECT @@global.auto_increment_increment, @@global.auto_increment_offset;

-- name: begin_read_only
-- For the session, since DDL would end a transaction.
SET time_zone = DEFAULT /*M! , max_statement_time = {seconds} */ /*!80000 , max_execution_time = {millis} */;
SET SESSION TRANSACTION READ ONLY;
