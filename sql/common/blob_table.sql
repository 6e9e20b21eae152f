-- name: rpl_blob
-- Sessions, part by part. `holder` is the origin on a hub, and 0 for what a node retains, so one database can be both.
-- Under -1 are the tails of very large held rows and conflicts.
CREATE TABLE rpl_blob (
  holder BIGINT NOT NULL,
  origin BIGINT NOT NULL,
  session_number BIGINT NOT NULL,
  part INTEGER NOT NULL,
  data {bytes} NOT NULL,
  PRIMARY KEY (holder, origin, session_number, part)
){options}{blobs_as_they_are};
