//! Leases and the collection of artifacts, with several nodes on a real PostgreSQL.
#![cfg(test)]

mod support;

use std::time::Duration;

use sandboxd_store::*;
use support::{named, new_database, new_team, record};

const HOUR: Duration = Duration::from_secs(3600);

fn candidate(id: &str) -> Candidate {
    Candidate { folder_id: id.into(), session: id.into(), address: id.into(), machine: ().into() }
}

async fn join(url: &str, name: &str, lease: Duration) -> Store {
    let store = Store::connect(url, name).await.unwrap();
    store.join(&candidate(name), lease).await.unwrap();
    store
}

async fn add(store: &Store, id: &str, file: &str) {
    store.add_artifact(&Artifact { id: id.into(), ..Artifact::default() }).await.unwrap();
    let (path, chunks, folder) = Default::default();
    let file = FileRecord { path, id: file.into(), chunks, bytes: 100, folder, is_stored: false };
    store.describe(id, &[file]).await.unwrap();
}

#[tokio::test]
async fn a_node_keeps_its_sandboxes_until_it_is_found_down_and_never_gets_them_back() {
    let Some(url) = new_database().await else { return };
    let (one, two) = (join(&url, "one", Duration::ZERO).await, join(&url, "two", HOUR).await);
    let sandbox = SandboxRecord { node: "one".into(), ..record(&new_team(&one).await, "a", 1) };
    one.insert_sandbox(&sandbox).await.unwrap();
    assert!(one.join(&candidate("another folder"), HOUR).await.is_err());

    assert!(two.find_down(HOUR).await.unwrap().is_empty());
    two.inherit().await.unwrap();
    assert!(one.renew("one", Duration::ZERO, &Report::default()).await.unwrap());
    one.update_sandbox(&sandbox).await.unwrap();

    assert_eq!(two.find_down(Duration::ZERO).await.unwrap(), ["one"]);
    assert!(!two.remove_node("one").await.unwrap());
    two.inherit().await.unwrap();
    assert!(!one.renew("one", HOUR, &Report::default()).await.unwrap());
    one.join(&candidate("one"), HOUR).await.unwrap();
    assert!(one.update_sandbox(&sandbox).await.is_err());
    assert_eq!(two.own_sandbox_ids().await.unwrap(), ["a".into()].into());
}

#[tokio::test]
async fn a_file_goes_when_no_artifact_has_had_it_for_long_enough() {
    let Some(url) = new_database().await else { return };
    let store = join(&url, "one", HOUR).await;
    for id in ["a", "b"] {
        add(&store, id, "shared").await;
    }
    let folder = store.files("a").await.unwrap().remove(0).folder;
    store.remove_replica("a").await.unwrap();
    assert!(store.collect_artifacts(Duration::ZERO).await.unwrap().is_empty());
    assert!(!store.add_replica("a", false).await.unwrap());
    store.remove_replica("b").await.unwrap();
    assert!(store.collect_artifacts(HOUR).await.unwrap().is_empty());
    assert_eq!(
        store.collect_artifacts(Duration::ZERO).await.unwrap(),
        std::slice::from_ref(&folder)
    );
    add(&store, "c", "shared").await;
    assert_ne!(store.files("c").await.unwrap()[0].folder, folder);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_collection_takes_a_artifact_on_its_way_from_a_holder_to_a_name() {
    let Some(url) = new_database().await else { return };
    let (one, two) = (join(&url, "one", HOUR).await, join(&url, "two", HOUR).await);
    let (team, collector) = (new_team(&one).await, two.clone());
    let collecting = tokio::spawn(async move {
        loop {
            collector.collect_artifacts(Duration::ZERO).await.unwrap();
        }
    });
    for id in (0..150).map(|round| round.to_string()) {
        add(&one, &id, "shared").await;
        one.remove_replica(&id).await.unwrap();
        // It is garbage now, so this may come too late. If it doesn't, the artifact must stay.
        if two.add_replica(&id, true).await.unwrap() {
            two.name_snapshot(&named(&team, &id)).await.unwrap();
            two.remove_replica(&id).await.unwrap();
            assert_eq!(two.files(&id).await.unwrap().len(), 1);
            two.unname_snapshots(&team, &id, None).await.unwrap();
        }
    }
    assert!(!collecting.is_finished());
}

#[tokio::test]
async fn no_connection_to_a_read_only_server_stays_in_the_pool() {
    let Some(url) = new_database().await else { return };
    let store = Store::connect(&url, "a").await.unwrap();
    let (server, name) = url.rsplit_once('/').unwrap();
    let admin = sqlx::PgPool::connect(&format!("{server}/postgres")).await.unwrap();
    let run = async |sql| sqlx::raw_sql(sqlx::AssertSqlSafe(sql)).execute(&admin).await.unwrap();
    run(format!("ALTER DATABASE {name} SET default_transaction_read_only = on")).await;
    let others = format!("FROM pg_stat_activity WHERE datname = '{name}'");
    run(format!("SELECT pg_terminate_backend(pid, 5000) {others}")).await;
    assert!(store.add_key("team", &Store::generate_key()).await.unwrap_err().is_unavailable());

    // As when the address leads to the new primary, only new connections can write.
    run(format!("ALTER DATABASE {name} RESET default_transaction_read_only")).await;
    store.add_key("team", &Store::generate_key()).await.unwrap();
}
