//! Tables as an engine's catalogue describes them. The same description creates a table on another node.

use serde::{Deserialize, Serialize};

use crate::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    Sqlite,
    Postgres,
    Mysql,
    Firebird,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    /// As users write it. Outside the default schema it is `schema.table`.
    pub name: String,
    /// The schema that holds the table, on engines that have them.
    pub schema: Option<String>,
    pub columns: Vec<Column>,
    /// Positions in `columns`; empty if the table has no primary key.
    pub primary_key: Vec<usize>,
    pub indexes: Vec<Index>,
    pub foreign_keys: Vec<ForeignKey>,
    pub traits: Vec<Trait>,
    /// Parts of the definition that exist only as SQL text, which never travels.
    pub untranslated: Vec<String>,
    #[serde(skip)]
    pub triggers: Vec<Trigger>,
    /// Why the engine cannot capture this table, and the remedy.
    #[serde(skip)]
    pub obstacle: Option<String>,
    /// Partitions, which can be written without naming this table.
    #[serde(skip)]
    pub partitions: Vec<Table>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trait {
    Strict,
    WithoutRowid,
    /// A constraint says `ON CONFLICT`, so a plain write might replace or skip rows.
    ResolvesConflicts,
    /// The key is declared `AUTOINCREMENT`.
    Autoincrement,
    Partitioned,
    /// The table is part of an `INHERITS` hierarchy.
    Inherits,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    /// The type as its engine spells it. A receiver checks it before use.
    pub native: String,
    /// On PostgreSQL, the type without its length or precision.
    #[serde(skip)]
    pub unsized_type: Option<String>,
    /// SQLite's columns take any value, whatever `kind` suggests, and convert it by this.
    pub affinity: Option<Affinity>,
    /// On Firebird, where `native` does not include it.
    pub charset: Option<String>,
    pub collation: Option<String>,
    pub nullable: bool,
    pub default: Option<ColumnDefault>,
    pub auto_numbered: bool,
    /// The sequence that numbers it, quoted, on engines that have them.
    #[serde(skip)]
    pub counter: Option<String>,
    /// Where that sequence stops.
    #[serde(skip)]
    pub counter_limit: Option<i64>,
    /// A number that stays with the column when it is renamed, on engines that have one.
    #[serde(skip)]
    pub serial: Option<i64>,
    pub generated: bool,
    /// MySQL's `ON UPDATE CURRENT_TIMESTAMP`.
    pub restamped: bool,
    pub obstacle: Option<ColumnObstacle>,
}

/// Why a column cannot be replicated, though its table can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ColumnObstacle {
    Array,
    UnknownType,
    UnknownEncoding,
}

impl Column {
    pub fn is_unreadable(&self) -> bool {
        matches!(self.obstacle, Some(ColumnObstacle::Array | ColumnObstacle::UnknownType))
    }

    /// The highest number that an integer column can be given.
    pub fn highest_id(&self) -> Option<i64> {
        let most = (*self.kind.int_range()?.end()).try_into().unwrap_or(i64::MAX);
        Some(self.counter_limit.map_or(most, |limit| limit.min(most)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    Bool,
    Int {
        bits: u8,
        unsigned: bool,
    },
    Float {
        single: bool,
    },
    /// Precision and scale, if they are limited.
    Decimal(Option<(u16, i16)>),
    Text {
        max_chars: Option<u32>,
        padded: bool,
    },
    Blob {
        max_bytes: Option<u32>,
        padded: bool,
    },
    Date,
    /// The number is how many digits of a second are kept, here and in the next two.
    Time(u8),
    Timestamp(u8),
    /// A moment in UTC, whatever zone it is shown in.
    Instant(u8),
    Uuid,
    Json,
    Enum(Vec<String>),
    Set(Vec<String>),
    /// A type that only its own engine knows; it travels as that engine's text.
    #[default]
    Other,
}

impl Kind {
    pub const BIGINT: Self = Self::Int { bits: 64, unsigned: false };
    pub const TEXT: Self = Self::Text { max_chars: None, padded: false };
    pub const BLOB: Self = Self::Blob { max_bytes: None, padded: false };

    pub fn is_number(&self) -> bool {
        matches!(self, Self::Int { .. } | Self::Float { .. } | Self::Decimal(_))
    }

    /// The values that an integer type holds.
    pub fn int_range(&self) -> Option<std::ops::RangeInclusive<i128>> {
        match *self {
            Self::Int { bits, unsigned: true } => Some(0..=(1 << bits.min(64)) - 1),
            Self::Int { bits, .. } => Some(-(1 << (bits.clamp(1, 64) - 1))..=(1 << (bits.clamp(1, 64) - 1)) - 1),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Affinity {
    Integer,
    Real,
    Numeric,
    Text,
    None,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ColumnDefault {
    Literal(Value),
    /// The current date, time or timestamp, as suits the column.
    Now,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub unique: bool,
    /// The engine made it for the primary key.
    pub primary: bool,
    pub parts: Vec<IndexPart>,
    /// Expressions or a predicate are involved, so the index cannot be described without SQL.
    pub computed: bool,
    #[serde(skip)]
    pub predicate: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IndexPart {
    pub column: Option<usize>,
    pub descending: bool,
    pub collation: Option<String>,
    #[serde(skip)]
    pub expression: Option<String>,
}

impl Index {
    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().filter_map(|part| part.column)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub columns: Vec<usize>,
    pub parent: String,
    pub parent_columns: Vec<String>,
    pub on_delete: Referential,
    pub on_update: Referential,
    pub deferred: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Referential {
    NoAction,
    Restrict,
    Cascade,
    SetNull,
    SetDefault,
}

impl Referential {
    const ALL: [Self; 5] = [Self::NoAction, Self::Restrict, Self::Cascade, Self::SetNull, Self::SetDefault];

    pub fn sql(self) -> &'static str {
        match self {
            Self::NoAction => "NO ACTION",
            Self::Restrict => "RESTRICT",
            Self::Cascade => "CASCADE",
            Self::SetNull => "SET NULL",
            Self::SetDefault => "SET DEFAULT",
        }
    }

    pub fn from_sql(words: &str) -> Self {
        Self::ALL.into_iter().find(|action| action.sql() == words).unwrap_or(Self::NoAction)
    }
}

/// One of the application's own triggers.
#[derive(Clone, Debug, PartialEq)]
pub struct Trigger {
    pub name: String,
    pub events: Vec<Event>,
    pub is_before: bool,
    pub body: String,
    /// It calls a stored routine, which may write anything.
    pub calls_routine: bool,
}

impl Trigger {
    /// The body without its comments and strings.
    pub fn code(&self) -> String {
        let (mut code, mut rest) = (String::new(), self.body.as_str());
        let marks = [("--", "\n"), ("/*", "*/"), ("'", "'")];
        while let Some((at, (open, close))) = marks.iter().filter_map(|mark| Some((rest.find(mark.0)?, *mark))).min() {
            code.extend([&rest[..at], " "]);
            rest = rest[at + open.len()..].split_once(close).map_or("", |(_, after)| after);
        }
        code + rest
    }

    /// Whether its code has `words` in a row, in any letter case, quoted or not.
    pub fn says(&self, words: &[&str]) -> bool {
        let code = self.code().to_lowercase();
        let found: Vec<_> = code
            .split(|letter: char| !letter.is_alphanumeric() && !"_$".contains(letter))
            .filter(|word| !word.is_empty())
            .collect();
        found.windows(words.len()).any(|run| run.iter().zip(words).all(|(found, word)| *found == word.to_lowercase()))
    }

    /// Whether `name` stands in the body as a word, in any letter case.
    pub fn mentions(&self, name: &str) -> bool {
        let (body, name) = (self.body.to_lowercase(), name.to_lowercase());
        let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        body.match_indices(&name)
            .any(|(at, _)| !body[..at].ends_with(is_word) && !body[at + name.len()..].starts_with(is_word))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Insert,
    Update,
    Delete,
}

impl Table {
    pub fn column_named(&self, name: &str) -> Option<usize> {
        find_name(self.columns.iter().map(|column| column.name.as_str()), name)
    }

    pub fn all_columns(&self) -> Vec<usize> {
        (0..self.columns.len()).collect()
    }

    pub fn add_trigger(&mut self, trigger: Trigger) {
        self.untranslated.push(format!("the trigger {}", trigger.name));
        self.triggers.push(trigger);
    }

    pub fn has(&self, wanted: Trait) -> bool {
        self.traits.contains(&wanted)
    }

    /// Whether a plain index starts with `columns`, in any order.
    pub fn is_indexed_by(&self, columns: &[usize]) -> bool {
        let leads = |index: &Index| {
            index.columns().take(columns.len()).filter(|at| columns.contains(at)).count() == columns.len()
        };
        self.indexes.iter().any(|index| !index.computed && leads(index))
    }

    /// The name without its schema.
    pub fn bare_name(&self) -> &str {
        let unqualified = self.schema.as_ref().and_then(|schema| self.name.strip_prefix(schema)?.strip_prefix('.'));
        unqualified.unwrap_or(&self.name)
    }

    /// What identifies a row: the primary key, or else the narrowest unique index on NOT NULL columns.
    pub fn usable_key(&self) -> Option<Vec<usize>> {
        let is_stored = |at: &usize| !self.columns[*at].generated;
        if !self.primary_key.is_empty() && self.primary_key.iter().all(is_stored) {
            return Some(self.primary_key.clone());
        }
        let plain = self.indexes.iter().filter(|index| index.unique && !index.computed);
        plain
            .map(|index| index.columns().collect::<Vec<_>>())
            .filter(|columns| columns.iter().all(|at| is_stored(at) && !self.columns[*at].nullable))
            .min_by_key(|columns| (columns.len(), columns.clone()))
    }
}

/// Finds `wanted` exactly, or else regardless of letter case if only one name matches that way.
pub fn find_name<'a>(names: impl Iterator<Item = &'a str> + Clone, wanted: &str) -> Option<usize> {
    names.clone().position(|name| name == wanted).or_else(|| {
        let lower = wanted.to_lowercase();
        let mut matches = names.enumerate().filter(|(_, name)| name.to_lowercase() == lower);
        matches.next().filter(|_| matches.next().is_none()).map(|(at, _)| at)
    })
}

pub fn find_table<'a>(tables: &'a [Table], name: &str) -> Option<&'a Table> {
    find_name(tables.iter().map(|table| table.name.as_str()), name).map(|at| &tables[at])
}
