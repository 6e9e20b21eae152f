-- name: settings
-- A backlog must not fail for good on a role's time limits, nor a dead link keep its locks for hours.
SET bytea_output = 'hex'; SET standard_conforming_strings = on; SET lock_timeout = '2s'; SET jit = off;
SET client_min_messages = 'error'; SET statement_timeout = 0; SET idle_in_transaction_session_timeout = 0;
SET tcp_keepalives_idle = 60; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 6; SET tcp_user_timeout = 120000;

-- name: node_settings
-- Values travel as text, so nothing about that text may depend on the server's or the role's settings.
-- With row_security off, a policy that would hide rows is an error and not a silent loss.
SET DateStyle = 'ISO, YMD'; SET IntervalStyle = 'postgres'; SET TimeZone = 'UTC'; SET extra_float_digits = 3;
SET lc_monetary = 'C'; SET xmloption = 'content'; SET row_security = off;

-- name: hub_settings
-- A hub's policies keep each node to its own uploads.
SET row_security = on;

-- name: lock
SELECT pg_try_advisory_lock(1752523363, hashtext(current_schema()));

-- name: has_table
SELECT 1 FROM pg_class WHERE relname = ? AND relnamespace = to_regnamespace(quote_ident(current_schema()));

-- name: begin_apply
-- Our wait is shorter than the server's deadlock_timeout, so that we are the one who backs off.
-- The application's triggers get the time zone that they expect.
SET LOCAL hubcap.applying = 'on'; SET LOCAL lock_timeout = '100ms'; SET LOCAL TimeZone TO DEFAULT;

-- name: deferred_constraints
SELECT DISTINCT format('%s.%I', connamespace::regnamespace, conname) FROM pg_constraint
WHERE condeferred AND contype <> 't' AND has_schema_privilege(connamespace, 'USAGE');

-- name: end_apply
SET CONSTRAINTS ALL IMMEDIATE; SET LOCAL hubcap.applying = 'off'; SET LOCAL lock_timeout = '2s';

-- name: missing_rights
SELECT format('GRANT CREATE ON SCHEMA %I TO %I', coalesce(current_schema(), 'public'), current_user)
WHERE current_schema() IS NULL OR NOT has_schema_privilege(current_schema(), 'CREATE');

-- name: missing_table_rights
WITH t AS (SELECT c.oid, n.oid AS namespace, n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
           WHERE n.nspname = ? AND c.relname = ?)
SELECT format('GRANT USAGE ON SCHEMA %I TO %I', nspname, current_user) FROM t WHERE NOT has_schema_privilege(namespace, 'USAGE')
UNION ALL
SELECT format('GRANT %s ON %I.%I TO %I', string_agg(wanted, ', '), nspname, relname, current_user)
FROM t, unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRIGGER']) wanted
WHERE NOT has_table_privilege(t.oid, wanted) GROUP BY nspname, relname
UNION ALL
SELECT format('ALTER ROLE %I BYPASSRLS', current_user) FROM t WHERE row_security_active(t.oid);

-- name: type_exists
SELECT 1 WHERE to_regtype(?) IS NOT NULL;

-- name: missing_sequence_rights
SELECT format('GRANT SELECT, UPDATE ON SEQUENCE %s TO %I', s.oid::regclass, current_user) FROM (SELECT to_regclass(?) AS oid) s
WHERE NOT (has_sequence_privilege(s.oid, 'SELECT') AND has_sequence_privilege(s.oid, 'UPDATE'));

-- name: next_id
SELECT {nth}, last_value + is_called::int FROM {sequence};

-- name: set_next_id
SELECT setval(?::regclass, ?, false);

-- name: begin_read_only
BEGIN READ ONLY; SET LOCAL statement_timeout = {millis}; SET LOCAL TimeZone TO DEFAULT; SET LOCAL row_security = on;

-- name: declare
-- A cursor takes parameters and still gives text, and it takes nothing but a query.
DECLARE rpl_result NO SCROLL CURSOR FOR {query};
