-- A hub's state. Each statement is named after the table that it creates.

-- name: rpl_hub_nodes
-- `last_session` moves in the transaction that stores that session's header. Sessions up to `pruned` may be gone.
-- `standing` is 0 for a working node, 1 if it has left, 2 if it was retired, and 3 if it has a newer incarnation.
CREATE TABLE rpl_hub_nodes (
  origin BIGINT NOT NULL PRIMARY KEY,
  name {name} NOT NULL,
  slot INTEGER NOT NULL UNIQUE,
  counters_climb INTEGER NOT NULL,
  lane INTEGER UNIQUE,
  standing INTEGER DEFAULT 0 NOT NULL,
  last_session BIGINT DEFAULT 0 NOT NULL,
  last_hash {name},
  pruned BIGINT DEFAULT 0 NOT NULL,
  changed_at BIGINT NOT NULL,
  last_contact BIGINT,
  began_at BIGINT,
  report {bytes},
  report_hash {name},
  last_error {bytes},
  failed_at BIGINT
){options};

-- name: rpl_hub_mail
-- Letters, whose content is in rpl_blob. A request is for `recipient`, or with 0 for whoever takes it first. A reply
-- names its request, and has no content if it is a refusal. A call for a damaged session has that session's origin and
-- number in `request` and `refusal`, and the `body` "locked" if only a key is lacking. A remote request and its outcome
-- are short, and stand in `body`.
CREATE TABLE rpl_hub_mail (
  id BIGINT NOT NULL PRIMARY KEY,
  sender BIGINT NOT NULL,
  recipient BIGINT NOT NULL,
  request BIGINT NOT NULL,
  refusal INTEGER NOT NULL,
  taker BIGINT,
  taken_until BIGINT,
  body {bytes},
  UNIQUE (recipient, id)
){options};

-- name: rpl_hub_traffic
-- A row for each past hour of the last week in which a node has synced.
CREATE TABLE rpl_hub_traffic (
  origin BIGINT NOT NULL,
  began_at BIGINT NOT NULL,
  sent BIGINT NOT NULL,
  received BIGINT NOT NULL,
  lag_minutes BIGINT NOT NULL,
  caught_up_at BIGINT,
  PRIMARY KEY (origin, began_at)
){options};

-- name: rpl_hub
-- One row, whose key decides between two nodes that found a network at once. Times are in milliseconds. `published`
-- has the tables' definitions, once the sessions that brought them may be gone.
CREATE TABLE rpl_hub (
  id INTEGER NOT NULL PRIMARY KEY,
  format_version INTEGER NOT NULL,
  network BIGINT NOT NULL,
  keep_sessions BIGINT NOT NULL,
  keep_files BIGINT NOT NULL,
  wait_for_absent BIGINT NOT NULL,
  published {bytes}
){options};
