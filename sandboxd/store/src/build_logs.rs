//! The logs of builds.

use jiff::Timestamp;

use crate::Store;
use crate::error::Result;
use crate::sql::{Row, sql};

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
        let sql = "INSERT INTO build_logs (build_id, number, at, level, step, message) \
            SELECT id, $2, $3, $4, $5, $6 FROM builds WHERE id = $1 ON CONFLICT DO NOTHING";
        let insert = |line: &LogLine| {
            sql!(sql, build_id, line.number, line.at, line.level, line.step, line.message)
        };
        // Creates wait for this connection, so each turn on it is short.
        for batch in lines.chunks(100) {
            self.quick.transact(batch.iter().map(insert).collect()).await?;
        }
        Ok(())
    }

    pub async fn log_lines(&self, build_id: &str, query: LogQuery) -> Result<Vec<LogLine>> {
        let LogQuery { least_level, from, is_backward, offset, limit } = query;
        let sql = if is_backward {
            "SELECT * FROM build_logs WHERE build_id = $1 AND level >= $2 \
             AND at <= COALESCE($3, at) ORDER BY number DESC LIMIT $4 OFFSET $5"
        } else {
            "SELECT * FROM build_logs WHERE build_id = $1 AND level >= $2 \
             AND at >= COALESCE($3, at) ORDER BY number LIMIT $4 OFFSET $5"
        };
        self.readers.all(sql!(sql, build_id, least_level, from, limit, offset), decode).await
    }
}

fn decode(row: &Row) -> Result<LogLine> {
    Ok(LogLine {
        number: row.get("number")?,
        at: row.get("at")?,
        level: row.get("level")?,
        step: row.get("step")?,
        message: row.get("message")?,
    })
}
