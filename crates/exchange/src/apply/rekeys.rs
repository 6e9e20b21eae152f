//! Applies a changed key as an UPDATE, so that the row keeps its local columns and cascades work.
//!
//! To the merge, a rekey is a delete and an insert. This only moves the row beforehand, where that is safe; the insert
//! then overwrites it. A row that is not moved is inserted and deleted like any other.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use hubcap_capture::log::Entry;
use hubcap_engine::{Lock, Verb, Write};
use hubcap_model::{Key, Value};
use hubcap_session::Op;
use itertools::Itertools;

use super::Applying;
use super::swaps::placeholders;
use crate::rows::{self, Rows};
use crate::schema::Link;
use crate::timeline::Recorded;

struct Move<'a> {
    from: Key,
    to: Key,
    /// The children that follow it, and whether each is a stray: one that the origin did not know, whose move is
    /// therefore an edit of this node's.
    followers: Vec<(&'a Link, Key, bool)>,
}

impl<'a> Applying<'a> {
    pub(super) fn move_rows(&mut self, table: usize) -> Result<()> {
        let rekeys = self.incoming[table].only(|_, blob| blob.rekeys > 0);
        if rekeys.is_empty() || self.sessions.len() > 1 || self.fetched.is_some() {
            return Ok(());
        }
        let (mut stream, mut moves) = (rekeys.stream(), Vec::new());
        while let Some(chunk) = stream.next_chunk(&self.reader, self.db)? {
            let changes = chunk.into_iter().map(|recorded| recorded.change);
            moves.extend(
                changes
                    .filter_map(|change| Some(Move { from: *change.old_key?, to: change.key, followers: Vec::new() })),
            );
        }
        let keys = moves.iter().flat_map(|next| [next.from.clone(), next.to.clone()]).sorted().dedup().collect_vec();
        let keys = keys.iter().collect_vec();
        let place = |key: &Key| keys.binary_search(&key).unwrap_or_default();
        let (mut rows, busy) = self.read_rows(table, &keys, Lock::Delete)?;
        let incoming = self.reader.find(self.db, &self.incoming[table], &keys)?;
        let nearby = self.reader.find(self.db, &self.nearby[table], &keys)?;
        let is_free = |key: &Key| {
            let at = place(key);
            let Some(Recorded { session, change }) = incoming[at].first() else { return false };
            let is_contested =
                nearby[at].iter().any(|rival| rival.change.op != Op::Update && !session.has_seen(rival.session.id));
            let is_known = self.pending[table].contains_key(key) || !self.ledger.waiting.at(table, key).is_empty();
            let is_plain = change.op != Op::Update
                && change.birth.is_none()
                && !(change.dangling && self.db.capabilities().enforces_foreign_keys);
            is_plain
                && !is_contested
                && !is_known
                && !busy.contains(&at)
                && self.schema.tables[table].key_misfit(key).is_none()
        };
        moves.retain(|next| {
            is_free(&next.from) && is_free(&next.to) && incoming[place(&next.from)][0].change.op != Op::Insert
        });
        // A cascade from the parent has moved these already.
        let cascaded = moves.extract_if(.., |next| !rows.has(place(&next.from)));
        self.moved[table].extend(cascaded.filter(|next| rows.has(place(&next.to))).map(|next| next.to));
        let left_behind: HashSet<_> = keys
            .iter()
            .zip(&incoming)
            .filter(|(_, found)| found.first().is_some_and(|found| found.change.dangling))
            .map(|(key, _)| *key)
            .collect();
        let moves = self.find_followers(table, moves, &left_behind)?;

        for next in moves.iter().filter(|next| !nearby[place(&next.from)].is_empty()) {
            self.vacated[table].extend(rows.get_mut(place(&next.from)).map(|row| (next.from.clone(), row.to_vec())));
        }
        let mut by_target: HashMap<_, _> = moves.iter().map(|next| (&next.to, next)).collect();
        // A move into a free key frees another, along a chain.
        for first in moves.iter().filter(|next| !rows.has(place(&next.to))) {
            self.move_chain(table, &first.to, &mut by_target)?;
        }
        // What is left of the chains are rings, or ends at a row that stays.
        for first in &moves {
            let mut before = std::iter::successors(by_target.get(&first.from), |next| by_target.get(&next.from))
                .take(by_target.len());
            if by_target.contains_key(&first.to) && before.any(|next| next.from == first.to) {
                self.move_ring(table, first, &mut by_target)?;
            }
        }
        Ok(())
    }

    /// Leaves out the moves whose children cannot follow. The delete then waits for them, or revives the old row.
    fn find_followers(
        &mut self,
        table: usize,
        mut moves: Vec<Move<'a>>,
        left_behind: &HashSet<&Key>,
    ) -> Result<Vec<Move<'a>>> {
        let schema = self.schema;
        let mut stuck = HashSet::new();
        // Under a collation the new key may equal the old one, and the children then refer to it as they are.
        let (parent, targets) = (&schema.tables[table], moves.iter().map(|next| &next.to).collect_vec());
        let occupants = rows::matching(self.db, &parent.table, &parent.key, &targets, &parent.key)?;
        let is_respelled = moves.iter().zip(occupants).map(|(next, keys)| keys.contains(&next.from)).collect_vec();
        for link in schema.children_of(table).filter(|link| link.refers_to_key) {
            let child = &schema.tables[link.child];
            let fields =
                link.positions.iter().filter_map(|position| position.checked_sub(child.key.len())).collect_vec();
            let parents = moves.iter().map(|next| &next.from).collect_vec();
            let found = rows::matching(self.db, &child.table, &link.columns, &parents, &child.key)?;
            let children =
                found.into_iter().enumerate().flat_map(|(at, keys)| keys.into_iter().map(move |key| (key, at)));
            let children = children
                .filter(|(_, at)| {
                    !left_behind.contains(&moves[*at].from) && (link.cascades_updates || !is_respelled[*at])
                })
                .sorted()
                .collect_vec();
            let keys = children.iter().map(|(key, _)| key).collect_vec();
            let incoming = self.reader.find(self.db, &self.incoming[link.child], &keys)?;
            let nearby = self.reader.find(self.db, &self.nearby[link.child], &keys)?;
            let repoints = |recorded: &Recorded| {
                recorded.change.op != Op::Update || fields.iter().any(|field| recorded.change.cell(*field).is_some())
            };
            for (((key, at), incoming), nearby) in children.into_iter().zip(incoming).zip(nearby) {
                let is_followed = incoming.iter().any(|ours| {
                    repoints(ours)
                        && nearby.iter().all(|rival| !repoints(rival) || ours.session.has_seen(rival.session.id))
                });
                let is_stray = !is_followed || self.pending[link.child].contains_key(&key);
                let is_in_key = fields.len() < link.positions.len() || link.child == table;
                if !link.cascades_updates
                    || (is_stray && is_in_key)
                    || !self.ledger.waiting.at(link.child, &key).is_empty()
                {
                    stuck.insert(at);
                } else if !is_in_key && (is_stray || !self.db.capabilities().enforces_foreign_keys) {
                    moves[at].followers.push((link, key, is_stray));
                }
            }
        }
        Ok(moves.into_iter().enumerate().filter(|(at, _)| !stuck.contains(at)).map(|(_, next)| next).collect())
    }

    /// Returns the key that is free in the end.
    fn move_chain<'m>(
        &mut self,
        table: usize,
        mut free: &'m Key,
        by_target: &mut HashMap<&'m Key, &'m Move<'a>>,
    ) -> Result<&'m Key> {
        while let Some(next) = by_target.remove(free) {
            if !self.set(table, &next.from, &self.schema.tables[table].key, &next.to)? {
                break;
            }
            self.arrive(table, next)?;
            free = &next.from;
        }
        Ok(free)
    }

    /// One row steps aside under a key that nobody has, and comes back once the others have moved.
    fn move_ring<'m>(
        &mut self,
        table: usize,
        first: &'m Move<'a>,
        by_target: &mut HashMap<&'m Key, &'m Move<'a>>,
    ) -> Result<()> {
        let replicated = &self.schema.tables[table];
        by_target.remove(&first.to);
        let last = replicated.key.len() - 1;
        for value in placeholders(&replicated.table.columns[replicated.key[last]], 0)
            .into_iter()
            .filter(|value| !value.is_null())
        {
            let aside: Key = first.from[..last].iter().cloned().chain([value]).collect();
            if !Rows::keys_only(self.db, replicated, &[&aside])?.has(0)
                && self.set(table, &first.from, &replicated.key, &aside)?
            {
                let free = self.move_chain(table, &first.from, by_target)?;
                anyhow::ensure!(
                    self.set(table, &aside, &replicated.key, free)?,
                    "table {} refuses the key {free} back",
                    replicated.name()
                );
                return if *free == first.to { self.arrive(table, first) } else { Ok(()) };
            }
        }
        Ok(())
    }

    fn arrive(&mut self, table: usize, next: &Move<'a>) -> Result<()> {
        self.moved[table].insert(next.to.clone());
        for (link, key, is_stray) in &next.followers {
            let (child, log) = (&self.schema.tables[link.child], &self.schema.logs[link.child]);
            let fields = link.positions.iter().map(|position| position - child.key.len()).collect_vec();
            if self.set(link.child, key, &link.columns, &next.to)? && *is_stray {
                self.ledger.entries[link.child].push(log.entry(Entry::Update, self.now, key, &fields));
            }
        }
        Ok(())
    }

    /// Updates one row, and says whether the engine took it.
    pub(super) fn set(&mut self, table: usize, key: &Key, columns: &[usize], values: &[Value]) -> Result<bool> {
        let replicated = &self.schema.tables[table];
        let values = key.iter().chain(values).collect_vec();
        let write = Write::to(replicated, Verb::Update, columns, &values);
        let is_poisoned = self.poisoned.contains_key(&(table, key.clone()));
        Ok(!is_poisoned && self.attempt(&[write], Some(1), true, |_| (table, key))?.is_none())
    }
}
