-- A node's state. Each statement is named after the table that it creates. docs/configuration.md explains the first three.

-- name: rpl_tables
CREATE TABLE rpl_tables (
  table_name {key} NOT NULL PRIMARY KEY,
  rpl_allfields INTEGER DEFAULT 1,
  is_docheader INTEGER DEFAULT 0,
  doc_field {name},
  doc_draft {name},
  natural_keys INTEGER DEFAULT 0,
  key_generator {name},
  direction {name} DEFAULT 'both'
){options};

-- name: rpl_fields
CREATE TABLE rpl_fields (
  table_name {key} NOT NULL,
  field_name {key} NOT NULL,
  {merge} {name} DEFAULT 'latest',
  PRIMARY KEY (table_name, field_name)
){options};

-- name: rpl_filters
CREATE TABLE rpl_filters (
  table_name {key} NOT NULL,
  field_name {key} NOT NULL,
  field_value {key} NOT NULL,
  PRIMARY KEY (table_name, field_name, field_value)
){options};

-- name: rpl_queries
CREATE TABLE rpl_queries (
  name {key} NOT NULL PRIMARY KEY,
  sql_text {text} NOT NULL
){options};

-- name: rpl_commands
-- docs/chains.md explains the columns up to `answer`. `ticket` names the request on the hub, and `batch` the question
-- that it is one node's share of.
CREATE TABLE rpl_commands (
  id {serial} PRIMARY KEY,
  node {name} NOT NULL,
  action {name} NOT NULL,
  argument {text},
  state {key} DEFAULT 'new' NOT NULL,
  answer {text},
  ticket BIGINT,
  batch BIGINT,
  asked_at BIGINT,
  entered {entry_time},
  UNIQUE (state, id)
){options};

-- name: rpl_node
-- One row. Times are by the hub's clock. `pulse` is this hour's traffic; see crates/exchange/src/heartbeat.rs.
CREATE TABLE rpl_node (
  origin BIGINT NOT NULL PRIMARY KEY,
  format_version INTEGER NOT NULL,
  network BIGINT NOT NULL,
  name {name} NOT NULL,
  slot INTEGER NOT NULL,
  lane INTEGER,
  keeps_to_blocks INTEGER DEFAULT 0 NOT NULL,
  hub {text} NOT NULL,
  archive {text},
  text_encoding {name},
  key_file {text},
  clock_offset BIGINT DEFAULT 0 NOT NULL,
  last_contact BIGINT,
  is_replica INTEGER DEFAULT 0 NOT NULL,
  applying INTEGER DEFAULT 0 NOT NULL,
  caught_up_at BIGINT,
  peers_heard_at BIGINT,
  pulse {name},
  last_error {text},
  failed_at BIGINT,
  error_unsent INTEGER DEFAULT 0 NOT NULL
){options};

-- name: rpl_captures
-- What the triggers were generated from. A table is in the state 'publish' or 'adopt' until it is 'live'.
CREATE TABLE rpl_captures (
  id INTEGER NOT NULL PRIMARY KEY,
  table_name {name} NOT NULL,
  state {name} NOT NULL,
  resolved {text} NOT NULL,
  witness {bytes}
){options};

-- name: rpl_databases
CREATE TABLE rpl_databases (
  origin BIGINT NOT NULL PRIMARY KEY,
  name {name} NOT NULL,
  last_session BIGINT NOT NULL,
  last_hash {name} NOT NULL
){options};

-- name: rpl_sessions
CREATE TABLE rpl_sessions (
  session_number BIGINT NOT NULL PRIMARY KEY,
  packed_at BIGINT NOT NULL,
  highest_stamp BIGINT NOT NULL,
  row_total BIGINT NOT NULL,
  byte_total BIGINT NOT NULL,
  archived INTEGER DEFAULT 0 NOT NULL,
  uploaded INTEGER DEFAULT 0 NOT NULL,
  UNIQUE (highest_stamp, session_number),
  UNIQUE (archived, session_number),
  UNIQUE (uploaded, session_number)
){options};

-- name: rpl_received
CREATE TABLE rpl_received (
  origin BIGINT NOT NULL,
  session_number BIGINT NOT NULL,
  applied_at BIGINT NOT NULL,
  highest_stamp BIGINT NOT NULL,
  row_total BIGINT NOT NULL,
  PRIMARY KEY (origin, session_number),
  UNIQUE (highest_stamp, origin, session_number)
){options};

-- name: rpl_conflicts
-- The text columns are for people, and cut long values. `data` has the conflict whole.
CREATE TABLE rpl_conflicts (
  id {key} NOT NULL PRIMARY KEY,
  table_name {name} NOT NULL,
  row_key {text} NOT NULL,
  field_name {name},
  kind {name} NOT NULL,
  lost_value {text},
  kept_value {text},
  lost_node {name} NOT NULL,
  kept_node {name} NOT NULL,
  found_at BIGINT NOT NULL,
  settled INTEGER NOT NULL,
  unsent INTEGER NOT NULL,
  data {bytes} NOT NULL,
  UNIQUE (unsent, id),
  UNIQUE (settled, id)
){options};

-- name: rpl_held
CREATE TABLE rpl_held (
  id {key} NOT NULL PRIMARY KEY,
  table_name {name} NOT NULL,
  row_key {text} NOT NULL,
  operation {name} NOT NULL,
  row_values {text} NOT NULL,
  state {name} NOT NULL,
  reason {text} NOT NULL,
  from_node {name} NOT NULL,
  held_at BIGINT NOT NULL,
  data {bytes} NOT NULL
){options};

-- name: rpl_status
-- For an application that asks how fresh its copy is.
CREATE VIEW rpl_status (node, lag_seconds, peer_lag_seconds, held_rows, conflicts) AS
SELECT name, CAST(({now} + clock_offset - caught_up_at) / 1000 AS {whole}),
  CAST(({now} + clock_offset - peers_heard_at) / 1000 AS {whole}),
  (SELECT COUNT(*) FROM rpl_held WHERE state = 'held'), (SELECT COUNT(*) FROM rpl_conflicts WHERE settled = 0)
FROM rpl_node;
