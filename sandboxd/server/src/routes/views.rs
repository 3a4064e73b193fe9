//! Turns what the database and the guest hold into the API's types.

use sandboxd_api as api;
use sandboxd_snapshot::{Isolation, MemoryUse};
use sandboxd_store::{BuildStatus, SandboxRecord, VolumeMount};

use super::durable::Durable;
use crate::app::App;
use crate::keys::Key;

pub fn connection(record: &SandboxRecord, app: &App, key: &Key) -> api::Connection {
    api::Connection { identity: identity(record), access: access(record, app, key) }
}

pub fn listed(record: &SandboxRecord, durable: &Durable) -> api::ListedSandbox {
    let paused_at = record.paused.as_ref().filter(|_| record.seems_paused()).map(|it| it.at);
    let first_start = record.first_start.iter();
    api::ListedSandbox {
        identity: identity(record),
        state: paused_at.map_or(api::SandboxState::Running, |_| api::SandboxState::Paused),
        started_at: record.started_at,
        end_at: paused_at.unwrap_or(record.end_at),
        cpu_count: record.cpus,
        memory_mb: record.memory_mib,
        disk_size_mb: record.disk_mib,
        metadata: record.spec.metadata.clone(),
        parent_id: record.first_start.as_ref().and_then(|first_start| first_start.parent.clone()),
        ancestor_ids: first_start
            .flat_map(|it| it.parent.iter().chain(&it.ancestors))
            .cloned()
            .collect(),
        paused_reason: record.paused.as_ref().and_then(|paused| paused.fault.clone()),
        node: Some(record.node.clone()).filter(|name| !name.is_empty()),
        durable: durable.has_sandbox(record),
        paused_retention_seconds: record.spec.retention_seconds,
        expires_at: record.expires_at(),
        volume_mounts: record.spec.volumes.iter().map(volume_mount).collect(),
    }
}

fn volume_mount(mount: &VolumeMount) -> api::VolumeMount {
    let (name, path) = (mount.name.clone(), mount.path.clone());
    api::VolumeMount { name, path, read_only: Some(mount.is_read_only) }
}

pub fn detail(
    record: &SandboxRecord,
    app: &App,
    key: &Key,
    durable: &Durable,
) -> api::SandboxDetail {
    let (network, spec) = (&record.spec.network, &record.spec);
    api::SandboxDetail {
        listed: listed(record, durable),
        access: access(record, app, key),
        allow_internet_access: network.allow_internet_access,
        network: super::network::view(record, key),
        lifecycle: api::Lifecycle {
            on_timeout: spec.auto_pause.map_or(api::OnTimeout::Kill, |_| api::OnTimeout::Pause),
            auto_resume: spec.auto_resume,
        },
        browser: !spec.no_browser,
        history: spec.history,
        browser_group: spec.browser_group.clone(),
    }
}

fn identity(record: &SandboxRecord) -> api::Identity {
    api::Identity {
        sandbox_id: record.id.clone(),
        template_id: record.template_id.clone(),
        alias: record.template_id.clone(),
        client_id: "sandboxd".into(),
        envd_version: record.envd_version.clone(),
        isolation: isolation(Isolation::of(&record.hypervisor)),
    }
}

fn access(record: &SandboxRecord, app: &App, key: &Key) -> api::Access {
    api::Access {
        domain: app.domain.clone(),
        node_url: app.node.as_ref().and_then(|node| node.url_of(&record.node)),
        envd_access_token: record.access_token.as_deref().map(|secret| key.token(secret)),
        traffic_access_token: record.traffic_token.as_deref().map(|secret| key.token(secret)),
    }
}

pub fn isolation(isolation: Isolation) -> api::Isolation {
    match isolation {
        Isolation::Vm => api::Isolation::Vm,
        Isolation::Container => api::Isolation::Container,
    }
}

pub fn memory(measured: MemoryUse) -> api::Memory {
    api::Memory {
        guest_private_bytes: measured.guest_private_bytes,
        guest_shared_bytes: measured.guest_shared_bytes,
        private_bytes: measured.private_bytes,
        proportional_bytes: measured.proportional_bytes,
        page_table_bytes: measured.page_table_bytes,
        saved_bytes: measured.saved_bytes,
    }
}

pub fn build_status(status: BuildStatus) -> api::BuildStatus {
    match status {
        BuildStatus::Waiting => api::BuildStatus::Waiting,
        BuildStatus::Building => api::BuildStatus::Building,
        BuildStatus::Ready => api::BuildStatus::Ready,
        BuildStatus::Error => api::BuildStatus::Error,
    }
}

/// The guest and the database number the levels in this order.
pub fn level(number: u8) -> api::Level {
    match number {
        0 => api::Level::Debug,
        1 => api::Level::Info,
        2 => api::Level::Warn,
        _ => api::Level::Error,
    }
}
