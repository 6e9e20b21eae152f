-- name: rpl_blob
-- Sessions and letters, part by part. On a hub `holder` is the node that uploaded the part. On a node it is 0 or less,
-- as crates/exchange/src/shelf.rs lists, so one database can be both. `tag` is the start of the part's hash, which keeps
-- apart what two copies of one node upload. A header's is 0, so that only one of them can finish a session.
CREATE TABLE rpl_blob (
  origin BIGINT NOT NULL,
  session_number BIGINT NOT NULL,
  part INTEGER NOT NULL,
  holder BIGINT NOT NULL,
  tag BIGINT NOT NULL,
  data {bytes} NOT NULL,
  PRIMARY KEY (origin, session_number, part, holder, tag)
){options}{blobs_as_they_are};
