//! A sandbox as E2B's clients expect to see it. They fail on a missing key, even a null one.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sandboxd_snapshot::Isolation;
use sandboxd_store::SandboxRecord;
use serde::Serialize;
use serde_json::{Value, json};

use super::durable::Durable;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Names {
    #[serde(rename = "sandboxID")]
    sandbox_id: String,
    #[serde(rename = "templateID")]
    template_id: String,
    alias: String,
    /// Deprecated, and still required.
    #[serde(rename = "clientID")]
    client_id: &'static str,
    envd_version: String,
    /// This one is ours.
    isolation: Isolation,
}

impl Names {
    fn of(record: &SandboxRecord) -> Self {
        Self {
            sandbox_id: record.id.clone(),
            template_id: record.template_id.clone(),
            alias: record.template_id.clone(),
            client_id: "sandboxd",
            envd_version: record.envd_version.clone(),
            isolation: Isolation::of(&record.hypervisor),
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
struct Access {
    domain: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    envd_access_token: Option<String>,
    traffic_access_token: Option<String>,
}

impl Access {
    fn of(record: &SandboxRecord, domain: &str) -> Self {
        Self {
            domain: domain.to_owned(),
            envd_access_token: record.access_token.clone(),
            traffic_access_token: record.traffic_token.clone(),
        }
    }
}

/// The answer to create and connect.
#[derive(Debug, Serialize)]
pub struct Connection {
    #[serde(flatten)]
    names: Names,
    #[serde(flatten)]
    access: Access,
}

impl Connection {
    pub fn of(record: &SandboxRecord, domain: &str) -> Self {
        Self { names: Names::of(record), access: Access::of(record, domain) }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Listed {
    #[serde(flatten)]
    names: Names,
    state: &'static str,
    started_at: Timestamp,
    end_at: Timestamp,
    cpu_count: u32,
    #[serde(rename = "memoryMB")]
    memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    disk_size_mb: u32,
    metadata: BTreeMap<String, String>,
    /// This one is ours.
    #[serde(rename = "parentID")]
    parent_id: Option<String>,
    /// So is this: what went wrong, if that is why it is paused.
    paused_reason: Option<String>,
    /// So are these two, which only a cluster has.
    #[serde(skip_serializing_if = "String::is_empty")]
    node: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    durable: Option<bool>,
    paused_retention_seconds: Option<u32>,
    expires_at: Option<Timestamp>,
}

impl Listed {
    pub fn of(record: &SandboxRecord, durable: &Durable) -> Self {
        Self {
            names: Names::of(record),
            state: if record.seems_paused() { "paused" } else { "running" },
            started_at: record.started_at,
            end_at: record
                .paused
                .as_ref()
                .filter(|_| record.seems_paused())
                .map_or(record.end_at, |paused| paused.at),
            cpu_count: record.cpus,
            memory_mb: record.memory_mib,
            disk_size_mb: record.disk_mib,
            metadata: record.metadata.clone(),
            parent_id: record.birth.as_ref().and_then(|birth| birth.parent.clone()),
            paused_reason: record.paused.as_ref().and_then(|paused| paused.fault.clone()),
            node: record.node.clone(),
            durable: durable.has_sandbox(record),
            paused_retention_seconds: record.lifecycle.retention_seconds,
            expires_at: record.expires_at(),
        }
    }
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Detail {
    #[serde(flatten)]
    listed: Listed,
    #[serde(flatten)]
    access: Access,
    allow_internet_access: Option<bool>,
    network: Value,
    lifecycle: Value,
}

impl Detail {
    pub fn of(record: &SandboxRecord, domain: &str, durable: &Durable) -> Self {
        let settings = &record.network;
        let mut network = json!({
            "allowPublicTraffic": record.traffic_token.is_none(),
            "exposeLocalhostPorts": !settings.hide_localhost_ports,
            "allowOut": settings.allow_out,
            "denyOut": settings.deny_out,
        });
        if let Some(mask) = &settings.mask_request_host {
            network["maskRequestHost"] = json!(mask);
        }
        Self {
            listed: Listed::of(record, durable),
            access: Access::of(record, domain),
            allow_internet_access: settings.allow_internet_access,
            network,
            lifecycle: json!({
                "onTimeout": record.lifecycle.auto_pause.map_or("kill", |_| "pause"),
                "autoResume": record.lifecycle.auto_resume,
            }),
        }
    }
}
