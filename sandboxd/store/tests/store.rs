//! The store, on a real database file.
#![cfg(test)]

use jiff::Timestamp;
use sandboxd_store::*;

async fn open() -> (tempfile::TempDir, Store, TeamId) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&folder.path().join("db")).await.unwrap();
    let key = Store::generate_key();
    store.add_key("one", &key).await.unwrap();
    let team = store.team_of_key(key.as_bytes()).await.unwrap().unwrap();
    (folder, store, team)
}

fn record(team: &TeamId, id: &str, second: i64) -> SandboxRecord {
    SandboxRecord {
        birth: Some(Birth {
            at: Timestamp::UNIX_EPOCH,
            kind: "standby".into(),
            millis: 1.5,
            parent: Some("p".into()),
        }),
        id: id.into(),
        team: team.clone(),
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
        metadata: [("it's".into(), "\"; DROP TABLE teams; --".into())].into(),
        network: Network { deny_out: vec!["0.0.0.0/0".into()], ..Network::default() },
        env: [("SECRET".into(), "s".into())].into(),
        lifecycle: Lifecycle { auto_pause: Some(Keep::Disk), ..Lifecycle::default() },
        base: Some(Base { snapshot: id.into(), is_own: true, is_mapped: false }),
        paused: Some(Paused {
            at: Timestamp::UNIX_EPOCH,
            cause: Cause::Idle,
            keep: Keep::Memory,
            fault: None,
        }),
        idempotency_key: None,
        request_digest: None,
        started_at: Timestamp::from_second(second).unwrap(),
        end_at: Timestamp::from_second(second + 300).unwrap(),
        ended: None,
    }
}

#[tokio::test]
async fn pages_cover_every_sandbox_once_even_when_start_times_tie() {
    let (_folder, store, team) = open().await;
    let records = [("a", 1), ("b", 2), ("c", 2), ("d", 2), ("e", 3)]
        .map(|(id, second)| record(&team, id, second));
    for record in &records {
        store.insert_sandbox(record).await.unwrap();
    }
    for oldest_first in [true, false] {
        let (mut filter, mut seen) = (Filter { oldest_first, ..Filter::default() }, Vec::new());
        while let page = store.sandboxes(&team, &filter, 2).await.unwrap()
            && let Some(last) = page.last()
        {
            filter.after = Some(Cursor { started_at: last.started_at, id: last.id.clone() });
            seen.extend(page);
        }
        if !oldest_first {
            seen.reverse();
        }
        assert_eq!(seen, records);
    }
}

#[tokio::test]
async fn an_ended_sandbox_keeps_its_first_reason_and_no_token_until_it_is_forgotten() {
    let (_folder, store, team) = open().await;
    for id in ["old", "new", "running"] {
        store.insert_sandbox(&record(&team, id, 1)).await.unwrap();
    }
    for (id, reason) in [("old", "first"), ("new", "first"), ("new", "second")] {
        store.end_sandbox(&record(&team, id, 1), reason).await.unwrap();
    }
    store.forget_ended(Timestamp::UNIX_EPOCH, 1).await.unwrap();
    assert_eq!(store.sandbox("old").await.unwrap(), None);
    let ended = store.sandbox("new").await.unwrap().unwrap();
    assert_eq!((ended.ended.unwrap().reason.as_str(), ended.access_token), ("first", None));
    assert!(ended.env.is_empty());
    assert_eq!(store.snapshots_in_use().await.unwrap(), ["running".to_owned()].into());

    store.forget_ended(Timestamp::MAX, 100).await.unwrap();
    assert_eq!(store.sandbox("new").await.unwrap(), None);
    assert_eq!(store.all_sandboxes().await.unwrap(), [record(&team, "running", 1)]);
}

#[tokio::test]
async fn a_database_from_a_later_release_is_refused() {
    let (folder, _store, _) = open().await;
    let path = folder.path().join("db");
    let pool = sqlx::SqlitePool::connect(path.to_str().unwrap()).await.unwrap();
    let insert = "INSERT INTO _sqlx_migrations (version, description, success, checksum, \
        execution_time) VALUES (9999, '', TRUE, x'00', 0)";
    sqlx::query(insert).execute(&pool).await.unwrap();
    let error = Store::open(&path).await.unwrap_err().to_string();
    assert!(error.contains("newer sandboxd (schema 9999)"), "{error}");
}

#[tokio::test]
async fn a_sandbox_from_schema_1_is_still_there_after_the_migration() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let pool = sqlx::SqlitePool::connect(&format!("{}?mode=rwc", path.display())).await.unwrap();
    sqlx::migrate!().run_to(1, &pool).await.unwrap();
    let rows = "INSERT INTO teams VALUES ('t', 'one', 0); INSERT INTO sandboxes \
        VALUES ('a', 't', 'base', 'build', 'qemu', '0.6.4', 1, 512, 1024, 7, 'lease', 'token', \
        NULL, '{}', '{}', NULL, NULL, 1, 2, NULL, NULL)";
    sqlx::raw_sql(rows).execute(&pool).await.unwrap();
    let found = Store::open(&path).await.unwrap().sandbox("a").await.unwrap().unwrap();
    assert_eq!(
        (found.slot, found.base, found.paused, found.lifecycle),
        (7, None, None, Lifecycle::default())
    );
}

#[tokio::test]
async fn a_tag_stays_with_the_build_that_was_asked_for_last() {
    let (_folder, store, team) = open().await;
    let build = |id: &str, second| BuildRecord {
        id: id.into(),
        team: team.clone(),
        name: "app".into(),
        tags: vec!["default".into()],
        created_at: Timestamp::from_second(second).unwrap(),
        ..BuildRecord::default()
    };
    for build in [build("new", 2), build("old", 1)] {
        store.add_build(&build).await.unwrap();
        store.finish_build(&build, &build.id, "").await.unwrap();
    }
    // Old records make way for these, but not one that has a tag.
    for second in 3..110 {
        store.add_build(&build(&second.to_string(), second)).await.unwrap();
    }
    assert_eq!(store.tagged_folders().await.unwrap(), ["new".into()].into());
    assert_eq!(store.builds(&team, "app").await.unwrap().len(), 101);
    assert!(!store.add_tags("old", &["v1".into()]).await.unwrap());
    assert!(store.delete_user_template(&team, "app").await.unwrap());
    assert!(store.tagged_folders().await.unwrap().is_empty());
}

#[tokio::test]
async fn a_full_cache_loses_what_was_used_longest_ago() {
    let (_folder, store, team) = open().await;
    for key in ["a", "b", "c"] {
        store.cache(&team, key, key, 10).await.unwrap();
    }
    assert_eq!(store.cached(&team, "a").await.unwrap().as_deref(), Some("a"));
    assert_eq!(
        store.trim_cache(Timestamp::UNIX_EPOCH, 20).await.unwrap(),
        ["a".into(), "c".into()].into()
    );
    assert!(store.trim_cache(Timestamp::MAX, 20).await.unwrap().is_empty());
}
