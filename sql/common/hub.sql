-- name: roster
-- All that an idle sync reads.
SELECT h.format_version, h.network, {now}, n.origin, n.name, n.slot, n.counters_climb, n.departed, n.last_session,
  CASE WHEN n.origin = ? THEN n.last_hash END, n.last_contact, n.lane
FROM rpl_hub h LEFT JOIN rpl_hub_nodes n ON 1 = 1 ORDER BY n.slot;

-- name: reports
SELECT origin, held, conflicts, seen FROM rpl_hub_nodes;

-- name: found
INSERT INTO rpl_hub (id, format_version, network) VALUES (1, ?, ?);

-- name: forget_unfinished
DELETE FROM rpl_hub_nodes WHERE origin = ? AND last_contact IS NULL AND last_session = 0;

-- name: register
INSERT INTO rpl_hub_nodes (origin, name, slot, counters_climb, lane) VALUES (?, ?, ?, ?, ?);

-- name: advance
UPDATE rpl_hub_nodes SET last_session = ?, last_hash = ? WHERE origin = ? AND last_session < ?;

-- name: heartbeat
UPDATE rpl_hub_nodes SET last_contact = {now}, held = ?, conflicts = ?, seen = ? WHERE origin = ?;

-- name: depart
UPDATE rpl_hub_nodes SET departed = 1 WHERE origin = ?;
