-- Run this in the hub's database as an administrator. Then give the account a password, with ALTER USER, and unlock it.
CREATE USER {account} ACCOUNT LOCK;
{grants}
-- It can add and remove only its own node's uploads.
DELIMITER ;;
CREATE TRIGGER {rule}_add BEFORE INSERT ON rpl_blob FOR EACH ROW
IF LEFT(USER(), CHAR_LENGTH({account_name}) + 1) = CONCAT({account_name}, '@') AND NOT EXISTS (
  SELECT 1 FROM rpl_hub_nodes WHERE origin = NEW.holder AND origin > 0 AND LOWER(name) = LOWER({node})
) THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'this account is for another node';
END IF;;
CREATE TRIGGER {rule}_remove BEFORE DELETE ON rpl_blob FOR EACH ROW
IF LEFT(USER(), CHAR_LENGTH({account_name}) + 1) = CONCAT({account_name}, '@') AND NOT EXISTS (
  SELECT 1 FROM rpl_hub_nodes WHERE origin = OLD.holder AND origin > 0 AND LOWER(name) = LOWER({node})
) THEN SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'this account is for another node';
END IF;;
DELIMITER ;
