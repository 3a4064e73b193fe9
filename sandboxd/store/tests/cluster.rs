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

async fn collect(store: &Store, kept_for: Duration) -> Vec<String> {
    store.collect_artifacts(&mut String::new()).await.unwrap();
    store.collect_files(kept_for).await.unwrap().0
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
    assert!(collect(&store, Duration::ZERO).await.is_empty());
    assert!(!store.add_replica("a", false).await.unwrap());
    store.remove_replica("b").await.unwrap();
    assert!(collect(&store, HOUR).await.is_empty());
    assert_eq!(collect(&store, Duration::ZERO).await, std::slice::from_ref(&folder));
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
            collect(&collector, Duration::ZERO).await;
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

#[tokio::test]
async fn a_node_reads_the_changes_of_state_and_not_those_of_load() {
    let Some(url) = new_database().await else { return };
    let (one, two) = (join(&url, "one", HOUR).await, join(&url, "two", HOUR).await);
    let mut number = 0;
    let mut changes = async || {
        let changes = one.node_changes(number, &[]).await.unwrap();
        number = number.max(changes.number);
        Vec::from_iter(changes.nodes.into_iter().map(|(name, it)| (name, it.map(|it| it.is_up))))
    };
    assert_eq!(changes().await.len(), 2);
    for (is_ready, load_percent, is_news) in [(false, 0, true), (true, 0, true), (true, 50, false)]
    {
        two.renew("two", HOUR, &Report { is_ready, load_percent, ..Report::default() })
            .await
            .unwrap();
        assert_eq!(changes().await.len(), usize::from(is_news));
    }
    let asked = one.node_changes(u64::MAX, &["two".into()]).await.unwrap().nodes;
    assert_eq!(asked[0].1.as_ref().unwrap().report.load_percent, 50);
    two.leave("two").await.unwrap();
    assert_eq!(changes().await, [("two".into(), Some(false))]);
    assert!(one.remove_node("two").await.unwrap());
    assert_eq!(changes().await, [("two".into(), None)]);
}

#[tokio::test]
async fn the_replicas_of_an_artifact_fetch_it_as_a_binary_tree() {
    let Some(url) = new_database().await else { return };
    add(&join(&url, "0", HOUR).await, "a", "file").await;
    for number in 1..8 {
        let store = join(&url, &number.to_string(), HOUR).await;
        store.add_replica("a", false).await.unwrap();
        assert_eq!(store.upstream_replica("a").await.unwrap(), Some((number / 2).to_string()));
        store.close().await;
    }
}

#[tokio::test]
async fn an_extent_is_reused_only_when_no_node_may_be_writing_or_mapping_it() {
    let Some(url) = new_database().await else { return };
    let (one, two) = (join(&url, "one", HOUR).await, join(&url, "two", HOUR).await);
    let allocate =
        async |store: &Store, file| store.allocate_extent("device", 2..10, file, 4).await.unwrap();
    let use_extent = async |store: &Store, file| {
        store.use_extent("device", file).await.unwrap();
        store.own_extents("device").await.unwrap().into_iter().find(|it| it.file == file)
    };
    assert_eq!(allocate(&one, "a").await.unwrap().start, 2);
    assert_eq!((allocate(&two, "a").await, use_extent(&two, "a").await), (None, None));

    // The writer is down, but may only be cut off.
    one.leave("one").await.unwrap();
    let extent = allocate(&two, "a").await.unwrap();
    assert_eq!((extent.start, allocate(&two, "b").await), (6, None));
    two.finish_extent(&extent.id).await.unwrap();
    assert!(two.remove_node("one").await.unwrap());
    assert_eq!(allocate(&two, "b").await, None);
    let one = join(&url, "one", HOUR).await;
    assert_eq!(allocate(&one, "b").await.unwrap().start, 2);

    let three = join(&url, "three", HOUR).await;
    assert_eq!(use_extent(&three, "a").await.unwrap().id, extent.id);
    two.release_extent(&extent.id).await.unwrap();
    assert_eq!(allocate(&two, "c").await, None);
    three.release_extent(&extent.id).await.unwrap();
    assert_eq!(allocate(&two, "c").await.unwrap().start, 6);
    assert_eq!(use_extent(&three, "a").await, None);
}

#[tokio::test(flavor = "multi_thread")]
async fn claims_at_once_on_many_nodes_take_exactly_the_quota() {
    let Some(url) = new_database().await else { return };
    let nodes = [join(&url, "one", HOUR).await, join(&url, "two", HOUR).await];
    let (team, allowed) =
        (new_team(&nodes[0]).await, Running { sandboxes: 7, cpus: 99, memory_mib: 9999 });
    let create = |number: u32| {
        let (store, team) = (nodes[number as usize % 2].clone(), team.clone());
        tokio::spawn(async move {
            let id = number.to_string();
            let claim = Claim {
                number: number.into(),
                team: &team,
                sandbox: Some(&id),
                cpus: 1,
                memory_mib: 512,
            };
            if let Some(refusal) = store.claim(claim, allowed).await.unwrap() {
                assert_eq!((refusal.quota, refusal.used.sandboxes), (Quota::Sandboxes, 7));
                return false;
            }
            let row =
                SandboxRecord { node: store.node().into(), paused: None, ..record(&team, &id, 1) };
            store.insert_sandbox(&row).await.unwrap();
            true
        })
    };
    let created = futures_util::future::try_join_all((0..60).map(create)).await.unwrap();
    assert_eq!(created.into_iter().filter(|it| *it).count(), 7);
}

#[tokio::test]
async fn a_teams_totals_follow_its_rows_and_claims() {
    let Some(url) = new_database().await else { return };
    let (one, two) = (join(&url, "one", HOUR).await, join(&url, "two", HOUR).await);
    let (team, allowed) =
        (new_team(&one).await, Running { sandboxes: 2, cpus: 4, memory_mib: 9999 });
    let totals = async || {
        let Running { sandboxes, cpus, .. } = one.running_in_cluster(None).await.unwrap()[&team];
        (sandboxes, cpus, one.count_stored(&team).await.unwrap())
    };
    let claim = async |store: &Store, number, sandbox, cpus| {
        let claim = Claim { number, team: &team, sandbox, cpus, memory_mib: 512 };
        store.claim(claim, allowed).await.unwrap().map(|it| (it.quota, it.used.cpus))
    };
    // It is idle, so it keeps its share, and needs no claim to resume.
    let mut row = SandboxRecord { node: "one".into(), ..record(&team, "a", 1) };
    one.insert_sandbox(&row).await.unwrap();
    assert_eq!((claim(&two, 1, None, 1).await, totals().await), (None, (2, 2, 1)));
    assert_eq!((claim(&one, 1, Some("a"), 1).await, totals().await), (None, (2, 2, 1)));

    assert_eq!(claim(&one, 2, Some("a"), 4).await, Some((Quota::Cpus, 1)));
    assert_eq!((claim(&one, 3, Some("a"), 3).await, totals().await), (None, (2, 4, 1)));
    let idle = row.paused.take().unwrap();
    row.cpus = 3;
    one.update_sandbox(&row).await.unwrap();
    one.release_claims(9, &[]).await.unwrap();
    two.release_claims(9, &[1]).await.unwrap();
    assert_eq!(totals().await, (2, 4, 0));

    two.leave("two").await.unwrap();
    one.inherit().await.unwrap();
    row.paused = Some(Paused { cause: Cause::Owner, ..idle });
    one.update_sandbox(&row).await.unwrap();
    for name in ["x", "x", "y"] {
        one.name_snapshot(&named(&team, name)).await.unwrap();
    }
    assert_eq!(totals().await, (0, 0, 3));
    one.end_sandbox(&row, "killed").await.unwrap();
    one.unname_snapshots(&team, "x", None).await.unwrap();
    assert_eq!(totals().await, (0, 0, 1));

    for (store, bytes) in [(&one, 5), (&two, 70), (&two, 30)] {
        store.put_storage(&team, bytes, SnapshotCount::default()).await.unwrap();
    }
    assert_eq!(one.stored_elsewhere().await.unwrap()[&team].on_nodes, 30);
    assert!(one.remove_node("two").await.unwrap());
    assert_eq!(one.stored_elsewhere().await.unwrap()[&team].on_nodes, 0);
    one.set_team_state(&team, TeamState::Removed).await.unwrap();
    assert!(one.purge_team(&team).await.unwrap());
    one.count_bucket().await.unwrap();
    assert!(one.stored_elsewhere().await.unwrap().is_empty());
}
