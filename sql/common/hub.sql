-- name: roster
-- All that an idle sync reads: the asker, the nodes that have changed since a time, and a row for the network, which has
-- -1 for its standing. Its sum shows whether a copy of the list that was brought up to date is right.
SELECT origin, name, slot, counters_climb, lane, standing, last_session, last_hash, pruned, changed_at, last_contact
FROM rpl_hub_nodes WHERE origin = ? OR changed_at >= ?
UNION ALL
SELECT network, NULL, format_version, (SELECT COUNT(*) FROM rpl_hub_mail WHERE recipient IN (0, ?)),
  (SELECT CAST(SUM(slot + standing + last_session + pruned + CASE WHEN last_contact IS NULL THEN 1 ELSE 2 END) AS {whole})
   FROM rpl_hub_nodes),
  -1, keep_sessions, (SELECT report_hash FROM rpl_hub_nodes WHERE origin = ?), keep_files, wait_for_absent, {now}
FROM rpl_hub;

-- name: reports
SELECT origin, report, began_at FROM rpl_hub_nodes WHERE report IS NOT NULL;

-- name: last_errors
SELECT origin, last_error, failed_at FROM rpl_hub_nodes WHERE last_error IS NOT NULL;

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
INSERT INTO rpl_hub_nodes (origin, name, slot, counters_climb, lane, standing, last_contact, changed_at)
VALUES (?, ?, ?, ?, ?, ?, ?, {now});

-- name: describe
UPDATE rpl_hub_nodes SET counters_climb = ?, standing = 0, changed_at = {now} WHERE origin = ?;

-- name: rename
UPDATE rpl_hub_nodes SET name = ?, changed_at = {now} WHERE origin = ?;

-- name: supersede
UPDATE rpl_hub_nodes SET standing = 3, lane = NULL, changed_at = {now} WHERE origin = ?;

-- name: stand
UPDATE rpl_hub_nodes SET standing = ?, changed_at = {now} WHERE origin = ?;

-- name: advance
UPDATE rpl_hub_nodes SET last_session = ?, last_hash = ?, changed_at = {now} WHERE origin = ? AND last_session < ?;

-- name: take_back
UPDATE rpl_hub_nodes SET last_session = ?, last_hash = ?, changed_at = {now} WHERE origin = ?;

-- name: remove_line
DELETE FROM rpl_blob WHERE origin = ? AND session_number > ? AND holder > 0;

-- name: raise_floor
UPDATE rpl_hub_nodes SET pruned = ?, changed_at = {now} WHERE origin = ? AND pruned < ?;

-- name: prune_letters
DELETE FROM rpl_blob WHERE origin < 0 AND holder IN (SELECT origin FROM rpl_hub_nodes WHERE standing <> 0);

-- name: prune_mail
DELETE FROM rpl_hub_mail WHERE sender IN (SELECT origin FROM rpl_hub_nodes WHERE standing <> 0)
  OR recipient IN (SELECT origin FROM rpl_hub_nodes WHERE standing <> 0);

-- name: heartbeat
UPDATE rpl_hub_nodes SET last_contact = {now}, began_at = ?, report = ?, report_hash = ? WHERE origin = ?;

-- name: heartbeat_alone
UPDATE rpl_hub_nodes SET last_contact = {now}, began_at = ? WHERE origin = ?;

-- name: mail
SELECT id, sender, recipient, request, refusal, taker, taken_until, body FROM rpl_hub_mail WHERE recipient IN (0, ?) OR sender = ?;

-- name: post
INSERT INTO rpl_hub_mail (id, sender, recipient, request, refusal, body) VALUES (?, ?, ?, ?, ?, ?);

-- name: take
UPDATE rpl_hub_mail SET taker = ?, taken_until = ? WHERE id = ? AND (taker IS NULL OR taker = ? OR taken_until < {now});

-- name: taker
SELECT taker FROM rpl_hub_mail WHERE id = ?;

-- name: withdraw
DELETE FROM rpl_hub_mail WHERE id IN ({ids});

-- name: standing_images
SELECT id FROM rpl_hub_mail WHERE recipient = -1;

-- name: glance
-- Changes when there is something for a node to do.
SELECT (SELECT CAST(SUM(last_session) AS {whole}) FROM rpl_hub_nodes WHERE origin <> ?), COUNT(*), MIN(id), MAX(id)
FROM rpl_hub_mail WHERE recipient IN (0, ?);

-- name: fail
UPDATE rpl_hub_nodes SET last_error = ?, failed_at = ? WHERE origin = ?;

-- name: peers_heard_at
SELECT MIN(last_contact) FROM rpl_hub_nodes WHERE standing = 0 AND last_session > 0 AND origin <> ?;

-- name: traffic
SELECT origin, began_at, sent, received, lag_minutes, caught_up_at FROM rpl_hub_traffic ORDER BY origin, began_at;

-- name: add_traffic
INSERT INTO rpl_hub_traffic (origin, began_at, sent, received, lag_minutes, caught_up_at) VALUES (?, ?, ?, ?, ?, ?);

-- name: forget_traffic
DELETE FROM rpl_hub_traffic WHERE origin = ? AND (began_at < ? OR began_at = ?);

-- name: prune_traffic
DELETE FROM rpl_hub_traffic WHERE origin IN (SELECT origin FROM rpl_hub_nodes WHERE standing <> 0);
