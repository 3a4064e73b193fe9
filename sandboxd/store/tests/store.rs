//! One suite, on a real SQLite file and on a real PostgreSQL.
#![cfg(test)]

mod support;

use jiff::Timestamp;
use sandboxd_store::*;
use support::{named, new_database, new_team, record};

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod sqlite {
            $(#[tokio::test]
            async fn $test() {
                let folder = tempfile::tempdir().unwrap();
                let store = super::Store::open(&folder.path().join("db")).await.unwrap();
                super::$test(store.clone(), super::new_team(&store).await).await;
            })*
        }

        mod postgres {
            $(#[tokio::test]
            async fn $test() {
                let Some(url) = super::new_database().await else { return };
                let store = super::Store::connect(&url, "").await.unwrap();
                super::$test(store.clone(), super::new_team(&store).await).await;
            })*
        }
    };
}

on_both![
    pages_cover_every_sandbox_once_even_when_start_times_tie,
    an_ended_sandbox_keeps_its_first_reason_and_no_token_until_it_is_forgotten,
    a_tag_stays_with_the_build_that_was_asked_for_last,
    a_full_cache_loses_what_was_used_longest_ago,
    a_filter_finds_what_lies_beyond_its_first_batch,
    every_filter_finds_what_a_look_at_each_sandbox_finds,
    a_page_ends_early_when_its_metadata_is_large,
    only_sandboxes_that_cannot_rest_are_active_and_the_others_have_deadlines,
    a_nul_in_users_text_is_no_error,
    an_earlier_owner_changes_nothing,
    quotas_change_one_at_a_time_and_use_adds_up,
    logs_and_names_of_snapshots_come_in_pages,
    a_snapshots_name_expires_unless_it_is_given_again,
    changed_labels_are_found_and_old_ones_are_not,
    a_removed_team_goes_with_its_last_sandbox,
];

async fn pages_cover_every_sandbox_once_even_when_start_times_tie(store: Store, team: TeamId) {
    let records = [("a", 1), ("b", 2), ("c", 2), ("d", 2), ("e", 3)]
        .map(|(id, second)| record(&team, id, second));
    for record in &records {
        store.insert_sandbox(record).await.unwrap();
    }
    for oldest_first in [true, false] {
        let (mut filter, mut seen) = (Filter { oldest_first, ..Filter::default() }, Vec::new());
        while let page = store.sandboxes(&team, &filter, 2).await.unwrap().records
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

async fn an_ended_sandbox_keeps_its_first_reason_and_no_token_until_it_is_forgotten(
    store: Store,
    team: TeamId,
) {
    for id in ["old", "new", "running"] {
        let mut record = record(&team, id, 1);
        record.spec.env = [("SECRET".into(), "s".into())].into();
        store.insert_sandbox(&record).await.unwrap();
    }
    for (id, reason) in [("old", "first"), ("new", "first"), ("new", "second")] {
        store.end_sandbox(&record(&team, id, 1), reason).await.unwrap();
    }
    store.forget_ended(Timestamp::UNIX_EPOCH, 1).await.unwrap();
    assert_eq!(store.sandbox("old").await.unwrap(), None);
    let ended = store.sandbox("new").await.unwrap().unwrap();
    assert_eq!((ended.ended.unwrap().reason.as_str(), ended.access_token), ("first", None));
    assert_eq!(store.variables("new").await.unwrap(), None);
    store.update_sandbox(&record(&team, "running", 1)).await.unwrap();
    assert_eq!(store.variables("running").await.unwrap().unwrap()["SECRET"], "s");
    store
        .name_snapshot(&NamedSnapshot { build_id: "b".into(), ..named(&team, "n") })
        .await
        .unwrap();
    let among = ["old", "new", "running", "n"].map(String::from);
    assert_eq!(
        store.snapshots_in_use(&among).await.unwrap(),
        ["running".into(), "n".into()].into()
    );
    assert_eq!(store.builds_needed().await.unwrap(), ["b".into(), "build".into()].into());

    store.forget_ended(Timestamp::MAX, 100).await.unwrap();
    assert_eq!(store.sandbox("new").await.unwrap(), None);
    assert_eq!(store.active_sandboxes().await.unwrap(), [record(&team, "running", 1)]);
}

#[tokio::test]
async fn a_database_from_a_later_release_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    Store::open(&path).await.unwrap();
    let pool = sqlx::SqlitePool::connect(path.to_str().unwrap()).await.unwrap();
    let insert = "INSERT INTO _sqlx_migrations (version, description, success, checksum, \
        execution_time) VALUES (9999, '', TRUE, x'00', 0)";
    sqlx::query(insert).execute(&pool).await.unwrap();
    let error = format!("{:#}", Store::open(&path).await.unwrap_err());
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
        NULL, '{\"a\":\"b\"}', '{}', NULL, NULL, 1, 2, NULL, NULL)";
    sqlx::raw_sql(rows).execute(&pool).await.unwrap();
    let store = Store::open(&path).await.unwrap();
    store.index_labels().await.unwrap();
    let metadata = [("a".to_owned(), "b".to_owned())];
    let filter = Filter { metadata: metadata.clone().into(), ..Filter::default() };
    let found =
        store.sandboxes(&"t".to_owned().into(), &filter, 1).await.unwrap().records.remove(0);
    assert_eq!(
        (found.slot, found.base, found.paused, found.spec),
        (7, None, None, SandboxSpec { metadata: metadata.into(), ..SandboxSpec::default() })
    );
}

async fn a_tag_stays_with_the_build_that_was_asked_for_last(store: Store, team: TeamId) {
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
    // The one that came too late is found by its id, until the cache is emptied.
    assert_eq!(store.tags(&team, "app").await.unwrap().len(), 1);
    assert!(store.tagged_build(&team, "app", "old").await.unwrap().is_some());
    store.empty_cache(&team).await.unwrap();
    // Old records make way for these, but not one that has a tag.
    for second in 3..110 {
        store.add_build(&build(&second.to_string(), second)).await.unwrap();
    }
    let folders =
        Vec::from_iter((0..110).map(|it| it.to_string()).chain(["new".into(), "old".into()]));
    assert_eq!(store.tagged_among(&folders).await.unwrap(), ["new".into()].into());
    assert_eq!(store.builds(&team, "app").await.unwrap().len(), 101);
    assert!(!store.add_tags("old", &["v1".into()]).await.unwrap());

    for second in 90..110 {
        let id = second.to_string();
        store.finish_build(&build(&id, second), &id, "").await.unwrap();
    }
    store.trim_replaced_builds().await.unwrap();
    assert_eq!(store.tagged_among(&folders).await.unwrap().len(), 11);
    assert!(store.delete_user_template(&team, "app").await.unwrap());
    assert!(store.tagged_among(&folders).await.unwrap().is_empty());
}

async fn a_full_cache_loses_what_was_used_longest_ago(store: Store, team: TeamId) {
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

async fn a_filter_finds_what_lies_beyond_its_first_batch(store: Store, team: TeamId) {
    for second in 0..5 {
        let mut record = record(&team, &second.to_string(), second);
        record.spec.metadata = [("n".into(), second.to_string())].into();
        store.insert_sandbox(&record).await.unwrap();
    }
    let filter = Filter { metadata: vec![("n".into(), "0".into())], ..Filter::default() };
    assert_eq!(store.sandboxes(&team, &filter, 1).await.unwrap().records[0].id, "0");
}

async fn all_pages(store: &Store, team: &TeamId, mut filter: Filter, limit: usize) -> Vec<String> {
    let mut ids = Vec::new();
    loop {
        let page = store.sandboxes(team, &filter, limit).await.unwrap();
        ids.extend(page.records.into_iter().map(|record| record.id));
        let Some(next) = page.next else { return ids };
        filter.after = Some(next);
    }
}

async fn every_filter_finds_what_a_look_at_each_sandbox_finds(store: Store, team: TeamId) {
    let pair = |key: &str, value: usize| (key.to_owned(), value.to_string());
    let mut records = Vec::new();
    for n in 0..120 {
        let mut record = record(&team, &format!("s{n:03}"), i64::try_from(n / 4).unwrap());
        record.template_id = format!("t{}", n % 2);
        record.spec.metadata = [pair("three", n % 3), pair("five", n % 5)].into();
        // Too many to index one by one.
        record
            .spec
            .metadata
            .extend((0..40).filter(|_| n % 11 == 0).map(|k| pair(&k.to_string(), k)));
        match [None, Some(Cause::Idle), Some(Cause::Move)].get(n % 7) {
            Some(None) => record.paused = None,
            Some(&Some(cause)) => record.mark_paused(cause, Keep::Memory, None),
            None => record.mark_paused(Cause::Crash, Keep::Disk, Some(r#""cause":"idle""#.into())),
        }
        store.insert_sandbox(&record).await.unwrap();
        match n % 13 {
            0 => store.end_sandbox(&record, "why").await.unwrap(),
            _ => records.push(record),
        }
    }
    let paused = records.iter().filter(|it| it.seems_paused()).count();
    assert_eq!(store.count_seeming_paused(&team).await.unwrap() as usize, paused);
    let pairs = [pair("three", 1), pair("five", 2), pair("7", 7)];
    for case in 0..8 * 3 * 8 {
        let has = |bit: usize| case >> bit & 1 == 1;
        let filter = Filter {
            metadata: (0..3).filter(|&bit| has(bit)).map(|bit| pairs[bit].clone()).collect(),
            template_id: has(3).then(|| "t1".into()),
            started_after: has(4).then(|| Timestamp::from_second(9).unwrap()),
            oldest_first: has(5),
            is_paused: [None, Some(true), Some(false)][case >> 6],
            after: None,
        };
        let passes = |it: &&SandboxRecord| {
            filter.metadata.iter().all(|(key, value)| it.spec.metadata.get(key) == Some(value))
                && filter.template_id.as_ref().is_none_or(|id| *id == it.template_id)
                && filter.started_after.is_none_or(|time| time <= it.started_at)
                && filter.is_paused.is_none_or(|wanted| wanted == it.seems_paused())
        };
        let mut expected: Vec<_> = records.iter().filter(passes).map(|it| it.id.clone()).collect();
        if !filter.oldest_first {
            expected.reverse();
        }
        let limit = [7, 100, 20][case % 3];
        assert_eq!(all_pages(&store, &team, filter.clone(), limit).await, expected, "{filter:?}");
    }
}

async fn a_page_ends_early_when_its_metadata_is_large(store: Store, team: TeamId) {
    for second in 0..40 {
        let mut record = record(&team, &second.to_string(), second);
        record.spec.metadata = [("large".into(), "x".repeat(64 << 10))].into();
        store.insert_sandbox(&record).await.unwrap();
    }
    assert_eq!(store.sandboxes(&team, &Filter::default(), 100).await.unwrap().records.len(), 32);
    assert_eq!(all_pages(&store, &team, Filter::default(), 100).await.len(), 40);
}

async fn only_sandboxes_that_cannot_rest_are_active_and_the_others_have_deadlines(
    store: Store,
    team: TeamId,
) {
    let causes = [Cause::Owner, Cause::Idle, Cause::Move, Cause::Shutdown, Cause::Crash];
    let mut records = Vec::new();
    for n in 0..20 {
        let mut record = record(&team, &format!("s{n:02}"), 1);
        (record.spec.auto_pause, record.spec.retention_seconds) = (None, (n < 10).then_some(60));
        record.mark_paused(causes[n % 5], Keep::Memory, None);
        record.paused.as_mut().unwrap().is_unsaved = n % 10 == 9;
        // An insert records no deadline, and neither does an earlier release.
        store.insert_sandbox(&record).await.unwrap();
        records.push(record);
    }
    let ids = |wanted: fn(&SandboxRecord) -> bool| -> Vec<_> {
        records.iter().filter(|it| wanted(it)).map(|it| it.id.clone()).collect()
    };
    let active = store.active_sandbox_ids().await.unwrap();
    assert_eq!(active, ids(|it| !it.can_rest()).into_iter().collect());
    let timing_out = store.timing_out_while_paused("", 99).await.unwrap();
    assert_eq!(timing_out, ids(|it| it.paused_timeout() == PausedTimeout::Running));
    assert_eq!(store.count_own_paused().await.unwrap(), 20);
    assert_eq!(
        store.paused_tokens("s18", 9).await.unwrap(),
        [("s19".into(), team.clone(), Some("token".into()))]
    );

    assert!(store.index_deadlines().await.unwrap() && !store.index_deadlines().await.unwrap());
    records[0].spec.retention_seconds = Some(3600);
    store.update_sandbox(&records[0]).await.unwrap();
    store.end_sandbox(&records.remove(3), "why").await.unwrap();
    let due = |it: &SandboxRecord| Some(Due { at: it.due_at()?, id: it.id.clone() });
    let mut expected: Vec<_> = records.iter().filter_map(due).collect();
    expected.sort_by_key(|due| (due.at, due.id.clone()));
    assert_eq!(store.due_sandboxes(&Due::default(), Timestamp::MAX, 99).await.unwrap(), expected);
    let (after, until) = (&expected[1], expected[expected.len() - 2].at);
    let middle = store.due_sandboxes(after, until, 99).await.unwrap();
    assert_eq!(middle, expected[2..expected.len() - 1]);
}

async fn a_nul_in_users_text_is_no_error(store: Store, team: TeamId) {
    let mut record = record(&team, "a", 1);
    record.spec.metadata = [("\0".into(), "\0".into())].into();
    store.insert_sandbox(&record).await.unwrap();
    assert_eq!(store.sandbox("a").await.unwrap(), Some(record));
    assert_eq!(store.sandbox("a\0").await.unwrap(), None);
}

async fn an_earlier_owner_changes_nothing(store: Store, team: TeamId) {
    let first = record(&team, "a", 1);
    store.insert_sandbox(&first).await.unwrap();
    store.hand_over(&first, "other").await.unwrap();
    let second = store.sandbox("a").await.unwrap().unwrap();
    store.hand_over(&second, &first.node).await.unwrap();
    for stale in [&first, &second] {
        assert!(store.update_sandbox(&SandboxRecord { slot: 99, ..stale.clone() }).await.is_err());
        store.end_sandbox(stale, "too late").await.unwrap();
        store.hand_over(stale, "third").await.unwrap();
    }
    assert_eq!(store.sandbox("a").await.unwrap(), Some(SandboxRecord { epoch: 2, ..first }));
}

async fn logs_and_names_of_snapshots_come_in_pages(store: Store, team: TeamId) {
    let build = BuildRecord { id: "b".into(), team: team.clone(), ..BuildRecord::default() };
    store.add_build(&build).await.unwrap();
    store.begin_build("b").await.unwrap();
    let line = |number| LogLine {
        number,
        at: now(),
        level: 1,
        step: number.to_string(),
        message: "m".into(),
    };
    store.add_log_lines("b", &[line(0), line(1), line(2)]).await.unwrap();
    let query = LogQuery { is_backward: true, offset: 1, limit: 1, ..LogQuery::default() };
    assert_eq!(store.log_lines("b", query).await.unwrap()[0].number, 1);
    store.fail_builds(None, "why").await.unwrap();
    assert_eq!(store.builds(&team, "").await.unwrap()[0].failed_step.as_deref(), Some("2"));

    for name in ["a", "b"] {
        store.name_snapshot(&named(&team, name)).await.unwrap();
    }
    let after = Some(Cursor { started_at: Timestamp::UNIX_EPOCH, id: "b:default".into() });
    let filter = SnapshotFilter { after, with_env: true, ..SnapshotFilter::default() };
    assert_eq!(store.snapshots(&team, &filter, 9).await.unwrap(), [named(&team, "a")]);
    assert_eq!(store.count_stored(&team).await.unwrap(), 2);
}

#[tokio::test]
async fn templates_and_the_cache_from_schema_4_are_still_there_after_the_migration() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("db");
    let pool = sqlx::SqlitePool::connect(&format!("{}?mode=rwc", path.display())).await.unwrap();
    sqlx::migrate!().run_to(4, &pool).await.unwrap();
    let rows = "INSERT INTO teams VALUES ('t', 'one', 0); \
        INSERT INTO templates VALUES ('base', NULL, 'build', 'print'); \
        INSERT INTO build_cache VALUES ('t', 'key', 'id', 1, 2)";
    sqlx::raw_sql(rows).execute(&pool).await.unwrap();
    let store = Store::open(&path).await.unwrap();
    assert_eq!(store.template("base").await.unwrap().unwrap().build_id, "build");
    assert_eq!(store.cached(&"t".to_owned().into(), "key").await.unwrap().as_deref(), Some("id"));
}

async fn quotas_change_one_at_a_time_and_use_adds_up(store: Store, team: TeamId) {
    assert_eq!(store.teams_with_quotas().await.unwrap(), []);
    store.set_quotas(&team, &[(Quota::Cpus, Some(0)), (Quota::Storage, Some(9))]).await.unwrap();
    store.set_quotas(&team, &[(Quota::Storage, None)]).await.unwrap();
    assert_eq!(store.teams_with_quotas().await.unwrap()[0].quotas, [(Quota::Cpus, 0)].into());

    for (id, build_id) in [("base", "stock"), ("base@1x256", "small"), ("base@2x512", "unused")] {
        let row =
            TemplateRecord { id: id.into(), build_id: build_id.into(), fingerprint: "".into() };
        store.put_captured_template(&row).await.unwrap();
    }
    let idle = SandboxRecord { build_id: "small".into(), ..record(&team, "idle", 1) };
    let far = SandboxRecord { node: "other".into(), paused: None, ..record(&team, "far", 2) };
    let mut paused = SandboxRecord { build_id: "stock".into(), ..record(&team, "paused", 3) };
    paused.paused.as_mut().unwrap().cause = Cause::Owner;
    for sandbox in [idle, far, paused] {
        store.insert_sandbox(&sandbox).await.unwrap();
    }
    let running = |count| Running { sandboxes: count, cpus: count, memory_mib: 512 * count };
    assert_eq!(store.running_anywhere().await.unwrap()[&team], running(2));
    assert_eq!(store.variants_in_use(None).await.unwrap()[&team], ["base@1x256"]);
    store.cache(&team, "key", "file", 1).await.unwrap();
    let files = TeamFiles { templates: vec!["build".into()], cached: vec!["file".into()] };
    assert_eq!(store.team_files().await.unwrap()[&team], files);

    let count = SnapshotCount { bytes: 1 << 40, files: 3, at: Timestamp::UNIX_EPOCH };
    for bytes in [1, 1 << 41] {
        store.put_storage(&team, bytes, count).await.unwrap();
    }
    assert_eq!(store.snapshot_counts().await.unwrap()[&team], count);
    assert_eq!(store.stored_on_nodes().await.unwrap()[&team], 1 << 41);
    assert!(store.stored_in_bucket_alone().await.unwrap().is_empty());
}

async fn a_snapshots_name_expires_unless_it_is_given_again(store: Store, team: TeamId) {
    let details = SnapshotDetails { bytes: Some(7), ..SnapshotDetails::default() };
    let expired = |name| NamedSnapshot { expires_at: Some(now()), ..named(&team, name) };
    let kept = NamedSnapshot {
        expires_at: Some(now() + jiff::SignedDuration::from_hours(1)),
        details,
        ..named(&team, "b")
    };
    for named in [&expired("a"), &expired("b"), &kept] {
        store.name_snapshot(named).await.unwrap();
    }
    let all = SnapshotFilter { with_env: true, ..SnapshotFilter::default() };
    assert_eq!(store.snapshots(&team, &all, 9).await.unwrap(), [kept]);
    assert_eq!(store.unname_expired().await.unwrap(), [team].into());
    assert_eq!(store.unname_expired().await.unwrap(), [].into());
    assert_eq!(
        store.snapshots_in_use(&["a".into(), "b".into()]).await.unwrap(),
        ["b".into()].into()
    );
}

async fn changed_labels_are_found_and_old_ones_are_not(store: Store, team: TeamId) {
    let mut record = record(&team, "s", 1);
    record.spec.metadata = [("role".into(), "old".into())].into();
    store.insert_sandbox(&record).await.unwrap();
    record.spec.metadata = [("role".into(), "new".into())].into();
    store.update_sandbox_and_metadata(&record).await.unwrap();
    let stale = SandboxRecord { epoch: 9, spec: SandboxSpec::default(), ..record.clone() };
    assert!(store.update_sandbox_and_metadata(&stale).await.is_err());
    for (value, wanted) in [("old", vec![]), ("new", vec![record])] {
        let filter = Filter { metadata: vec![("role".into(), value.into())], ..Filter::default() };
        assert_eq!(store.sandboxes(&team, &filter, 9).await.unwrap().records, wanted);
    }
}

async fn a_removed_team_goes_with_its_last_sandbox(store: Store, team: TeamId) {
    let (record, name) = (record(&team, "abc", 1), store.teams().await.unwrap().remove(0).name);
    store.insert_sandbox(&record).await.unwrap();
    store.name_snapshot(&named(&team, "n")).await.unwrap();
    store.cache(&team, "key", "id", 1).await.unwrap();
    let all = store.inventory().await.unwrap();
    let held =
        [&all.sandboxes, &all.snapshots, &all.cached].map(|it| (it[0].team.as_ref(), &*it[0].name));
    assert_eq!(held, ["abc", "n:default", "key"].map(|it| (Some(&name), it)));
    assert_eq!(store.teams_of_sandbox("ab").await.unwrap().len(), 1);
    assert_eq!(store.teams_of_sandbox("b").await.unwrap(), []);

    let mut versions = vec![store.keys_version().await.unwrap()];
    for state in [TeamState::Suspended, TeamState::Removed] {
        assert!(store.set_team_state(&team, state).await.unwrap());
        assert_eq!(store.inactive_teams().await.unwrap()[0].state, state);
        let version = store.keys_version().await.unwrap();
        assert!(!versions.contains(&version));
        versions.push(version);
    }
    assert!(!store.set_team_state(&team, TeamState::Active).await.unwrap());
    assert!(store.add_key(&name, &Store::generate_key()).await.is_err());
    assert!(!store.purge_team(&team).await.unwrap());
    store.end_sandbox(&record, "killed").await.unwrap();
    assert!(store.purge_team(&team).await.unwrap());
    assert_eq!((store.teams().await.unwrap(), store.keys().await.unwrap().len()), (vec![], 0));
}
