-- name: identity
SELECT format_version, network, origin, name, slot, hub, archive, clock_offset, last_contact, lane, keeps_to_blocks, text_encoding, key_file,
  is_replica, caught_up_at, pulse, error_unsent
FROM rpl_node;

-- name: identify
INSERT INTO rpl_node (format_version, network, origin, name, slot, lane, hub, archive, text_encoding, key_file, is_replica)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: relocate
UPDATE rpl_node SET hub = ?, archive = ?, text_encoding = ?, key_file = ?, is_replica = ?;

-- name: reidentify
UPDATE rpl_node SET origin = ?, name = ?, slot = ?, lane = ?, archive = ?;

-- name: contacted
UPDATE rpl_node SET clock_offset = ?, last_contact = ?;

-- name: pulse
UPDATE rpl_node SET caught_up_at = ?, peers_heard_at = ?, pulse = ?, error_unsent = 0;

-- name: failed
UPDATE rpl_node SET last_error = ?, failed_at = {now} + clock_offset, error_unsent = 1;

-- name: last_error
SELECT last_error, failed_at FROM rpl_node WHERE last_error IS NOT NULL;

-- name: keep_to_blocks
UPDATE rpl_node SET keeps_to_blocks = 1;

-- name: highest
SELECT MAX({column}) FROM {table} WHERE {column} >= {from} AND {column} < {to};

-- name: now
SELECT {now} {from_nothing};

-- name: captures
SELECT id, state, resolved FROM rpl_captures ORDER BY id;

-- name: add_capture
INSERT INTO rpl_captures (id, table_name, state, resolved) VALUES (?, ?, ?, ?);

-- name: remove_capture
DELETE FROM rpl_captures WHERE id = ?;

-- name: replan
UPDATE rpl_captures SET table_name = ?, state = ?, resolved = ? WHERE id = ?;

-- name: capture_state
UPDATE rpl_captures SET state = ? WHERE id = ?;

-- name: witnesses
SELECT id, witness FROM rpl_captures WHERE witness IS NOT NULL;

-- name: witness
UPDATE rpl_captures SET witness = ? WHERE id = ?;

-- name: databases
SELECT origin, name, last_session, last_hash FROM rpl_databases;

-- name: add_database
INSERT INTO rpl_databases (name, last_session, last_hash, origin) VALUES (?, ?, ?, ?);

-- name: advance_database
UPDATE rpl_databases SET name = ?, last_session = ?, last_hash = ? WHERE origin = ?;

-- name: add_session
INSERT INTO rpl_sessions (session_number, packed_at, highest_stamp, row_total, byte_total) VALUES (?, ?, ?, ?, ?);

-- name: add_received
INSERT INTO rpl_received (origin, session_number, applied_at, highest_stamp, row_total);

-- name: stamped_since
SELECT (SELECT origin FROM rpl_node), session_number FROM rpl_sessions WHERE highest_stamp >= ?
UNION ALL SELECT origin, session_number FROM rpl_received WHERE highest_stamp >= ?;

-- name: unarchived
SELECT session_number FROM rpl_sessions WHERE archived = 0 ORDER BY session_number;

-- name: archived
UPDATE rpl_sessions SET archived = 1 WHERE archived = 0 AND session_number <= ?;

-- name: not_uploaded
SELECT COUNT(*) FROM rpl_sessions WHERE uploaded = 0;

-- name: uploaded
UPDATE rpl_sessions SET uploaded = 1 WHERE uploaded = 0 AND session_number <= ?;

-- name: first_not_uploaded
SELECT MIN(session_number) FROM rpl_sessions WHERE uploaded = 0;

-- name: had_by
SELECT origin, MAX(session_number) FROM rpl_received WHERE applied_at <= ? GROUP BY origin
UNION ALL
SELECT (SELECT origin FROM rpl_node), MAX(session_number) FROM rpl_sessions WHERE packed_at <= ?;

-- name: prune_received
DELETE FROM rpl_received WHERE origin = ? AND session_number <= ?;

-- name: take_back_received
DELETE FROM rpl_received WHERE origin = ? AND session_number > ?;

-- name: prune_sessions
DELETE FROM rpl_sessions WHERE session_number <= ?;

-- name: hand_over_sessions
INSERT INTO rpl_received (origin, session_number, applied_at, highest_stamp, row_total)
SELECT (SELECT origin FROM rpl_node), session_number, packed_at, highest_stamp, row_total FROM rpl_sessions
WHERE session_number <= ?;

-- name: count
SELECT COUNT(*) FROM {table};

-- name: any_row
SELECT 1 FROM {table} {first_row};

-- name: null_keys
SELECT COUNT(*) FROM {table} WHERE {is_null};

-- name: add_column
ALTER TABLE {table} ADD {column};

-- name: forget_table
DELETE FROM rpl_tables WHERE table_name = ?;

-- name: forget_fields
DELETE FROM rpl_fields WHERE table_name = ?;

-- name: configure_table
INSERT INTO rpl_tables (table_name, rpl_allfields, is_docheader, doc_field, doc_draft, natural_keys, key_generator, direction)
VALUES (?, ?, ?, ?, ?, ?, ?, ?);

-- name: configure_field
INSERT INTO rpl_fields (table_name, field_name, {merge}) VALUES (?, ?, ?);

-- name: forget_filter
DELETE FROM rpl_filters WHERE table_name = ?;

-- name: configure_filter
INSERT INTO rpl_filters (table_name, field_name, field_value) VALUES (?, ?, ?);
