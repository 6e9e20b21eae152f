//! Gives this node's tables the columns that other nodes replicate and it lacks.

use anyhow::Result;
use hubcap_capture::sql::quote_table;
use hubcap_engine::Database;
use hubcap_model::{Column, ColumnDefault, Table};
use hubcap_session::Definition;
use itertools::Itertools;

use crate::node::SQL;
use crate::published::Published;
use crate::schema::Schema;

/// Each column's name with its statements. It takes NULL, since the rows that are here have no value for it yet.
pub fn additions(db: &mut dyn Database, schema: &Schema, published: &Published) -> Result<Vec<(String, Vec<String>)>> {
    let mut additions = Vec::new();
    for table in schema.tables.iter().filter(|table| table.plan.all_fields) {
        let Some(known) = published.get(table.name()) else { continue };
        let lacking = known.layout.fields.iter().zip(&known.columns).filter(|(field, (_, column))| {
            table.field_named(&field.name).is_none() && table.table.column_named(&column.name).is_none()
        });
        for (_, (dialect, column)) in lacking {
            let column = Column {
                nullable: true,
                auto_numbered: false,
                default: column.default.clone().filter(|default| *default != ColumnDefault::Now),
                ..column.clone()
            };
            let alone = Table { name: table.name().to_owned(), columns: vec![column], ..Table::default() };
            let mut creation = db.creation(
                &[&Definition { dialect: *dialect, table: alone, ..known.definition.clone() }],
                &schema.catalogue,
            )?;
            let column = creation.tables.swap_remove(0).columns.swap_remove(0);
            let mut statements =
                creation.statements.into_iter().filter(|sql| sql.starts_with("CREATE TYPE")).collect_vec();
            statements.push(SQL.fill(
                "add_column",
                &[("table", &quote_table(db.dialect(), &table.table)), ("column", &db.column_definition(&column))],
            ));
            additions.push((format!("{}.{}", table.name(), column.name), statements));
        }
    }
    Ok(additions)
}
