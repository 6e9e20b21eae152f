-- Each query but the last two returns a table's oid first. {relations} stands for the statement of that name.

-- name: relations
SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname <> 'information_schema' AND n.nspname !~ '^pg_'
  AND NOT EXISTS (SELECT FROM pg_depend d WHERE d.classid = 'pg_class'::regclass AND d.objid = c.oid AND d.deptype = 'e');

-- name: tables
SELECT c.oid::bigint, n.nspname, c.relname, c.relkind::text,
  CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid::bigint END,
  EXISTS (SELECT FROM pg_inherits i WHERE c.oid IN (i.inhrelid, i.inhparent)),
  EXISTS (SELECT FROM pg_constraint k WHERE k.conrelid = c.oid AND k.contype IN ('c', 'x')),
  c.relpersistence = 'u'
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid IN ({relations}) ORDER BY 2, 3;

-- name: columns
-- A domain is followed down to its base type. A column's sequence comes as its highest value, a space, and its name.
WITH RECURSIVE typed (attrelid, attnum, type, modifier, is_domain) AS (
  SELECT attrelid, attnum, atttypid, atttypmod, false FROM pg_attribute
  WHERE attnum > 0 AND NOT attisdropped AND attrelid IN ({relations})
  UNION ALL
  SELECT attrelid, attnum, t.typbasetype, t.typtypmod, true FROM typed JOIN pg_type t ON t.oid = type AND t.typtype = 'd'
)
SELECT a.attrelid::bigint, a.attname, t.typname, modifier, format_type(type, modifier), format_type(type, -1),
  a.attnotnull, a.attgenerated <> '',
  (SELECT min(format('%s %s', CASE WHEN seqincrement > 0 THEN seqmax ELSE 0 END, seqrelid::regclass)) FROM pg_sequence WHERE seqrelid IN (
    SELECT objid FROM pg_depend WHERE a.attidentity <> '' AND refclassid = 'pg_class'::regclass AND refobjid = a.attrelid AND refobjsubid = a.attnum
    UNION ALL SELECT refobjid FROM pg_depend WHERE classid = 'pg_attrdef'::regclass AND objid = d.oid)),
  pg_get_expr(d.adbin, d.adrelid), is_domain,
  CASE WHEN t.typtype = 'e' THEN
    (SELECT string_agg(encode(convert_to(enumlabel, 'UTF8'), 'hex'), ',' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = type) END,
  (SELECT collname FROM pg_collation WHERE oid = a.attcollation AND oid <> t.typcollation),
  a.attnum
FROM typed JOIN pg_attribute a USING (attrelid, attnum) JOIN pg_type t ON t.oid = type AND t.typtype <> 'd'
LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
ORDER BY a.attrelid, a.attnum;

-- name: indexes
SELECT i.indrelid::bigint, c.relname, i.indisunique, i.indisprimary,
  i.indpred IS NOT NULL OR i.indexprs IS NOT NULL OR NOT i.indisvalid OR m.amname <> 'btree',
  a.attname, i.indoption[place - 1] & 1 = 1
FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid JOIN pg_am m ON m.oid = c.relam
CROSS JOIN unnest(i.indkey) WITH ORDINALITY part (attnum, place)
LEFT JOIN pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = part.attnum
WHERE place <= i.indnkeyatts AND i.indrelid IN ({relations}) ORDER BY 1, 2, place;

-- name: foreign_keys
SELECT k.conrelid::bigint, k.conname, k.confrelid::bigint, ours.attname, theirs.attname,
  k.confdeltype::text, k.confupdtype::text, k.condeferred
FROM pg_constraint k CROSS JOIN unnest(k.conkey, k.confkey) WITH ORDINALITY pair (ours, theirs, place)
JOIN pg_attribute ours ON ours.attrelid = k.conrelid AND ours.attnum = pair.ours
JOIN pg_attribute theirs ON theirs.attrelid = k.confrelid AND theirs.attnum = pair.theirs
WHERE k.contype = 'f' AND k.conparentid = 0 ORDER BY 1, 2, place;

-- name: triggers
SELECT t.tgrelid::bigint, t.tgname, t.tgtype, p.prosrc FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
WHERE NOT t.tgisinternal AND t.tgparentid = 0 AND t.tgenabled IN ('O', 'A') ORDER BY 1, 2;

-- name: functions
SELECT proname FROM pg_proc WHERE proname LIKE 'rpl\_%' AND pronamespace = to_regnamespace(quote_ident(current_schema()));

-- name: schema
SELECT coalesce(current_schema(), 'public');
