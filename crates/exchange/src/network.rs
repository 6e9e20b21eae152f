//! What is decided for the whole network, on its hub.

use anyhow::{Context, Result, bail};
use hubcap_capture::sql::{fill, literal, quote, swap_case};
use hubcap_capture::sql_text;
use hubcap_engine::{Address, Open};
use hubcap_model::{Dialect, Origin};
use hubcap_session::codec;
use itertools::Itertools;

use crate::hub::{self, Hub, Roster, Standing};
use crate::node::Identity;
use crate::pruning::Retention;

/// The hub itself, or the hub of a node.
fn hub_at(address: &Address) -> Result<(Hub, Roster)> {
    let mut db = address.open_hub(Open::Existing).with_context(|| address.to_string())?;
    let mut hub = match Identity::read(&mut *db)? {
        Some(identity) => Hub::open(&Address::parse(&identity.hub)?, Open::Existing)?,
        None => Hub { db, address: address.clone() },
    };
    let roster = hub.roster(Origin(0)).with_context(|| hub.context())?;
    Ok((hub, roster))
}

/// Takes a node off the network for good. What it has uploaded still reaches the others.
pub fn retire(address: &Address, name: &str) -> Result<String> {
    let (mut hub, roster) = hub_at(address)?;
    let named = roster.members.iter().filter(|member| member.name.to_lowercase() == name.trim().to_lowercase());
    // Of two live copies, the one that has been quiet longer.
    let active = named.clone().filter(|member| member.is_active()).min_by_key(|member| member.last_contact);
    let Some(member) = active.or(named.max_by_key(|member| member.slot)) else {
        let names = roster.members.iter().filter(|member| member.is_active()).map(|member| &member.name).join(", ");
        bail!("the network has no node {name}; it has {names}");
    };
    hub.set_standing(member.origin, Standing::Retired)?;
    roster.floor().iter().try_for_each(|pruned| hub.prune(pruned, member.origin))?;
    Ok(member.name.clone())
}

/// Stores what `edit` makes of the network's retention, and returns that.
pub fn retention(address: &Address, edit: impl FnOnce(&mut Retention)) -> Result<Retention> {
    let (mut hub, roster) = hub_at(address)?;
    let mut retention = roster.retention;
    edit(&mut retention);
    if retention != roster.retention {
        hub.db.query(hub::SQL.get("retain"), &retention.values())?;
    }
    Ok(retention)
}

/// A script for the hub's owner.
pub fn grants(address: &Address, node: &str, account: &str) -> Result<String> {
    let ((hub, _), node) = (hub_at(address)?, Identity::checked_name(node)?);
    let (dialect, template) = (
        hub.db.dialect(),
        hub.db.hub_account().context("a SQLite hub has no accounts; whoever can write its file can do anything")?,
    );
    let most = match dialect {
        Dialect::Firebird => 31,
        Dialect::Mysql => 32,
        _ => 63,
    };
    anyhow::ensure!(
        account.len() <= most,
        "an account's name has at most {most} bytes here; pass a shorter one with --account"
    );
    let values = [
        ("grants", fill(sql_text!("common/hub_account.sql").trim_end(), &[("account", &quote(dialect, account))])),
        ("account", quote(dialect, account)),
        (
            "account_name",
            literal(
                dialect,
                &if dialect == Dialect::Firebird { swap_case(account) } else { account.to_owned() }.into(),
            ),
        ),
        ("node", literal(dialect, &node.into())),
        ("rule", format!("rpl_own_{}", codec::short_id(&account))),
    ];
    Ok(fill(template, &values.each_ref().map(|(name, value)| (*name, value.as_str()))))
}
