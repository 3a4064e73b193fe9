//! What each team has used over time, by the minute and by the hour.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::error::Result;
use crate::sql::{Row, sql};
use crate::{Store, TeamId};

/// The periods for which usage is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Minute = 60,
    Hour = 3600,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub started: u64,
    /// In a cluster, the sum of each node's most.
    pub most_running: u64,
    pub sandbox_millis: u64,
    pub vcpu_millis: u64,
    pub memory_mib_millis: u64,
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl Usage {
    pub fn add(&mut self, other: &Self) {
        *self = Self {
            started: self.started + other.started,
            most_running: self.most_running.max(other.most_running),
            sandbox_millis: self.sandbox_millis + other.sandbox_millis,
            vcpu_millis: self.vcpu_millis + other.vcpu_millis,
            memory_mib_millis: self.memory_mib_millis + other.memory_mib_millis,
            sent_bytes: self.sent_bytes + other.sent_bytes,
            received_bytes: self.received_bytes + other.received_bytes,
        };
    }
}

impl Period {
    /// The start of the one that `time` is in.
    pub fn start(self, time: Timestamp) -> Timestamp {
        let second = time.as_second();
        Timestamp::from_second(second - second.rem_euclid(self as i64)).unwrap_or(time)
    }
}

impl Store {
    /// Adds to this node's usage in the periods that each time is in.
    pub async fn add_usage(&self, usage: &HashMap<(Timestamp, TeamId), Usage>) -> Result<()> {
        let sql = "INSERT INTO team_usage AS old VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) \
            ON CONFLICT (team_id, seconds, at, node) DO UPDATE SET started = old.started + $5, \
            most_running = CASE WHEN old.most_running > $6 THEN old.most_running ELSE $6 END, \
            sandbox_millis = old.sandbox_millis + $7, vcpu_millis = old.vcpu_millis + $8, \
            memory_mib_millis = old.memory_mib_millis + $9, sent_bytes = old.sent_bytes + $10, \
            received_bytes = old.received_bytes + $11";
        let rows = usage.iter().flat_map(|((time, team), it)| {
            [Period::Minute, Period::Hour].map(|period| {
                sql!(
                    sql,
                    team,
                    period as i64,
                    period.start(*time),
                    self.node(),
                    it.started,
                    it.most_running,
                    it.sandbox_millis,
                    it.vcpu_millis,
                    it.memory_mib_millis,
                    it.sent_bytes,
                    it.received_bytes,
                )
            })
        });
        self.quick.transact(rows.collect()).await.map(drop)
    }

    /// The start and the usage of each period that has any, from the one that `from` is in to the
    /// last that starts before `until`.
    pub async fn usage(
        &self,
        team: &TeamId,
        period: Period,
        from: Timestamp,
        until: Timestamp,
    ) -> Result<Vec<(Timestamp, Usage)>> {
        let sums = [
            "started",
            "most_running",
            "sandbox_millis",
            "vcpu_millis",
            "memory_mib_millis",
            "sent_bytes",
            "received_bytes",
        ];
        let sums =
            sums.map(|column| format!("CAST(SUM({column}) AS BIGINT) AS {column}")).join(", ");
        let sql = format!(
            "SELECT at, {sums} FROM team_usage WHERE team_id = $1 AND seconds = $2 AND at >= $3 \
             AND at < $4 GROUP BY at ORDER BY at"
        );
        self.readers.all(sql!(sql, team, period as i64, period.start(from), until), decode).await
    }

    pub async fn forget_usage(
        &self,
        team: &TeamId,
        period: Period,
        before: Timestamp,
    ) -> Result<()> {
        let sql = "DELETE FROM team_usage WHERE team_id = $1 AND seconds = $2 AND at < $3";
        self.quick.run(sql!(sql, team, period as i64, before)).await.map(drop)
    }
}

fn decode(row: &Row) -> Result<(Timestamp, Usage)> {
    let usage = Usage {
        started: row.get("started")?,
        most_running: row.get("most_running")?,
        sandbox_millis: row.get("sandbox_millis")?,
        vcpu_millis: row.get("vcpu_millis")?,
        memory_mib_millis: row.get("memory_mib_millis")?,
        sent_bytes: row.get("sent_bytes")?,
        received_bytes: row.get("received_bytes")?,
    };
    Ok((row.get("at")?, usage))
}
