//! What builds have said.

use anyhow::Result;
use jiff::Timestamp;
use sqlx::Row;
use sqlx::sqlite::SqliteRow;

use crate::{Store, time};

#[derive(Clone, Debug)]
pub struct LogLine {
    pub number: u32,
    pub at: Timestamp,
    /// 0 is debug, and 3 is error.
    pub level: u8,
    pub step: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct LogQuery {
    pub least_level: u8,
    /// Where the page starts, in either direction.
    pub from: Option<Timestamp>,
    pub is_backward: bool,
    pub offset: u32,
    pub limit: u32,
}

impl Store {
    /// Lines of a build that has been deleted are dropped.
    pub async fn add_log_lines(&self, build_id: &str, lines: &[LogLine]) -> Result<()> {
        // Creates wait for this connection, so each turn on it is short.
        for batch in lines.chunks(100) {
            let mut transaction = self.quick.begin().await?;
            for line in batch {
                sqlx::query(
                    "INSERT INTO build_logs (build_id, number, at, level, step, message) \
                    SELECT id, $2, $3, $4, $5, $6 FROM builds WHERE id = $1",
                )
                .bind(build_id)
                .bind(line.number)
                .bind(line.at.as_microsecond())
                .bind(line.level)
                .bind(&line.step)
                .bind(&line.message)
                .execute(&mut *transaction)
                .await?;
            }
            transaction.commit().await?;
        }
        Ok(())
    }

    pub async fn log_lines(&self, build_id: &str, query: LogQuery) -> Result<Vec<LogLine>> {
        let sql = if query.is_backward {
            "SELECT * FROM build_logs WHERE build_id = $1 AND level >= $2 \
             AND at <= COALESCE($3, at) ORDER BY number DESC LIMIT $4 OFFSET $5"
        } else {
            "SELECT * FROM build_logs WHERE build_id = $1 AND level >= $2 \
             AND at >= COALESCE($3, at) ORDER BY number LIMIT $4 OFFSET $5"
        };
        let rows = sqlx::query(sql)
            .bind(build_id)
            .bind(query.least_level)
            .bind(query.from.map(Timestamp::as_microsecond));
        rows.bind(query.limit)
            .bind(query.offset)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(decode)
            .collect()
    }
}

fn decode(row: &SqliteRow) -> Result<LogLine> {
    Ok(LogLine {
        number: row.try_get("number")?,
        at: time(row, "at")?,
        level: row.try_get("level")?,
        step: row.try_get("step")?,
        message: row.try_get("message")?,
    })
}
