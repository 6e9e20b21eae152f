-- name: roster
-- All that an idle sync reads: a row for each node, and one for the network, which has -1 for its standing.
SELECT origin, name, slot, counters_climb, lane, standing, last_session, last_hash,
  pruned, listed_at, last_contact
FROM rpl_hub_nodes
UNION ALL
SELECT network, NULL, format_version, (SELECT COUNT(*) FROM rpl_hub_mail WHERE recipient IN (0, ?)), NULL, -1,
  keep_sessions, NULL, keep_files, wait_for_absent, {now}
FROM rpl_hub;

-- name: reports
SELECT origin, report FROM rpl_hub_nodes WHERE report IS NOT NULL;

-- name: found
INSERT INTO rpl_hub (id, format_version, network, keep_sessions, keep_files, wait_for_absent) VALUES (1, ?, ?, ?, ?, ?);

-- name: retain
UPDATE rpl_hub SET keep_sessions = ?, keep_files = ?, wait_for_absent = ?;

-- name: published
SELECT published FROM rpl_hub WHERE published IS NOT NULL;

-- name: publish
UPDATE rpl_hub SET published = ?;

-- name: forget_unfinished
DELETE FROM rpl_hub_nodes WHERE origin = ? AND last_contact IS NULL AND last_session = 0;

-- name: register
INSERT INTO rpl_hub_nodes (origin, name, slot, counters_climb, lane, standing, last_contact, listed_at)
VALUES (?, ?, ?, ?, ?, ?, ?, {now});

-- name: describe
UPDATE rpl_hub_nodes SET name = ?, counters_climb = ?, standing = 0 WHERE origin = ?;

-- name: supersede
UPDATE rpl_hub_nodes SET standing = 3, lane = NULL WHERE origin = ?;

-- name: stand
UPDATE rpl_hub_nodes SET standing = ? WHERE origin = ?;

-- name: advance
UPDATE rpl_hub_nodes SET last_session = ?, last_hash = ? WHERE origin = ? AND last_session < ?;

-- name: take_back
UPDATE rpl_hub_nodes SET last_session = ?, last_hash = ? WHERE origin = ?;

-- name: remove_line
DELETE FROM rpl_blob WHERE origin = ? AND session_number > ? AND holder > 0;

-- name: raise_floor
UPDATE rpl_hub_nodes SET pruned = ? WHERE origin = ? AND pruned < ?;

-- name: prune
-- A node removes its own uploads, and those of nodes that are no more.
DELETE FROM rpl_blob WHERE origin = ? AND session_number <= ?
  AND (holder = ? OR holder IN (SELECT origin FROM rpl_hub_nodes WHERE standing <> 0));

-- name: prune_letters
DELETE FROM rpl_blob WHERE origin < 0 AND holder IN (SELECT origin FROM rpl_hub_nodes WHERE standing <> 0);

-- name: prune_mail
DELETE FROM rpl_hub_mail WHERE sender IN (SELECT origin FROM rpl_hub_nodes WHERE standing <> 0)
  OR recipient IN (SELECT origin FROM rpl_hub_nodes WHERE standing <> 0);

-- name: heartbeat
UPDATE rpl_hub_nodes SET last_contact = {now}, report = ? WHERE origin = ?;

-- name: mail
SELECT id, sender, recipient, request, refusal, taker, taken_until FROM rpl_hub_mail WHERE recipient IN (0, ?) OR sender = ?;

-- name: post
INSERT INTO rpl_hub_mail (id, sender, recipient, request, refusal) VALUES (?, ?, ?, ?, ?);

-- name: take
UPDATE rpl_hub_mail SET taker = ?, taken_until = ? WHERE id = ? AND (taker IS NULL OR taker = ? OR taken_until < {now});

-- name: taker
SELECT taker FROM rpl_hub_mail WHERE id = ?;

-- name: withdraw
DELETE FROM rpl_hub_mail WHERE id IN ({ids});
