//! A Visual FoxPro database container: a table of objects, each with its properties in a memo.

use std::collections::HashMap;

use anyhow::{Context, Result};

use crate::Table;
use crate::disk::{u32_at, up_to_nul};

const PATH: u8 = 1;
const DEFAULT: u8 = 11;
const PRIMARY_TAG: u8 = 20;
const CHECKS: [(u8, &str); 4] = [(9, "rule"), (14, "insert trigger"), (15, "update trigger"), (16, "delete trigger")];

/// What a container says of one table.
#[derive(Clone, Debug, Default)]
pub struct Description {
    pub(crate) long_names: Vec<String>,
    pub(crate) primary_tag: Option<String>,
    /// The triggers, rules and computed defaults that only FoxPro runs, in words.
    pub code: Vec<String>,
}

/// Each has its whole length in four bytes, two bytes more, its id, and its value.
fn properties(mut bytes: &[u8]) -> HashMap<u8, &[u8]> {
    let mut found = HashMap::new();
    while let Some((property @ [_, _, _, _, _, _, id, ..], rest)) =
        bytes.get(..4).and_then(|length| bytes.split_at_checked(u32_at(length, 0) as usize))
    {
        found.insert(*id, up_to_nul(&property[7..]));
        bytes = rest;
    }
    found
}

/// By the name of the table's file, in lower case and without its extension.
pub fn read(objects: &Table) -> Result<HashMap<String, Description>> {
    let field = |name| objects.field_named(name).context("it is no database container");
    let (id, parent, kind, name, memo) =
        (field("objectid")?, field("parentid")?, field("objecttype")?, field("objectname")?, field("property")?);
    let (mut stems, mut tables) = (HashMap::new(), HashMap::<_, Description>::new());
    objects.for_each(|_, record| {
        let text = |field| objects.value(record, field).map(|text| text.as_str().unwrap_or_default().to_lowercase());
        let (kind, name) = (text(kind)?, text(name)?);
        if Table::is_deleted(record) || !matches!(kind.as_str(), "table" | "field") {
            return Ok(());
        }
        let (is_table, bytes) = (kind == "table", objects.content(record, memo)?.unwrap_or_default());
        let properties = properties(&bytes);
        // Code is only shown, so a character that cannot be read does no harm.
        let property = |id| {
            let bytes = properties.get(&id).filter(|bytes| !bytes.is_empty())?;
            Some(objects.page().decode(bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes)).into_owned())
        };
        let owner = objects.value(record, if is_table { id } else { parent })?;
        let table = tables.entry(owner.clone()).or_default();
        let of = if is_table { String::new() } else { format!(" of {name}") };
        table.code.extend(CHECKS.iter().filter_map(|(id, what)| Some(format!("the {what} {}{of}", property(*id)?))));
        table
            .code
            .extend(property(DEFAULT).filter(|code| code.contains('(')).map(|code| format!("the default {code}{of}")));
        if is_table {
            let path = property(PATH).unwrap_or(name).to_lowercase();
            let file = path.rsplit(['\\', '/']).next().unwrap_or_default();
            stems.insert(owner, file.strip_suffix(".dbf").unwrap_or(file).to_owned());
            table.primary_tag = property(PRIMARY_TAG);
        } else {
            table.long_names.push(name);
        }
        Ok(())
    })?;
    Ok(tables.into_iter().filter_map(|(id, table)| Some((stems.remove(&id)?, table))).collect())
}
