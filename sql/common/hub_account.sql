GRANT SELECT, UPDATE (published) ON rpl_hub TO {account};
GRANT SELECT, INSERT,
  UPDATE (counters_climb, lane, standing, last_session, last_hash, pruned, changed_at, last_contact, began_at, report, report_hash,
    last_error, failed_at)
  ON rpl_hub_nodes TO {account};
GRANT SELECT, INSERT, UPDATE, DELETE ON rpl_hub_mail TO {account};
GRANT SELECT, INSERT, DELETE ON rpl_hub_traffic TO {account};
GRANT SELECT, INSERT, DELETE ON rpl_blob TO {account};
