//! Records what teams' egress processes report.

use sandboxd_net::egress::{Activity, Report};
use sandboxd_store::{Event, TeamId, Usage};
use serde_json::json;

use crate::budget::Rate;
use crate::{Recorder, kind};

/// Some 4,000 connections at once, and then four a second.
const CONNECTIONS: Rate = Rate { burst_bytes: 2 << 20, bytes_per_second: 2048 };
/// Requests with secrets have a budget of their own, which other traffic can't use up.
const SECRETS: Rate = Rate { burst_bytes: 2 << 20, bytes_per_second: 4096 };
/// Any process in the guest can claim an exit, and must not push out the record of commands.
const EXITS: Rate = Rate { burst_bytes: 1 << 20, bytes_per_second: 64 };
const MAX_ID_BYTES: usize = 64;
/// More than a sandbox can move between two reports.
const MAX_TRAFFIC_BYTES: u64 = 1 << 40;

impl Recorder {
    /// A process that a guest has taken over may say anything, but only about its own team.
    pub fn report(&self, team: &str, report: Report) {
        let team = TeamId::from(team.to_owned());
        match report {
            _ if team.as_str().is_empty() => {}
            Report::Activity { sandbox, .. } | Report::Dropped { sandbox, .. }
                if sandbox.len() > MAX_ID_BYTES => {}
            Report::Dropped { sandbox, count } => self.note_unrecorded(team, sandbox, count),
            Report::Traffic { sent_bytes, received_bytes } => {
                let [sent_bytes, received_bytes] =
                    [sent_bytes, received_bytes].map(|it| it.min(MAX_TRAFFIC_BYTES));
                self.count(&team, Usage { sent_bytes, received_bytes, ..Usage::default() });
            }
            Report::Activity { sandbox, activity, count } => {
                let (rate, kind, data) = match activity {
                    Activity::Connection { protocol, host, address, port, is_allowed } => (
                        CONNECTIONS,
                        if is_allowed { kind::ALLOWED } else { kind::REFUSED },
                        json!({"protocol": protocol, "host": host, "address": address, "port": port, "count": count}),
                    ),
                    Activity::Request { method, host, port, path, secrets } => (
                        if secrets.is_empty() { CONNECTIONS } else { SECRETS },
                        kind::REQUEST,
                        json!({"method": method, "host": host, "port": port, "path": path, "secrets": secrets, "count": count}),
                    ),
                    Activity::Exit(exit) => (
                        EXITS,
                        kind::COMMAND_EXITED,
                        json!({"pid": exit.pid, "exit_code": exit.exit_code}),
                    ),
                };
                self.add_within(rate, Event::new(&team, &sandbox, kind, data), count);
            }
        }
    }
}
