//! SQLite's declared types, and tables created from other nodes' definitions. docs/types.md has the mapping.

use anyhow::Result;
use hubcap_capture::sql::literal;
use hubcap_capture::sqlite::{quote, rowid_alias};
use hubcap_model::*;
use hubcap_session::Definition;
use itertools::Itertools;

use super::catalogue::is_built_in_collation;
use crate::{Catalogue, Creation, ddl};

/// The digits that a float is sure to keep.
const FLOAT_DIGITS: u16 = 15;

/// Section 3.1 of <https://sqlite.org/datatype3.html>.
pub fn affinity_of(declared: &str, strict: bool) -> Affinity {
    let declared = declared.to_ascii_uppercase();
    let has = |parts: &[&str]| parts.iter().any(|part| declared.contains(part));
    match () {
        () if has(&["INT"]) => Affinity::Integer,
        () if has(&["CHAR", "CLOB", "TEXT"]) => Affinity::Text,
        () if has(&["BLOB"]) || declared.is_empty() || (strict && declared == "ANY") => Affinity::None,
        () if has(&["REAL", "FLOA", "DOUB"]) => Affinity::Real,
        () => Affinity::Numeric,
    }
}

/// What a declared type is meant to hold. SQLite does not care, but another engine's copy of the table needs a type.
pub fn kind_of(declared: &str) -> Kind {
    let upper = declared.to_ascii_uppercase();
    let (name, arguments) = upper.split_once('(').unwrap_or((&upper, ""));
    let mut numbers = arguments.split([',', ')']).map_while(|number| number.trim().parse::<u32>().ok());
    match (name.trim(), affinity_of(declared, true)) {
        ("BOOL" | "BOOLEAN", _) => Kind::Bool,
        ("DATE", _) => Kind::Date,
        ("TIME", _) => Kind::Time(6),
        ("DATETIME" | "TIMESTAMP", _) => Kind::Timestamp(6),
        ("TIMESTAMPTZ" | "TIMESTAMP WITH TIME ZONE", _) => Kind::Instant(6),
        ("NUMERIC" | "DECIMAL" | "NUMBER" | "MONEY" | "DECIMAL_TEXT", _) => {
            let precision = numbers.next().and_then(|precision| precision.try_into().ok());
            Kind::Decimal(precision.zip(numbers.next().unwrap_or(0).try_into().ok()))
        }
        (_, Affinity::Integer) => Kind::BIGINT,
        (_, Affinity::Real) => Kind::Float { single: false },
        (_, Affinity::Text) => Kind::Text { max_chars: numbers.next().filter(|max| *max > 0), padded: false },
        (name, _) if name.contains("BLOB") || name.contains("BINARY") => Kind::BLOB,
        _ => Kind::TEXT,
    }
}

/// A declared type whose affinity changes none of the values of `kind`.
pub fn declare(kind: &Kind) -> String {
    match kind {
        Kind::Bool => "BOOLEAN".to_owned(),
        // Without a type, a value above the signed range stays the text that it arrives as.
        Kind::Int { bits: 64, unsigned: true } => String::new(),
        Kind::Int { .. } => "INTEGER".to_owned(),
        Kind::Float { .. } => "REAL".to_owned(),
        Kind::Decimal(Some((precision, scale))) if *precision <= FLOAT_DIGITS => {
            format!("NUMERIC({precision},{scale})")
        }
        Kind::Decimal(Some((precision, scale))) => format!("DECIMAL_TEXT({precision},{scale})"),
        Kind::Decimal(None) => "DECIMAL_TEXT".to_owned(),
        Kind::Text { max_chars: Some(max), .. } => format!("VARCHAR({max})"),
        Kind::Blob { .. } => "BLOB".to_owned(),
        Kind::Date => "DATE".to_owned(),
        Kind::Time(_) => "TIME".to_owned(),
        Kind::Timestamp(_) => "DATETIME".to_owned(),
        Kind::Instant(_) => "TIMESTAMPTZ".to_owned(),
        _ => "TEXT".to_owned(),
    }
}

pub fn creation(definitions: &[&Definition], catalogue: &Catalogue) -> Result<Creation> {
    let mut creation = Creation::of(definitions, catalogue, Dialect::Sqlite, |table, from, lacks| {
        table.schema = None;
        if from != Dialect::Sqlite {
            translate(table);
        }
        for column in &mut table.columns {
            let foreign = column.collation.take_if(|name| !is_built_in_collation(name));
            lacks.extend(foreign.filter(|_| from == Dialect::Sqlite).map(|name| format!("the collation {name}")));
        }
        Ok(())
    })?;
    let statements = creation.tables.iter().flat_map(|table| statements(&creation, table, catalogue));
    creation.statements = statements.collect();
    Ok(creation)
}

fn translate(table: &mut Table) {
    table.traits.clear();
    table.indexes.retain(|index| !index.primary);
    table.indexes.iter_mut().flat_map(|index| &mut index.parts).for_each(|part| part.collation = None);
    for column in &mut table.columns {
        column.native = if column.auto_numbered { "INTEGER".to_owned() } else { declare(&column.kind) };
        column.affinity = Some(affinity_of(&column.native, false));
    }
    // A lone INTEGER key would number itself, which the original does not.
    if let [at] = table.primary_key[..]
        && table.columns[at].native == "INTEGER"
        && !table.columns[at].auto_numbered
    {
        table.columns[at].native = "INT".to_owned();
    }
    if !matches!(table.primary_key[..], [at] if table.columns[at].native == "INTEGER") && !table.primary_key.is_empty()
    {
        let parts =
            table.primary_key.iter().map(|at| IndexPart { column: Some(*at), ..IndexPart::default() }).collect();
        table.indexes.push(Index { unique: true, primary: true, parts, ..Index::default() });
    }
}

fn statements(creation: &Creation, table: &Table, catalogue: &Catalogue) -> Vec<String> {
    let index_parts = |index: &Index| {
        let parts = index.parts.iter().filter_map(|part| {
            let column = &table.columns[part.column?];
            let own = part
                .collation
                .as_ref()
                .filter(|name| !name.eq_ignore_ascii_case(column.collation.as_deref().unwrap_or("BINARY")));
            let collate = own.map(|name| format!(" COLLATE {}", quote(name))).unwrap_or_default();
            Some(format!("{}{collate}{}", quote(&column.name), if part.descending { " DESC" } else { "" }))
        });
        parts.format(", ").to_string()
    };
    let mut parts = Vec::new();
    for (at, column) in table.columns.iter().enumerate().filter(|(_, column)| !column.generated) {
        parts.push(column_definition(column, rowid_alias(table) == Some(at)));
    }
    let mut indexes = Vec::new();
    for index in &table.indexes {
        if index.primary {
            parts.push(format!("PRIMARY KEY ({})", index_parts(index)));
        } else if index.name.starts_with("sqlite_autoindex_") {
            parts.push(format!("UNIQUE ({})", index_parts(index)));
        } else {
            let name = creation.index_name(table, index, catalogue);
            indexes.push(ddl::create_index(Dialect::Sqlite, table, &name, index.unique, &index_parts(index)));
        }
    }
    parts.extend(
        table.foreign_keys.iter().filter_map(|key| creation.foreign_key(Dialect::Sqlite, table, key, catalogue)),
    );
    let options = [(Trait::WithoutRowid, " WITHOUT ROWID"), (Trait::Strict, " STRICT")];
    let options = options.iter().filter(|(option, _)| table.has(*option)).map(|(_, words)| words).join(",");
    [vec![ddl::create_table(Dialect::Sqlite, table, &parts, &options)], indexes].concat()
}

pub fn column_definition(column: &Column, is_rowid: bool) -> String {
    let mut words = vec![quote(&column.name), type_name(&column.native)];
    if is_rowid {
        words.push("PRIMARY KEY".to_owned());
        words.extend(column.auto_numbered.then(|| "AUTOINCREMENT".to_owned()));
    }
    words.extend((!column.nullable && !is_rowid).then(|| "NOT NULL".to_owned()));
    words.extend(column.collation.iter().map(|name| format!("COLLATE {}", quote(name))));
    words.extend(column.default.iter().map(|default| match (default, &column.kind) {
        (ColumnDefault::Literal(value), _) => format!("DEFAULT {}", literal(Dialect::Sqlite, value)),
        (ColumnDefault::Now, Kind::Date) => "DEFAULT CURRENT_DATE".to_owned(),
        (ColumnDefault::Now, Kind::Time(_)) => "DEFAULT CURRENT_TIME".to_owned(),
        (ColumnDefault::Now, _) => "DEFAULT CURRENT_TIMESTAMP".to_owned(),
    }));
    words.iter().filter(|word| !word.is_empty()).join(" ")
}

/// A received type is written as it is if it is a well-known word with at most a size, and is quoted otherwise.
fn type_name(native: &str) -> String {
    const WORDS: [&str; 27] = [
        "",
        "ANY",
        "BIGINT",
        "BLOB",
        "BOOLEAN",
        "CHAR",
        "CLOB",
        "DATE",
        "DATETIME",
        "DECIMAL",
        "DECIMAL_TEXT",
        "DOUBLE",
        "FLOAT",
        "INT",
        "INTEGER",
        "JSON",
        "NCHAR",
        "NUMERIC",
        "NVARCHAR",
        "REAL",
        "SMALLINT",
        "TEXT",
        "TIME",
        "TIMESTAMP",
        "TIMESTAMPTZ",
        "TINYINT",
        "VARCHAR",
    ];
    let (name, is_sized) = ddl::split_size(native);
    if is_sized && WORDS.iter().any(|word| word.eq_ignore_ascii_case(name)) { native.to_owned() } else { quote(native) }
}
