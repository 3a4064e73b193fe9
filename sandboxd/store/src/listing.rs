//! Lists a team's sandboxes, a page at a time. A page costs the same however many sandboxes there
//! are, because each kind of filter has an index in the order of the list.

use jiff::Timestamp;

use crate::error::Result;
use crate::labels::{label, wildcard};
use crate::sandboxes::COLUMNS;
use crate::sql::{Sql, sql};
use crate::{SandboxRecord, Store, TeamId};

/// The API reports these as running. This is the condition of an index.
const SEEMS_RUNNING: &str =
    r#"(paused IS NULL OR paused LIKE '%"cause":"idle"%' OR paused LIKE '%"cause":"move"%')"#;
/// How many rows are read in one go. Each may be large.
const BATCH: usize = 34;
/// A page ends early once its sandboxes' metadata takes this much memory.
const PAGE_BYTES: usize = 2 << 20;
/// How many of a filter's pairs the query checks. All of them are checked on the rows it returns.
const INDEXED_PAIRS: usize = 8;

/// A place in the order of sandboxes.
#[derive(Clone, Debug, PartialEq)]
pub struct Cursor {
    pub started_at: Timestamp,
    pub id: String,
}

#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub template_id: Option<String>,
    pub started_after: Option<Timestamp>,
    /// Each of these pairs must be there.
    pub metadata: Vec<(String, String)>,
    /// Whether it must seem paused, or must not.
    pub is_paused: Option<bool>,
    pub oldest_first: bool,
    /// The last one of the page before.
    pub after: Option<Cursor>,
}

#[derive(Debug, Default)]
pub struct SandboxPage {
    pub records: Vec<SandboxRecord>,
    /// If there is another page, the last sandbox of this one.
    pub next: Option<Cursor>,
}

impl Cursor {
    fn at(record: &SandboxRecord) -> Self {
        Self { started_at: record.started_at, id: record.id.clone() }
    }
}

struct Search<'a> {
    store: &'a Store,
    team: &'a TeamId,
    filter: &'a Filter,
    labels: Vec<i64>,
    after: Option<Cursor>,
    batch: usize,
}

impl Store {
    /// The first of a team's running and paused sandboxes that pass the filter: `limit` of them, or
    /// fewer if they have much metadata.
    pub async fn sandboxes(
        &self,
        team: &TeamId,
        filter: &Filter,
        limit: usize,
    ) -> Result<SandboxPage> {
        let pairs = filter.metadata.iter().take(INDEXED_PAIRS);
        let labels: Vec<_> = pairs.map(|(key, value)| label(team, key, value)).collect();
        // Few sandboxes run, while any number may have a label.
        let leading = match filter.is_paused {
            Some(false) => None,
            _ => self.rarest_label(&labels).await?,
        };
        let (after, batch) = (filter.after.clone(), limit.saturating_add(1).min(BATCH));
        let mut search = Search { store: self, team, filter, labels, after, batch };
        let (mut records, mut bytes) = (Vec::new(), 0);
        loop {
            let found = self
                .readers
                .all(search.next_batch(leading), |row| self.decode_sandbox(row))
                .await?;
            let is_last = found.len() < batch;
            search.after = found.last().map(Cursor::at);
            for record in found.into_iter().filter(|record| filter.has_pairs(record)) {
                if records.len() >= limit || bytes >= PAGE_BYTES {
                    return Ok(SandboxPage { next: records.last().map(Cursor::at), records });
                }
                bytes += record.spec.metadata_bytes();
                records.push(record);
            }
            if is_last {
                return Ok(SandboxPage { records, next: None });
            }
        }
    }

    /// How many of a team's sandboxes the API reports as paused.
    pub async fn count_seeming_paused(&self, team: &TeamId) -> Result<u32> {
        let count = |index, condition| {
            format!(
                "(SELECT COUNT(*) FROM sandboxes {} WHERE ended_at IS NULL AND team_id = $1 \
                 AND {condition})",
                self.using(index)
            )
        };
        let (all, running) =
            (count("sandboxes_live", "TRUE"), count("sandboxes_seem_running", SEEMS_RUNNING));
        self.readers.count(sql!(format!("SELECT {all} - {running} AS count"), team)).await
    }
}

impl Search<'_> {
    fn next_batch(&self, leading_label: Option<i64>) -> Sql {
        let mut sql = sql!("", self.team, self.batch as u64);
        let Some(label) = leading_label else {
            self.select(&mut sql, None);
            return sql;
        };
        sql.text += "SELECT * FROM (";
        self.select(&mut sql, Some(label));
        sql.text += ") AS labelled UNION ALL SELECT * FROM (";
        self.select(&mut sql, Some(wildcard(self.team)));
        let order = self.order();
        *sql.text.to_mut() +=
            &format!(") AS wild ORDER BY started_at {order}, id {order} LIMIT $2");
        sql
    }

    /// Appends a query that goes through the sandboxes with one label, or else through the team's.
    fn select(&self, sql: &mut Sql, label: Option<i64>) {
        let filter = self.filter;
        let (time, id) = if let Some(label) = label {
            // SQLite keeps the order of the tables in a cross join.
            let from = "sandbox_labels CROSS JOIN sandboxes WHERE id = sandbox_id";
            sql.push(&format!("SELECT {COLUMNS} FROM {from} AND label = "), label);
            ("sandbox_started_at", "sandbox_id")
        } else {
            let index = self.store.using(match (filter.is_paused, &filter.template_id) {
                (Some(false), _) => "sandboxes_seem_running",
                (_, Some(_)) => "sandboxes_template",
                (_, None) => "sandboxes_live",
            });
            *sql.text.to_mut() += &format!("SELECT {COLUMNS} FROM sandboxes {index} WHERE TRUE");
            ("started_at", "id")
        };
        sql.text += " AND ended_at IS NULL AND team_id = $1";
        if let Some(template_id) = &filter.template_id {
            sql.push(" AND template_id = ", template_id);
        }
        if let Some(is_paused) = filter.is_paused {
            sql.text += if is_paused { " AND NOT " } else { " AND " };
            sql.text += SEEMS_RUNNING;
        }
        for other in self.labels.iter().filter(|&&other| Some(other) != label) {
            let has = " AND EXISTS (SELECT 1 FROM sandbox_labels AS other \
                WHERE other.sandbox_id = id AND other.label IN (";
            sql.push(has, other).push(", ", wildcard(self.team)).text += "))";
        }
        if let Some(earliest) = filter.started_after {
            sql.push(&format!(" AND {time} >= "), earliest);
        }
        if let Some(last) = &self.after {
            let beyond = if filter.oldest_first { ">" } else { "<" };
            sql.push(&format!(" AND ({time}, {id}) {beyond} ("), last.started_at);
            sql.push(", ", &last.id).text += ")";
        }
        let order = self.order();
        *sql.text.to_mut() += &format!(" ORDER BY {time} {order}, {id} {order} LIMIT $2");
    }

    fn order(&self) -> &'static str {
        if self.filter.oldest_first { "ASC" } else { "DESC" }
    }
}

impl Filter {
    fn has_pairs(&self, record: &SandboxRecord) -> bool {
        self.metadata.iter().all(|(key, value)| record.spec.metadata.get(key) == Some(value))
    }
}
