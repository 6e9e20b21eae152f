//! Columns that begin to travel. The first node to have one publishes the values that it has; later ones ask a peer.

use anyhow::Result;
use hubcap_capture::Replicated;
use hubcap_engine::Database;
use hubcap_model::{Key, Millis};
use hubcap_session::Trail;
use itertools::Itertools;

use crate::memo::Care;
use crate::published::Published;
use crate::rows;

pub fn publish(
    db: &mut dyn Database,
    table: &Replicated,
    care: &mut Care,
    now: Millis,
    push: &mut dyn FnMut(Key, Trail) -> Result<()>,
) -> Result<()> {
    if care.new_fields.is_empty() {
        return Ok(());
    }
    let published = Published::read(db)?;
    let is_known = |name: &String| {
        published
            .get(table.name())
            .is_some_and(|known| known.position(name).is_some() || known.dropped.contains(&name.to_lowercase()))
    };
    let (known, first): (Vec<_>, Vec<_>) =
        std::mem::take(&mut care.new_fields).into_iter().unique().partition(is_known);
    care.gaps.extend(known);
    if table.only_receives() {
        return Ok(());
    }
    let fields = first.iter().filter_map(|name| table.field_named(name)).collect_vec();
    rows::for_each_filled(db, table, &fields, |key, filled| {
        // A counter's first value is no difference, and must not add to another node's.
        let mut trail =
            if filled.iter().any(|field| table.counters[*field]) { Trail::restated(now) } else { Trail::default() };
        filled.iter().for_each(|field| trail.edit(*field, now));
        push(key, trail)
    })
}
