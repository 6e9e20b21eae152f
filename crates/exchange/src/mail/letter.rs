//! What nodes ask of each other, and what they answer. A letter has the form of a session, so that it travels as one
//! does, but it is for one reader and is in nobody's history.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};
use hubcap_engine::Database;
use hubcap_model::{Column, Key, Origin, Seen, SessionId};
use hubcap_session::codec::{self, Hash};
use hubcap_session::{Conflict, Header, SessionKind};
use serde::{Deserialize, Serialize};

use crate::compare::digests::{Bounds, Digest};
use crate::held::{Held, WaitKind};
use crate::hub::Member;
use crate::node::{Heads, Identity};
use crate::pack::{AtRest, SessionBuilder};
use crate::pruning::Retention;
use crate::published::Published;
use crate::shelf::Shelf;

#[derive(Serialize, Deserialize)]
pub enum Letter {
    Request(Request),
    /// The letter's rows are those in the `listed` ranges.
    Answer(Vec<Reply>),
    /// The letter's rows are whole tables.
    Image(Image),
    /// The letter's rows are those that were asked for, and their dependants. Some of them are held there.
    Fetched(Vec<Held>),
    /// The result of a query: its columns, and the parts that each piece of its rows is in.
    Result(Vec<String>, Vec<Range<u32>>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    Verify,
    /// To find the asker's changes that went unlogged.
    Unlogged,
    /// To get the values of columns that are new to the asker.
    Fill,
    /// To get an image.
    Load,
    /// To get rows that have moved into a filter.
    Fetch,
    /// To find the rows that a filtered node should have and has not.
    Gather,
}

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub purpose: Purpose,
    /// No node is sure of these tables, so one that is not may answer.
    pub insists: bool,
    /// No other node has all the rows, so one with a filter is to answer for its own.
    pub takes_part: bool,
    /// The answer is to list rows, however many.
    pub is_final: bool,
    pub tables: Vec<Survey>,
}

#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub table: String,
    /// In the order in which they are hashed.
    pub fields: Vec<String>,
    pub digests: Vec<Digest>,
    /// The rows to fetch.
    pub keys: Vec<Key>,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    /// The fields that both nodes have, and narrower digests of the ranges that differ and are not listed.
    pub survey: Survey,
    /// The answerer's columns for the key and those fields.
    pub columns: Vec<Column>,
    pub listed: Vec<Bounds>,
    pub is_unsure: bool,
    /// The answerer is not meant to have all the rows.
    pub is_partial: bool,
    /// The keys that have held steps there, each with what they wait for.
    pub held: Vec<(Key, WaitKind)>,
}

/// What goes with the rows to make them a node's state.
#[derive(Serialize, Deserialize)]
pub struct Image {
    pub provider: Origin,
    pub held: Vec<Held>,
    pub conflicts: Vec<Conflict>,
    /// Parts of retained sessions, each with the letter's parts that have it.
    pub enclosures: Vec<((SessionId, u32), Range<u32>)>,
    pub invitation: Option<Box<Invitation>>,
}

/// What a new node would otherwise learn from the hub.
#[derive(Serialize, Deserialize)]
pub struct Invitation {
    pub member: Member,
    pub hub: String,
    pub floor: Seen,
    pub members: Vec<Member>,
    pub retention: Retention,
    pub published: Published,
}

pub fn place(letter: Origin) -> SessionId {
    SessionId { origin: letter, number: 1 }
}

impl Letter {
    pub fn draw_id() -> Origin {
        Origin(rand::random_range(i64::MIN + 1..0))
    }

    pub fn start(identity: &Identity, heads: &Heads) -> Header {
        let (network, node) = (identity.network, identity.name.clone());
        Header {
            network,
            node,
            id: place(Self::draw_id()),
            kind: SessionKind::Letter,
            seen: heads.seen(),
            secret: identity.keys.draw_secret(),
            ..Header::default()
        }
    }

    /// An answer has this for its predecessor, so that the hub cannot pass it off as the answer to another request.
    pub fn mark_of(request: Origin) -> Hash {
        Hash::of(&codec::to_bytes(&request))
    }

    /// Stores this as the body of `builder`'s letter, and returns its id.
    pub fn finish(&self, rest: &mut AtRest<'_>, mut builder: SessionBuilder) -> Result<Origin> {
        builder.header.notes = builder.attach(rest.db, &codec::pack(self)?)?;
        builder.header.packed_at = rest.now + rest.identity.clock_offset;
        rest.memo.has_letters = true;
        Ok(builder.seal(rest.db)?.0.id.origin)
    }

    pub fn header(db: &mut dyn Database, letter: Origin) -> Result<Rc<Header>> {
        Ok(Shelf::Retained.header(db, place(letter))?.context("a letter is missing from rpl_blob")?.header)
    }

    pub fn read(db: &mut dyn Database, letter: Origin) -> Result<(Rc<Header>, Self)> {
        let header = Self::header(db, letter)?;
        let body = codec::unpack(&Shelf::Retained.blob(db, &header, &header.notes)?);
        Ok((Rc::clone(&header), body.with_context(|| format!("a letter from {} is malformed", header.node))?))
    }
}
