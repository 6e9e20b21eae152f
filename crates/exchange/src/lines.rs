//! Two lines of sessions under one origin. A node that is restored along with its hub sees nothing amiss, and packs
//! sessions under numbers that its peers have applied others for.
//!
//! The line that was packed first stands, and whoever has it puts it on the hub. The restored node then finds that it has
//! lost sessions, and recovers as after any restore. A node that has applied the later line loads its tables anew.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use hubcap_engine::Transaction;
use hubcap_model::{Origin, SessionId};
use hubcap_session::Header;
use hubcap_session::codec::Hash;

use crate::hub::{self, Hub, Member, Roster};
use crate::node::{Head, Node, SQL, State};
use crate::shelf::{self, Shelf, Span};
use crate::{Existing, standing};

/// The first session at which two lines differ: ours, and the hub's.
type Parting = (Rc<Header>, Rc<Header>);

impl Node {
    /// Whether the hub's last session of `member` is another than the one that this node has under its number.
    pub(crate) fn differs_from(&mut self, member: &Member) -> Result<bool> {
        let (last, ours) =
            (SessionId { origin: member.origin, number: member.last_session }, self.heads.last_of(member.origin));
        let (known, hash) = (self.heads.hash_of(last.origin), member.last_hash.as_ref());
        if last.number > ours {
            let next = Shelf::Retained.header(&mut *self.db, SessionId { number: ours + 1, ..last })?;
            return Ok(known != Hash::default() && next.is_some_and(|next| next.header.predecessor != known));
        }
        if hash.is_none() || self.memo.floor.includes(last) {
            return Ok(false);
        }
        let known = if last.number == ours {
            Some(known)
        } else {
            Shelf::Retained.header(&mut *self.db, last)?.map(|sealed| sealed.hash)
        };
        Ok(known.is_some_and(|known| hash != Some(&hub::short(known))))
    }

    /// The last session of `origin` that both have, and where they part.
    pub(crate) fn compare_lines(&mut self, hub: &mut Hub, origin: Origin) -> Result<(u32, Option<Parting>)> {
        let spans = [Span::headers(origin, self.memo.floor.last_of(origin) + 1..=self.heads.last_of(origin))];
        let theirs: HashMap<_, _> = Shelf::Hub(origin)
            .opened(&mut *hub.db, &spans, &self.identity.keys)?
            .into_iter()
            .map(|sealed| (sealed.header.id, sealed))
            .collect();
        let mut shared = 0;
        for ours in Shelf::Retained.sealed(&mut *self.db, &spans)? {
            match theirs.get(&ours.header.id) {
                Some(theirs) if theirs.hash != ours.hash => {
                    return Ok((shared, Some((ours.header, Rc::clone(&theirs.header)))));
                }
                Some(_) => shared = ours.header.id.number,
                None => {}
            }
        }
        Ok((shared, None))
    }

    /// Goes through the origins whose last session on the hub this node has a number for. Says whether any had two lines.
    pub(crate) fn settle_lines(&mut self, hub: &mut Hub, roster: &mut Roster) -> Result<bool> {
        let heads = self.heads.seen();
        self.settle_lines_where(hub, roster, &|member| heads.last_of(member.origin) >= member.last_session)
    }

    /// The same for the others, whose next session has just been downloaded.
    pub(crate) fn settle_longer_lines(&mut self, hub: &mut Hub, roster: &mut Roster) -> Result<bool> {
        let (heads, ours) = (self.heads.seen(), self.identity.origin);
        self.settle_lines_where(hub, roster, &|member| {
            member.origin != ours && heads.last_of(member.origin) < member.last_session
        })
    }

    fn settle_lines_where(
        &mut self,
        hub: &mut Hub,
        roster: &mut Roster,
        test: &dyn Fn(&Member) -> bool,
    ) -> Result<bool> {
        let mut has_settled = false;
        for member in roster.members.iter_mut().filter(|member| test(member)) {
            let parting = if self.differs_from(member)? { self.compare_lines(hub, member.origin)?.1 } else { None };
            let Some((ours, theirs)) = parting else { continue };
            let (origin, common, is_own) = (member.origin, ours.id.number - 1, member.origin == self.identity.origin);
            // What this node has packed and never sent is nobody else's line.
            let stands = ours.packed_at < theirs.packed_at && !(is_own && common >= self.last_uploaded()?);
            if stands {
                (member.last_session, member.last_hash) = (common, (common > 0).then(|| hub::short(ours.predecessor)));
                hub.db.transact(Transaction::Write, |db| {
                    db.query(hub::SQL.get("remove_line"), &[origin.into(), common.into()])?;
                    hub::run(db, "take_back", &[common.into(), member.last_hash.clone().into(), origin.into()])
                })?;
                Shelf::Retained
                    .remove(&mut *self.db, &[Span::whole(origin, self.heads.last_of(origin) + 1..=shelf::LAST)])?;
                self.news.push(format!("gave the hub back the sessions that {} has lost", member.name));
            } else if !is_own {
                self.leave_line(&ours)?;
            }
            has_settled |= stands || !is_own;
        }
        Ok(has_settled)
    }

    /// Forgets `first` and the sessions of its origin after it. Their changes come again from their node.
    fn leave_line(&mut self, first: &Header) -> Result<()> {
        let (origin, common, live, mut heads) =
            (first.id.origin, first.id.number - 1, self.tables_in(State::Live), self.heads.clone());
        heads.set(origin, Head { name: first.node.clone(), number: common, hash: first.predecessor });
        self.memo.amend(&mut *self.db, Transaction::Write, |db, memo| {
            heads.save(db, &self.heads)?;
            Shelf::Retained.remove(db, &[Span::whole(origin, common + 1..=shelf::LAST)])?;
            db.query(SQL.get("take_back_received"), &[origin.into(), common.into()])?;
            standing::adopt_again(db, &self.schema, memo, &live, Existing::Replace)
        })?;
        self.news.push(format!(
            "{} has taken back sessions that were applied here, so the tables are loaded anew",
            first.node
        ));
        self.reload()
    }
}
