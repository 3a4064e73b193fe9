//! Copies rows between SQLite and PostgreSQL, whose tables have the same columns.

use crate::Store;
use crate::error::Result;
use crate::sql::{Row, Sql, Value, sql};

/// The tables that hold users' data. Each comes after those that it refers to.
pub(crate) const TABLES: [&str; 19] = [
    "teams",
    "api_keys",
    "baked_templates",
    "sandboxes",
    "sandbox_steps",
    "snapshot_names",
    "snapshot_details",
    "user_templates",
    "builds",
    "template_tags",
    "build_logs",
    "build_cache",
    "volumes",
    "secrets",
    "team_secrets",
    "events",
    "team_usage",
    "webhooks",
    "webhook_deliveries",
];

pub(crate) struct Table {
    /// Each has its name and its type.
    pub columns: Vec<(String, String)>,
    insert: String,
}

impl Table {
    pub async fn of(sqlite: &Store, name: &str) -> Result<Self> {
        let describe = sql!("SELECT name, type FROM pragma_table_info($1)", name);
        let decode = |row: &Row| Ok((row.get::<String>("name")?, row.get::<String>("type")?));
        let columns = sqlite.readers.all(describe, decode).await?;
        let names = Vec::from_iter(columns.iter().map(|(name, _)| name.as_str())).join(", ");
        let places =
            Vec::from_iter((1..=columns.len()).map(|place| format!("${place}"))).join(", ");
        Ok(Self { insert: format!("INSERT INTO {name} ({names}) VALUES ({places})"), columns })
    }

    /// The statement that inserts a row of either database, with a value for each column.
    pub fn insert(&self, row: &Row) -> Result<Sql> {
        let value = |(name, kind): &(String, String)| {
            Ok(match kind.as_str() {
                "BIGINT" => Value::Int(row.optional(name)?),
                "BOOLEAN" => Value::Bool(row.optional(name)?),
                _ => Value::Text(row.optional(name)?),
            })
        };
        let values = self.columns.iter().map(value).collect::<Result<_>>()?;
        Ok(Sql { text: self.insert.clone().into(), values })
    }
}
