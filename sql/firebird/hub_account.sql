-- Run this in the hub's database as its owner, once CREATE USER has made the account with its password.
{grants}
-- It can add and remove only its own node's uploads.
CREATE OR ALTER EXCEPTION rpl_other_node 'this account is for another node';
SET TERM ^;
CREATE TRIGGER {rule} FOR rpl_blob BEFORE INSERT OR DELETE AS
BEGIN
  IF (CURRENT_USER = {account_name} AND NOT EXISTS (
    SELECT 1 FROM rpl_hub_nodes WHERE origin = COALESCE(NEW.holder, OLD.holder) AND origin > 0 AND LOWER(name) = LOWER({node})
  )) THEN EXCEPTION rpl_other_node;
END^
SET TERM ;^
GRANT USAGE ON EXCEPTION rpl_other_node TO TRIGGER {rule};
COMMIT;
