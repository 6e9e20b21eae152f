-- Each query but the last returns a table's name first. None joins these views, which is slow on MariaDB.

-- name: tables
SELECT table_name, table_type, engine, create_options FROM information_schema.tables
WHERE table_schema = DATABASE() ORDER BY table_name;

-- name: columns
SELECT table_name, column_name, data_type, column_type, is_nullable, column_default, extra, collation_name,
  character_maximum_length, numeric_precision, numeric_scale, datetime_precision
FROM information_schema.columns WHERE table_schema = DATABASE() ORDER BY ordinal_position;

-- name: indexes
SELECT table_name, index_name, non_unique, column_name, sub_part IS NOT NULL OR index_type NOT IN ('BTREE', 'HASH'), collation
FROM information_schema.statistics WHERE table_schema = DATABASE() ORDER BY index_name, seq_in_index;

-- name: foreign_keys
SELECT table_name, constraint_name, column_name, referenced_table_name, referenced_column_name
FROM information_schema.key_column_usage WHERE table_schema = DATABASE() AND referenced_table_schema = DATABASE()
ORDER BY constraint_name, ordinal_position;

-- name: foreign_key_rules
SELECT table_name, constraint_name, delete_rule, update_rule, unique_constraint_schema <> constraint_schema
FROM information_schema.referential_constraints WHERE constraint_schema = DATABASE();

-- name: checks
SELECT DISTINCT table_name FROM information_schema.table_constraints
WHERE table_schema = DATABASE() AND constraint_type = 'CHECK';

-- name: triggers
SELECT event_object_table, trigger_name, event_manipulation, action_timing, action_statement
FROM information_schema.triggers WHERE event_object_schema = DATABASE() ORDER BY action_order, trigger_name;

-- name: routines
SELECT routine_name FROM information_schema.routines WHERE routine_schema = DATABASE();
