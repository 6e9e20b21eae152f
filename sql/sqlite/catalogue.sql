-- name: has_table
SELECT 1 FROM sqlite_master WHERE type IN ('table', 'view') AND name = ? COLLATE NOCASE;

-- name: objects
SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql IS NOT NULL ORDER BY name;

-- name: tables
SELECT name, type, wr, strict FROM pragma_table_list
WHERE schema = 'main' AND name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY name;

-- name: columns
SELECT name, type, "notnull", dflt_value, pk, hidden FROM pragma_table_xinfo(?, 'main') ORDER BY cid;

-- name: indexes
SELECT i.name, i."unique", i.origin, i.partial, p.cid, p."desc", p.coll
FROM pragma_index_list(?, 'main') i, pragma_index_xinfo(i.name, 'main') p
WHERE p.key ORDER BY i.name, p.seqno;

-- name: foreign_keys
SELECT id, "table", "from", "to", on_delete, on_update FROM pragma_foreign_key_list(?, 'main') ORDER BY id DESC, seq;
