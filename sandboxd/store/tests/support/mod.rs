//! Databases and rows for the tests.

use std::io::Write;

use jiff::Timestamp;
use sandboxd_store::*;

/// The URL of an empty database on the PostgreSQL that `./dev unit` starts.
pub async fn new_database() -> Option<String> {
    let Ok(url) = std::env::var("SANDBOXD_TEST_DATABASE_URL") else {
        // Past the harness, which hides what a passing test prints.
        writeln!(std::io::stderr(), "skipped: SANDBOXD_TEST_DATABASE_URL is not set").unwrap();
        return None;
    };
    let (server, name) =
        (sqlx::PgPool::connect(&url).await.unwrap(), format!("t{}", random_hex::<8>()));
    let create = sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}"));
    sqlx::raw_sql(create).execute(&server).await.unwrap();
    Some(format!("{}/{name}", url.rsplit_once('/').unwrap().0))
}

pub async fn new_team(store: &Store) -> TeamId {
    let key = Store::generate_key();
    store.add_key("one", &key).await.unwrap();
    store.key(key.as_bytes()).await.unwrap().unwrap().team_id
}

pub fn named(team: &TeamId, name: &str) -> NamedSnapshot {
    NamedSnapshot {
        team: team.clone(),
        name: name.into(),
        tag: "default".into(),
        snapshot_id: name.into(),
        build_id: "build".into(),
        sandbox_id: "sandbox".into(),
        env: [("A".into(), "b".into())].into(),
        created_at: Timestamp::UNIX_EPOCH,
        expires_at: None,
        details: Default::default(),
    }
}

pub fn record(team: &TeamId, id: &str, second: i64) -> SandboxRecord {
    SandboxRecord {
        first_start: Some(StartRecord {
            at: Timestamp::UNIX_EPOCH,
            kind: "standby".into(),
            millis: 1.5,
            parent: Some("p".into()),
            ancestors: vec!["g".into()],
        }),
        id: id.into(),
        team: team.clone(),
        node: String::new(),
        epoch: 0,
        template_id: "base".into(),
        build_id: "build".into(),
        hypervisor: "qemu".into(),
        envd_version: "0.6.4".into(),
        cpus: 1,
        memory_mib: 512,
        disk_mib: 1024,
        slot: 7,
        lease: "lease".into(),
        access_token: Some("token".into()),
        traffic_token: None,
        spec: SandboxSpec {
            metadata: [("it's".into(), "\"; DROP TABLE teams; --".into())].into(),
            network: Network { deny_out: vec!["0.0.0.0/0".into()], ..Network::default() },
            auto_pause: Some(Keep::Disk),
            ..SandboxSpec::default()
        },
        base: Some(Base { snapshot: id.into(), is_own: true, is_mapped: false }),
        paused: Some(Paused {
            at: Timestamp::UNIX_EPOCH,
            cause: Cause::Idle,
            keep: Keep::Memory,
            fault: None,
            timeout: Default::default(),
            is_unsaved: false,
            is_frozen: false,
        }),
        idempotency_key: None,
        request_digest: None,
        started_at: Timestamp::from_second(second).unwrap(),
        end_at: Timestamp::from_second(second + 300).unwrap(),
        ended: None,
    }
}
