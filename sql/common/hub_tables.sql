-- A hub's state. Each statement is named after the table that it creates.

-- name: rpl_hub_nodes
-- `last_session` moves in the transaction that stores that session's header.
CREATE TABLE rpl_hub_nodes (
  origin BIGINT NOT NULL PRIMARY KEY,
  name {name} NOT NULL,
  slot INTEGER NOT NULL UNIQUE,
  counters_climb INTEGER NOT NULL,
  lane INTEGER UNIQUE,
  departed INTEGER DEFAULT 0 NOT NULL,
  last_session BIGINT DEFAULT 0 NOT NULL,
  last_hash {name},
  last_contact BIGINT,
  held BIGINT DEFAULT 0 NOT NULL,
  conflicts BIGINT DEFAULT 0 NOT NULL,
  seen {bytes}
){options};

-- name: rpl_hub
-- One row, whose key decides between two nodes that found a network at once.
CREATE TABLE rpl_hub (
  id INTEGER NOT NULL PRIMARY KEY,
  format_version INTEGER NOT NULL,
  network BIGINT NOT NULL
){options};
