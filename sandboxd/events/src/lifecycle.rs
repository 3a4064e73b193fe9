//! The events of a sandbox's life, with the fields that E2B gives them and some more.

use sandboxd_store::{Cause, Event, Keep, SandboxRecord, Usage, now};
use serde_json::{Value, json};

use crate::{Recorder, asker, kind};

impl Recorder {
    pub fn created(&self, record: &SandboxRecord) {
        self.count(&record.team, Usage { started: 1, ..Usage::default() });
        let parent = record.first_start.as_ref().and_then(|it| it.parent.as_ref());
        let secrets = Vec::from_iter(record.spec.network.secrets.keys());
        let data = json!({"parent_id": parent, "set_timeout": record.end_at, "secrets": secrets});
        self.lifecycle(record, kind::CREATED, data);
    }

    /// Records what the API shows of a change that has been committed. A pause for idleness or for a
    /// move isn't shown.
    pub fn changed(&self, old: &SandboxRecord, new: &SandboxRecord) {
        match (old.seems_paused(), new.paused.as_ref().filter(|_| new.seems_paused())) {
            (false, Some(paused)) => {
                let cause = match paused.cause {
                    Cause::Shutdown => "shutdown",
                    Cause::Crash => "crash",
                    _ if asker().is_none() && old.end_at <= now() => "timeout",
                    _ => "request",
                };
                let data = json!({
                    "pause_reason": cause,
                    "reason": paused.fault,
                    "memory": paused.keep == Keep::Memory,
                    "execution": execution(old),
                });
                self.lifecycle(new, kind::PAUSED, data);
            }
            (true, None) => self.lifecycle(new, kind::RESUMED, json!({"set_timeout": new.end_at})),
            (false, None) if old.end_at != new.end_at => {
                self.lifecycle(
                    new,
                    kind::UPDATED,
                    json!({"change": "timeout", "set_timeout": new.end_at}),
                );
            }
            _ => {}
        }
        let (before, after) = (&old.spec, &new.spec);
        if before.network != after.network {
            let network = &after.network;
            let data = json!({
                "change": "network",
                "allow_internet_access": network.allow_internet_access,
                "allow_out": network.allow_out,
                "deny_out": network.deny_out,
                "rules": Vec::from_iter(network.rules.keys()),
                "secrets": Vec::from_iter(network.secrets.keys()),
            });
            self.lifecycle(new, kind::UPDATED, data);
        }
        if before.metadata != after.metadata {
            self.updated(new, "metadata");
        }
        if before.retention_seconds != after.retention_seconds {
            self.updated(new, "retention");
        }
    }

    /// `change` is one word, such as `rollback`.
    pub fn updated(&self, record: &SandboxRecord, change: &str) {
        self.lifecycle(record, kind::UPDATED, json!({"change": change}));
    }

    pub fn checkpointed(&self, record: &SandboxRecord, keep: Keep) {
        self.lifecycle(record, kind::CHECKPOINTED, json!({"memory": keep == Keep::Memory}));
    }

    /// `cause` is one word, and `reason` a sentence.
    pub fn ended(&self, record: &SandboxRecord, cause: &str, reason: &str) {
        let data = json!({
            "kill_reason": if cause == "kill" { "request" } else { cause },
            "reason": reason,
            "execution": (!record.seems_paused()).then(|| execution(record)),
        });
        self.lifecycle(record, kind::KILLED, data);
    }

    fn lifecycle(&self, record: &SandboxRecord, kind: &str, mut data: Value) {
        data["sandbox_metadata"] = json!(record.spec.metadata);
        if [kind::CREATED, kind::KILLED].contains(&kind) {
            let started_at = record.first_start.as_ref().map_or(record.started_at, |it| it.at);
            data["started_at"] = json!(started_at);
            data["vcpu_count"] = record.cpus.into();
            (data["memory_mb"], data["disk_mb"]) =
                (record.memory_mib.into(), record.disk_mib.into());
        }
        data.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
        let mut event = Event::new(&record.team, &record.id, kind, data).by(asker());
        event.details.template_id.clone_from(&record.template_id);
        event.details.build_id.clone_from(&record.build_id);
        self.add(event);
    }
}

fn execution(record: &SandboxRecord) -> Value {
    json!({
        "started_at": record.started_at,
        "vcpu_count": record.cpus,
        "memory_mb": record.memory_mib,
        "execution_time": now().as_millisecond() - record.started_at.as_millisecond(),
    })
}
