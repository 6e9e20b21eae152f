-- Run this in the hub's database as an administrator, and then give the account a password.
CREATE ROLE {account} LOGIN;
{grants}
-- It can add and remove only its own node's uploads.
ALTER TABLE rpl_blob ENABLE ROW LEVEL SECURITY;
DROP POLICY IF EXISTS rpl_all ON rpl_blob;
CREATE POLICY rpl_all ON rpl_blob USING (true);
CREATE POLICY {rule}_read ON rpl_blob AS RESTRICTIVE FOR SELECT TO {account} USING (holder > 0);
CREATE POLICY {rule}_add ON rpl_blob AS RESTRICTIVE FOR INSERT TO {account}
  WITH CHECK (holder IN (SELECT origin FROM rpl_hub_nodes WHERE lower(name) = lower({node}) AND origin > 0));
CREATE POLICY {rule}_remove ON rpl_blob AS RESTRICTIVE FOR DELETE TO {account}
  USING (holder IN (SELECT origin FROM rpl_hub_nodes WHERE lower(name) = lower({node}) AND origin > 0));
