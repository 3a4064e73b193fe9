//! Copies a single node's database into a cluster's.

use crate::Store;
use crate::error::{Error, Result};
use crate::sql::{Row, Value, sql};
use crate::tables::{TABLES, Table};

/// Each table's columns that may be encrypted.
const ENCRYPTED: [(&str, &[&str]); 7] = [
    ("sandboxes", &["env", "network", "access_token", "traffic_token"]),
    ("sandbox_steps", &["details"]),
    ("snapshot_names", &["env"]),
    ("secrets", &["value"]),
    ("team_secrets", &["reference", "value"]),
    ("events", &["details"]),
    ("webhooks", &["target"]),
];

#[derive(Debug, Default)]
pub struct Imported {
    pub rows: usize,
    /// Teams whose names the cluster already had, with their new ones.
    pub renamed: Vec<(String, String)>,
}

impl Store {
    /// All or nothing. Its sandboxes become this node's. A second call with the same `folder_id`
    /// does nothing.
    pub async fn import(&self, single: &Store, folder_id: &str) -> Result<Imported> {
        let (mark, mut imported) = (format!("imported {folder_id}"), Imported::default());
        let found = sql!("SELECT name AS id FROM secrets WHERE name = $1", mark);
        if self.readers.id::<String>(found).await?.is_some() {
            return Ok(imported);
        }
        let taken: Vec<String> = self.readers.ids(sql!("SELECT name AS id FROM teams")).await?;
        let teams: Vec<String> = self.readers.ids(sql!("SELECT id FROM teams")).await?;
        let own: Vec<String> = single.readers.ids(sql!("SELECT id FROM teams")).await?;
        if own.iter().any(|team| teams.contains(team)) {
            let message = "a copy of this data folder has been imported before";
            return Err(Error::Conflict(message.into()));
        }
        let mut statements = vec![sql!("INSERT INTO secrets VALUES ($1, '')", mark)];
        for table in TABLES {
            let layout = Table::of(single, table).await?;
            let read = |row: &Row| {
                let mut insert = layout.insert(row)?;
                for ((name, _), value) in layout.columns.iter().zip(&mut insert.values) {
                    let Value::Text(Some(text)) = value else { continue };
                    if name == "node" {
                        *text = self.node().into();
                    } else if ENCRYPTED.iter().any(|it| it.0 == table && it.1.contains(&&**name)) {
                        *text = self.encrypt_again(single, std::mem::take(text))?;
                    }
                }
                Ok(insert)
            };
            // Of the daemon's own secrets, the cluster takes only those that guests rely on.
            let only = if table == "secrets" { "WHERE name LIKE 'egress ca %'" } else { "" };
            for mut insert in
                single.readers.all(sql!(format!("SELECT * FROM {table} {only}")), read).await?
            {
                if let ("teams", [_, Value::Text(Some(name)), ..]) = (table, &mut insert.values[..])
                    && taken.contains(name)
                {
                    let old = std::mem::replace(name, format!("{name}-{}", self.node()));
                    imported.renamed.push((old, name.clone()));
                }
                statements.push(insert);
                imported.rows += 1;
            }
        }
        // An import may take longer than the usual time limit.
        self.durable.backend.transact(statements).await.map(|_| imported)
    }
}
