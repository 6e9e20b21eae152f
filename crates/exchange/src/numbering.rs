//! Gives each node auto-numbered ids of its own. docs/applications.md explains the three ways and their limits.
//!
//! - A counter that stays where it is put gets a **range** in a zone that all others keep out of.
//! - A counter that climbs above every id in its table gets a **lane**, if its server can count in strides: ids that
//!   leave a remainder of its own.
//! - Otherwise it leaps to a **block** of its own above every foreign id, before those rows are written. Once any node
//!   does that, lanes would cross its blocks, so nodes with a lane keep to blocks as well.

use std::rc::Rc;

use anyhow::{Context, Result};
use hubcap_engine::{Database, STRIDE};
use hubcap_model::{Key, Table};
use hubcap_session::Header;
use itertools::Itertools;

use crate::hub::Roster;
use crate::node::{Identity, Node, SQL};
use crate::rows;
use crate::schema::Schema;
use crate::timeline::{Reader, Timeline};

const RANGE: i64 = 1 << 23;
const RANGES: i64 = 32;
const ZONE: std::ops::Range<i64> = 1 << 28..(1 << 28) + RANGES * RANGE;

/// A lane leaves for the far side of the zone this early, so that it does not walk in between two syncs.
const ZONE_MARGIN: i64 = 1 << 24;

/// Blocks go round in turns of this many. The last of each turn goes round the nodes beyond the first fifteen.
const TURN: i64 = 16;
const LATE_SLOTS: i64 = 1024;

/// Syncs in a day, every 15 minutes, for saying how long ids will last.
const SYNCS_A_DAY: i64 = 96;

/// One auto-numbered column.
struct Counter<'a> {
    table: usize,
    definition: &'a Table,
    column: usize,
    /// The network's ids for this table have 32 bits.
    is_narrow: bool,
    /// The highest id that this node and the network's first can both hold.
    most: i64,
}

impl Counter<'_> {
    fn name(&self) -> String {
        format!("{}.{}", self.definition.name, self.definition.columns[self.column].name)
    }

    /// Its sequence or generator, which other columns may share.
    fn source(&self) -> Option<&String> {
        self.definition.columns[self.column].counter.as_ref()
    }

    fn block(&self) -> i64 {
        if self.is_narrow { 1 << 16 } else { 1 << 22 }
    }

    /// Beyond this no counter is moved: a clash is held and can be mended, but a full column stops the application.
    fn last_leap(&self) -> i64 {
        self.most / 8 * 7
    }
}

/// The auto-numbered columns that can be shared out, and a line for each that cannot.
fn counters<'a>(db: &dyn Database, schema: &'a Schema) -> (Vec<Counter<'a>>, Vec<String>) {
    let (mut counters, mut left) = (Vec::new(), Vec::new());
    // Several columns may draw from one sequence or generator, and then the narrowest says how far it can go.
    let all = schema.tables.iter().map(|replicated| &replicated.table).chain(&schema.catalogue.tables);
    let drawing =
        all.flat_map(|table| &table.columns).filter_map(|column| column.counter.as_ref().zip(column.highest_id()));
    let shared_limits = drawing.into_grouping_map().min();
    for (table, replicated) in schema.tables.iter().enumerate().filter(|(_, table)| !table.plan.scope.is_read_only) {
        let definition = &replicated.table;
        // A key that refers to another table takes its values from there.
        let is_numbered = |at: &usize| {
            definition.columns[*at].auto_numbered && definition.foreign_keys.iter().all(|key| !key.columns.contains(at))
        };
        for column in replicated.columns().filter(is_numbered) {
            let Some(ours) = definition.columns[column].highest_id() else { continue };
            let ours = definition.columns[column].counter.as_ref().map_or(ours, |name| shared_limits[name]);
            let network = replicated.plan.highest_id.filter(|_| column == replicated.key[0]);
            let most = network.filter(|_| !replicated.plan.has_wide_ids).map_or(ours, |network| network.min(ours));
            let counter =
                Counter { table, definition, column, is_narrow: network.unwrap_or(ours) <= u32::MAX.into(), most };
            if most < i32::MAX.into() {
                left.push(format!(
                    "{} is too narrow to share out and is left as it is; rows that get the same id are held",
                    counter.name()
                ));
            } else if db.capabilities().counters_climb && column != replicated.key[0] {
                left.push(format!("{} does not lead the key, so its numbering is left as it is", counter.name()));
            } else {
                counters.push(counter);
            }
        }
    }
    (counters, left)
}

/// As [`counters`], without those that hubcap may not move just now.
fn movable_counters<'a>(db: &mut dyn Database, schema: &'a Schema) -> (Vec<Counter<'a>>, Vec<String>) {
    let (mut counters, left) = counters(db, schema);
    counters.retain(|counter| db.sets_counter(counter.definition));
    (counters, left)
}

/// The lane that a new node should take, if it has use for one and its server can give it.
pub fn choose_lane(db: &mut dyn Database, schema: &Schema, roster: Option<&Roster>) -> Result<Option<u32>> {
    // A stride applies to every table, and would use up a tiny key in a few inserts.
    let mut numbered =
        schema.catalogue.tables.iter().flat_map(|table| &table.columns).filter(|column| column.auto_numbered);
    let has_tiny_key = numbered.any(|column| column.highest_id().is_some_and(|most| most < i32::MAX.into()));
    if has_tiny_key || !counters(db, schema).0.iter().any(|counter| counter.is_narrow) {
        return Ok(None);
    }
    let is_free =
        |lane: &u32| roster.iter().flat_map(|roster| &roster.members).all(|member| member.lane != Some(*lane));
    // A server that already counts in strides does so for another database, and keeps its lane.
    let lane = match db.stride()? {
        Some((1, _)) => (1..=STRIDE).find(is_free),
        Some((STRIDE, lane)) => Some(lane).filter(is_free),
        _ => None,
    };
    lane.map_or(Ok(()), |lane| db.check_stride(lane)).map(|()| lane)
}

/// The first id at or above `from` that leaves this node half a block of its own, outside the zone.
fn in_own_block(from: i64, block: i64, slot: i64) -> i64 {
    let (period, place) = match slot - (TURN - 1) {
        ..0 => (TURN, slot),
        late => (TURN * LATE_SLOTS, late % LATE_SLOTS * TURN + TURN - 1),
    };
    let start = (from / (period * block) * period + place).saturating_mul(block);
    let next = if from - start < block / 2 { from.max(start) } else { start.saturating_add(period * block) };
    if ZONE.contains(&next) { in_own_block(ZONE.end, block, slot) } else { next }
}

impl Identity {
    fn range(&self) -> Option<std::ops::Range<i64>> {
        let start = ZONE.start + i64::from(self.slot) * RANGE;
        Some(start..start + RANGE).filter(|_| start < ZONE.end)
    }
}

impl Node {
    /// Whether this node's ids may lie in blocks, which nodes with a lane must then respect.
    pub(crate) fn takes_blocks(&self) -> bool {
        let has_counters = || !counters(&*self.db, &self.schema).0.is_empty();
        let has_own_way = if self.db.capabilities().counters_climb {
            self.identity.lane.is_some()
        } else {
            self.identity.range().is_some()
        };
        !has_own_way && has_counters()
    }

    pub(crate) fn keep_to_blocks(&mut self) -> Result<()> {
        if self.identity.lane.is_some() && !std::mem::replace(&mut self.identity.keeps_to_blocks, true) {
            self.db.query(SQL.get("keep_to_blocks"), &[])?;
        }
        Ok(())
    }

    /// Moves each counter to ids of this node's own, clear of those that `incoming` brings. Says what it changed.
    pub(crate) fn arrange_ids(&mut self, incoming: &[&Header], is_first_time: bool) -> Result<Vec<String>> {
        let schema = Rc::clone(&self.schema);
        let (counters, mut notes) = movable_counters(&mut *self.db, &schema);
        if counters.is_empty() || self.identity.slot == Identity::NO_SLOT {
            return Ok(notes);
        }
        if incoming.iter().any(|session| session.takes_blocks) {
            self.keep_to_blocks()?;
        }
        let (db, identity) = (&mut *self.db, &self.identity);
        if let Some(lane) = identity.lane
            && db.stride()? != Some((STRIDE, lane))
        {
            notes.push(db.set_stride(lane)?);
        }
        let columns = counters.iter().map(|counter| (counter.definition, counter.column)).collect_vec();
        // A counter at the end of its range would stop the application, where a plain SQLite key goes on.
        let (roomy, full): (Vec<_>, Vec<_>) =
            counters.iter().zip(db.next_ids(&columns)?).partition(|(counter, next)| *next <= counter.last_leap());
        notes.extend(full.iter().map(|(counter, _)| {
            format!("{} has ids near the end of its range, so its numbering is left as it is", counter.name())
        }));
        notes.extend(
            db.make_counters(&roomy.iter().map(|(counter, _)| (counter.definition, counter.column)).collect_vec())?,
        );
        let mut foreign = vec![0; schema.tables.len()];
        for changes in incoming.iter().flat_map(|session| &session.tables) {
            if let (Some(table), Some(blob)) = (schema.table_named(&changes.layout.table), changes.blobs.last()) {
                foreign[table] = foreign[table].max(blob.last.first().and_then(|id| id.as_int()).unwrap_or(0));
            }
        }
        let mut wishes = Vec::new();
        for (counter, next) in roomy {
            let wanted = if db.capabilities().counters_climb {
                let from = next.max(foreign[counter.table].saturating_add(1));
                match identity.lane.filter(|_| counter.is_narrow && !identity.keeps_to_blocks && !is_first_time) {
                    Some(_) if (ZONE.start - ZONE_MARGIN..ZONE.end).contains(&from) => ZONE.end,
                    Some(_) => next,
                    None => in_own_block(from, counter.block(), identity.slot.into()),
                }
            } else {
                stay_put(db, counter, identity, next, foreign[counter.table])?
            };
            wishes.push((counter, next, wanted));
        }
        let shared = wishes
            .iter()
            .filter_map(|(counter, _, wanted)| Some((counter.source()?, *wanted)))
            .into_grouping_map()
            .max();
        let mut moved = Vec::new();
        for &(counter, next, wanted) in &wishes {
            let wanted = counter.source().map_or(wanted, |source| shared[source]);
            if wanted != next && wanted <= counter.last_leap() {
                let set = db.set_next_id(counter.definition, counter.column, wanted);
                set.with_context(|| format!("cannot move the counter of {} to this node's own ids", counter.name()))?;
                moved.push(format!("{} from {wanted}", counter.name()));
            }
        }
        notes.extend((!moved.is_empty()).then(|| format!("New ids here: {}", moved.join(", "))));
        Ok(notes)
    }

    /// A copy of this database has used this node's next ids until it got its own, and its first session brings those.
    pub(crate) fn skip_taken_ids(&mut self, incoming: &[Rc<Header>]) -> Result<()> {
        let firsts = incoming.iter().filter(|session| session.id.number == 1).cloned().collect_vec();
        if firsts.is_empty() || self.db.capabilities().counters_climb {
            return Ok(());
        }
        let (db, timelines) = (&mut *self.db, Timeline::of_each(&self.schema, &firsts)?);
        for counter in movable_counters(db, &self.schema)
            .0
            .iter()
            .filter(|counter| self.schema.tables[counter.table].key == [counter.column])
        {
            let next = db.next_ids(&[(counter.definition, counter.column)])?[0];
            let own = self
                .identity
                .range()
                .filter(|range| range.contains(&next))
                .map_or(next + counter.block() / 2, |range| range.end);
            let (from, to) = (Key::from(next), Key::from(own));
            let near = timelines[counter.table].only(|_, blob| blob.last >= from && blob.first < to);
            let (mut stream, mut last) = (near.stream(), None);
            while let Some(chunk) = stream.next_chunk(&Reader::lenient(), db)? {
                last = chunk
                    .iter()
                    .filter_map(|recorded| recorded.change.key.as_int())
                    .rfind(|id| (next..own).contains(id))
                    .or(last);
            }
            last.map_or(Ok(()), |last| db.set_next_id(counter.definition, counter.column, last + 1))?;
        }
        Ok(())
    }

    /// Takes `count` ids of this node's own for the key of `table`, none of which another node has. `foreign` is the
    /// highest that one has. Follows [`Node::arrange_ids`].
    pub(crate) fn take_ids(&mut self, table: usize, count: usize, foreign: i64) -> Result<Vec<i64>> {
        let replicated = &self.schema.tables[table];
        let (definition, column) = (&replicated.table, replicated.key[0]);
        let (db, is_numbered) = (&mut *self.db, definition.columns[column].auto_numbered);
        let mut first = if is_numbered { db.next_ids(&[(definition, column)])?[0] } else { 1 };
        let is_shared_out =
            counters(db, &self.schema).0.iter().any(|counter| (counter.table, counter.column) == (table, column));
        if db.capabilities().counters_climb || !is_shared_out {
            first = first
                .max(rows::highest(db, definition, column, 0..i64::MAX)?.unwrap_or(0).max(foreign).saturating_add(1));
        }
        let (step, lane) = self.identity.lane.map_or((1, 0), |lane| (i64::from(STRIDE), i64::from(lane)));
        first = first.saturating_add((lane - first).rem_euclid(step));
        let ids = (0..).map(|nth: i64| first.saturating_add(nth * step)).take(count).collect_vec();
        if let Some(last) = ids.last() {
            anyhow::ensure!(
                definition.columns[column].highest_id().is_some_and(|most| *last < most),
                "the key of {} has no room for {count} more ids; widen it",
                definition.name
            );
            if is_numbered {
                db.set_next_id(definition, column, last + 1)?;
            }
        }
        Ok(ids)
    }

    /// How long narrow ids last where several nodes leap over each other.
    pub(crate) fn id_lifetimes(&self, roster: &Roster) -> Vec<String> {
        let climbers = || roster.members.iter().filter(|member| member.is_active() && member.counters_climb);
        let (counters, _) = counters(&*self.db, &self.schema);
        let is_short = |counter: &&Counter<'_>| {
            counter.most <= u32::MAX.into()
                && climbers().count() > 1
                && (!counter.is_narrow || climbers().any(|member| member.lane.is_none()))
        };
        let short = counters.iter().filter(is_short).collect_vec();
        let turns_a_day = SYNCS_A_DAY * (i64::try_from(climbers().count()).unwrap_or(0) / 2).max(1);
        let days =
            short.iter().map(|counter| (counter.last_leap() - ZONE.end) / (counter.block() * TURN) / turns_a_day).min();
        let line = days.map(|days| {
            format!(
                "The 32-bit ids of {} may last only about {} day(s), if {} nodes that share them out in blocks all add rows and sync \
                 every 15 minutes. Widen them to BIGINT on every server, with the columns that refer to them, and run `hubcap install DB --wide-ids` on each node.",
                short.iter().map(|counter| counter.name()).join(", "),
                days.max(1),
                climbers().count()
            )
        });
        line.into_iter().collect()
    }

    /// A line for each counter that has used up half of its ids.
    pub(crate) fn id_warnings(&mut self) -> Result<Vec<String>> {
        let (counters, _) = counters(&*self.db, &self.schema);
        let nexts =
            self.db.next_ids(&counters.iter().map(|counter| (counter.definition, counter.column)).collect_vec())?;
        let worn = counters.iter().zip(nexts).filter(|(counter, next)| *next > counter.most / 2);
        let line = |(counter, next): (&Counter<'_>, i64)| {
            let percent = next / (counter.most / 100);
            format!(
                "{} has used {percent}% of its ids; widen it to BIGINT on every server, and run `hubcap install DB --wide-ids` on each node",
                counter.name()
            )
        };
        Ok(worn.map(line).collect())
    }

    /// A counter that stays put could run into the ids that other nodes have left here.
    pub(crate) fn release_ids(&mut self) -> Result<()> {
        let (counters, _) = movable_counters(&mut *self.db, &self.schema);
        for counter in &counters {
            let next = self.db.next_ids(&[(counter.definition, counter.column)])?[0];
            let highest = rows::highest(&mut *self.db, counter.definition, counter.column, 0..i64::MAX)?;
            if let Some(highest) = highest.filter(|highest| *highest >= next) {
                self.db.set_next_id(counter.definition, counter.column, highest + 1)?;
            }
        }
        Ok(())
    }
}

/// In the node's range while half of that is left, and then in its blocks.
fn stay_put(db: &mut dyn Database, counter: &Counter<'_>, identity: &Identity, next: i64, foreign: i64) -> Result<i64> {
    let in_block = |from| in_own_block(from, counter.block(), identity.slot.into());
    let roomy = identity.range().map(|range| range.start..range.start + RANGE / 2);
    if roomy.as_ref().is_some_and(|range| range.contains(&next)) || (next >= ZONE.end && in_block(next) == next) {
        return Ok(next);
    }
    let mut highest = |range| rows::highest(db, counter.definition, counter.column, range);
    if let Some((range, roomy)) =
        identity.range().zip(roomy).filter(|(range, _)| !range.contains(&next) && next < ZONE.end)
    {
        let first_free = highest(range)?.map_or(roomy.start, |highest| highest + 1);
        if roomy.contains(&first_free) {
            return Ok(first_free);
        }
    }
    Ok(in_block(highest(0..i64::MAX)?.unwrap_or(0).max(foreign).max(next).max(ZONE.end).saturating_add(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_slots_ever_share_a_block() {
        let (block, mut owners) = (1 << 16, std::collections::HashMap::new());
        for (slot, from) in (0..1039).cartesian_product([1, 70_000, ZONE.start - 1, ZONE.start + 5, 3 << 30]) {
            let next = in_own_block(from, block, slot);
            assert!(next >= from && next % block < block / 2 && !ZONE.contains(&next));
            assert_eq!(*owners.entry(next / block).or_insert(slot), slot);
        }
    }

    /// Twelve shops add 1,000 rows a day each for ten years. At worst every row in a lane moves all lanes a stride on.
    #[test]
    fn ranges_and_lanes_last_ten_years_in_32_bits() {
        let rows = 1000 * 3653;
        assert!(rows < RANGE / 2);
        assert!(ZONE.end + 12 * rows * i64::from(STRIDE) < i32::MAX.into());
    }
}
