//! Guests that are modelled in memory, saved to real snapshot stores.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use pmem_base::qcow2::{Backing, CLUSTER_BYTES, Layer, LayerWriter};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::page::{PAGE, PAGE_BYTES};
use crate::*;

const SHAPE: Shape = Shape { cpus: 1, memory_mib: 1, disk_mib: 1 };
/// Each page and each cluster is one byte, repeated. The template's pages and clusters have this.
const ORIGINAL: u8 = 1;

#[derive(Clone, Debug, Default)]
struct Guest {
    pages: BTreeMap<u64, u8>,
    clusters: BTreeMap<u64, u8>,
    /// What it has written since it was started.
    own_pages: BTreeMap<u64, u8>,
    overlay: BTreeMap<u64, u8>,
    parent: Option<Arc<Snapshot>>,
    mapped: Option<Arc<Snapshot>>,
    packs: Vec<PackMapping>,
    pages_read: Arc<AtomicUsize>,
}

impl Ram for &Guest {
    fn own_pages(&self) -> io::Result<Vec<Range<u64>>> {
        Ok(self.own_pages.keys().map(|&page| page..page + 1).collect())
    }

    fn all_pages(&self) -> Vec<Range<u64>> {
        std::iter::once(0..SHAPE.pages()).collect()
    }

    fn pack_mappings(&self) -> &[PackMapping] {
        &self.packs
    }

    fn read(&self, first: u64, pages: &mut [u8]) -> io::Result<()> {
        self.pages_read.fetch_add(pages.len() / PAGE_BYTES, SeqCst);
        for (number, page) in (first..).zip(pages.chunks_mut(PAGE_BYTES)) {
            page.fill(*self.pages.get(&number).unwrap_or(&ORIGINAL));
        }
        Ok(())
    }
}

impl Guest {
    fn write(
        &mut self,
        pages: impl IntoIterator<Item = (u64, u8)> + Clone,
        clusters: &BTreeMap<u64, u8>,
    ) {
        self.pages.extend(pages.clone());
        self.own_pages.extend(pages);
        self.clusters.extend(clusters);
        self.overlay.extend(clusters);
    }

    /// Does what a VMM's `mmap` would.
    fn map(&mut self, extents: &Extents) {
        for extent in &extents.list {
            let file = &extents.files[extent.file];
            let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
            let pack = path.file_name().unwrap().to_str().unwrap();
            for (page, slot) in (extent.start / PAGE..(extent.start + extent.bytes) / PAGE)
                .zip(extent.offset / PAGE..)
            {
                let mut byte = [0];
                file.read_exact_at(&mut byte, slot * PAGE).unwrap();
                self.pages.insert(page, byte[0]);
                self.own_pages.remove(&page);
                self.packs.retain(|mapping| mapping.pages.start != page);
                self.packs.push(PackMapping {
                    pages: page..page + 1,
                    pack: pack.into(),
                    slot,
                    file: file.metadata().unwrap().into(),
                });
            }
        }
    }

    /// From what the snapshot's files say, and nothing else.
    fn restore(snapshot: &Arc<Snapshot>, is_shared: bool) -> anyhow::Result<Self> {
        let mut guest = Self { parent: Some(snapshot.clone()), ..Self::default() };
        snapshot.check_disk()?;
        let mut memory = snapshot.memory()?.expect("it has memory");
        let extents =
            if is_shared { Extents::default() } else { Extents::take_from(&mut memory, SHAPE)? };
        memory.replay(|first, pages| {
            guest.pages.extend((first..).zip(pages.iter().step_by(PAGE_BYTES).copied()));
            Ok(())
        })?;
        for layer in 0..snapshot.disk_layers() {
            let layer = Layer::open(
                &snapshot.disk_folder().join(disk::layer_name(layer)),
                SHAPE.disk_bytes(),
            )?;
            for &(index, cluster) in layer.clusters() {
                let mut data = [0; CLUSTER_BYTES];
                layer.read(cluster, &mut data)?;
                guest.clusters.insert(index, data[0]);
            }
        }
        if is_shared {
            guest.mapped = Some(snapshot.clone());
        } else {
            guest.own_pages = guest.pages.clone();
            guest.map(&extents);
        }
        Ok(guest)
    }

    fn changes(&self) -> [Vec<(u64, u8)>; 2] {
        [&self.pages, &self.clusters]
            .map(|all| all.clone().into_iter().filter(|entry| entry.1 != ORIGINAL).collect())
    }
}

struct Host {
    folder: tempfile::TempDir,
    template: Arc<Template>,
    store: Arc<SnapshotStore>,
    shares_with_team: bool,
}

impl Host {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in [files::MEMORY, "disk.raw"] {
            fs::write(folder.path().join(name), vec![ORIGINAL; 1 << 20]).unwrap();
        }
        let manifest =
            Manifest { shape: SHAPE, ..Manifest::parse(manifest::tests::FORMAT_1).unwrap() };
        let template = Arc::new(Template { folder: folder.path().into(), manifest });
        Self {
            store: SnapshotStore::open(folder.path().join("team")).unwrap(),
            template,
            folder,
            shares_with_team: true,
        }
    }

    fn restart(&mut self) {
        self.store = SnapshotStore::open(self.folder.path().join("team")).unwrap();
    }

    fn draft(&self, guest: &Guest) -> Draft {
        let overlay = self.folder.path().join("overlay");
        let file = File::create(&overlay).unwrap();
        let mut writer = LayerWriter::new(
            &file,
            Backing { path: "x", format: "raw", bytes: SHAPE.disk_bytes() },
        )
        .unwrap();
        guest
            .overlay
            .iter()
            .for_each(|(&index, &byte)| writer.put(index, &[byte; CLUSTER_BYTES]).unwrap());
        writer.finish().unwrap();
        let hypervisor = self.template.manifest.hypervisor.clone();
        let source = Source {
            build: "build".into(),
            template: self.template.clone(),
            parent: guest.parent.clone(),
            written: Written::Overlay(overlay),
            paths: DiskPaths { template: "/template", layers: "/layers" },
            memory: Some(MemorySource {
                ram: guest,
                parent: guest.parent.clone(),
                image_of: guest.mapped.clone(),
                shares_with_team: self.shares_with_team,
                hypervisor,
                devices: b"devices".into(),
                read_soon: guest.mapped.is_some(),
            }),
        };
        Draft::read(self.store.clone(), source).unwrap()
    }

    fn save(&self, guest: &mut Guest) -> Arc<Snapshot> {
        let draft = self.draft(guest);
        let remap = draft.remap(RemapThresholds { unchanged_bytes: 4 * PAGE, all_bytes: 8 * PAGE });
        let (snapshot, before) = (draft.commit().unwrap(), guest.changes());
        remap.into_iter().for_each(|remap| guest.map(&remap.open().unwrap()));
        assert_eq!(guest.changes(), before);
        guest.parent.insert(snapshot).clone()
    }

    fn collect(&self, is_referenced: impl Fn(&String) -> bool) {
        loop {
            let mut marked = self.store.mark_unused().unwrap();
            marked.retain(|id| !is_referenced(id));
            self.store.remove(&marked).unwrap();
            if !self.store.is_in_full_sweep() {
                return;
            }
        }
    }

    fn stored_pages(&self) -> u64 {
        files_in(&self.store.packs.folder)
            .iter()
            .map(|path| path.metadata().unwrap().len() / 4096)
            .sum()
    }
}

fn files_in(folder: &Path) -> Vec<std::path::PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn distinct(pages: Range<u8>) -> Vec<(u64, u8)> {
    pages.map(|byte| (byte.into(), byte)).collect()
}

#[test]
fn only_what_the_team_has_not_stored_takes_space() {
    let (host, mut guest) = (Host::new(), Guest::default());
    guest.write([(0, 0), (1, ORIGINAL), (2, 7), (3, 7)], &[(0, ORIGINAL)].into());
    let first = host.save(&mut guest);
    assert_eq!((host.stored_pages(), first.disk_layers()), (1, 0));
    assert_eq!(first.memory().unwrap().unwrap().map.0[0].location, page_map::PageLocation::Zeros);

    guest.write([(4, 8)], &[(1, 5)].into());
    host.save(&mut guest);
    let unchanged = host.save(&mut guest);
    assert_eq!((host.stored_pages(), unchanged.disk_layers()), (2, 1));

    let mut stranger = Guest::default();
    stranger.write([(9, 7), (10, 8)], &BTreeMap::new());
    host.save(&mut stranger);
    assert_eq!(host.stored_pages(), 2);
}

#[test]
fn a_snapshot_reads_only_what_was_written_since_the_last() {
    let (host, mut guest) = (Host::new(), Guest::default());
    guest.write(distinct(10..200), &BTreeMap::new());
    let first = host.save(&mut guest);
    for mut guest in [guest, Guest::restore(&first, false).unwrap()] {
        guest.pages_read.store(0, SeqCst);
        guest.write([(50, 5), (220, 6)], &BTreeMap::new());
        let second = host.save(&mut guest);
        assert_eq!(guest.pages_read.load(SeqCst), 2);
        assert_eq!(Guest::restore(&second, false).unwrap().changes(), guest.changes());
    }
}

#[test]
fn a_guest_keeps_only_so_many_deleted_packs_on_disk() {
    let (mut host, mut guest) = (Host::new(), Guest::default());
    host.shares_with_team = false;
    for round in 0..30_u8 {
        // Each round leaves a page of zeros in the last one's mapping, which no pack replaces.
        let pages = (u64::from(round) + 10..100).zip(2 + 125 * (round % 2)..=u8::MAX);
        guest.write(pages.chain([(u64::from(round) + 9, 0)]), &BTreeMap::new());
        let snapshot = host.save(&mut guest);
        host.collect(|id| *id == snapshot.id);
    }
    let files: std::collections::HashSet<_> = guest.packs.iter().map(|it| it.file).collect();
    let bytes: u64 = files.iter().map(|file| file.bytes).sum();
    assert!((SHAPE.memory_bytes() / 2..2 * SHAPE.memory_bytes()).contains(&bytes), "{bytes}");
}

#[test]
fn no_vmm_is_given_a_pack_with_pages_of_an_unrelated_sandbox() {
    let (mut host, mut owner) = (Host::new(), Guest::default());
    owner.write(distinct(10..30), &BTreeMap::new());
    let private = host.save(&mut owner).pack_ids().unwrap();
    for shares_with_team in [true, false] {
        let mut stranger = Guest::default();
        host.shares_with_team = shares_with_team;
        stranger.write(distinct(10..25), &BTreeMap::new());
        host.save(&mut stranger);
        let snapshot = host.save(&mut stranger);
        assert_eq!(snapshot.pack_ids().unwrap() == private, shares_with_team);
        for guest in [stranger, Guest::restore(&snapshot, false).unwrap()] {
            assert!(guest.packs.iter().all(|mapping| !private.contains(&mapping.pack)));
            assert_eq!(guest.packs.is_empty(), shares_with_team);
        }
    }
}

#[test]
fn a_mapping_is_believed_only_if_it_is_of_the_very_pack() {
    let (host, mut guest) = (Host::new(), Guest::default());
    guest.write(distinct(10..30), &BTreeMap::new());
    host.save(&mut guest);
    let impostor = host.folder.path().join("overlay").metadata().unwrap().into();
    guest.packs.iter_mut().for_each(|mapping| mapping.file = impostor);
    guest.pages.insert(12, 99);
    let restored = Guest::restore(&host.save(&mut guest), false).unwrap();
    assert_eq!(restored.pages[&12], 99);
}

#[test]
fn a_pack_is_not_compressed_while_it_is_mapped() {
    let (host, mut guest) = (Host::new(), Guest::default());
    guest.write(distinct(10..30), &BTreeMap::new());
    let pack = host.save(&mut guest).pack_ids().unwrap().remove(0);
    let is_compressed = || {
        host.store.compress(Duration::ZERO).unwrap();
        host.store.packs.is_compressed(&pack)
    };
    let mapped = File::open(host.store.packs.folder.join(&pack)).unwrap();
    assert!(!is_compressed());
    drop(mapped);
    assert!(is_compressed());
}

#[test]
fn a_template_shares_only_pages_that_are_equal() {
    let [own, other] = [(); 2].map(|()| Host::new());
    let memory = File::options().write(true).open(own.template.folder.join(files::MEMORY)).unwrap();
    [30, 35].iter().for_each(|page| memory.write_all_at(b"?", page * PAGE + 7).unwrap());
    let set = r#"{"format": 1, "files": {"memory": [{"start": 0, "end": 200}]}}"#;
    let shared =
        SharedPages::find(&own.template, &serde_json::from_str(set).unwrap(), other.template);
    let list = shared.unwrap().extents(SHAPE).unwrap().list;
    let pages: Vec<_> =
        list.iter().map(|it| it.start / PAGE..(it.start + it.bytes) / PAGE).collect();
    assert_eq!(pages, [1..30, 36..200]);
}

#[test]
fn a_long_chain_stays_short_and_frees_what_it_has_outlived() {
    let (host, mut guest) = (Host::new(), Guest::default());
    guest.write(distinct(100..200), &BTreeMap::new());
    for round in 2..60 {
        guest.write([(round.into(), round)], &[(u64::from(round) % 16, round)].into());
        let snapshot = host.save(&mut guest);
        assert!(snapshot.disk_layers() <= disk::MAX_LAYERS);
        assert!(snapshot.pack_ids().unwrap().len() <= capture::MAX_PACKS);
        let restored = Guest::restore(&snapshot, true).unwrap();
        assert_eq!(restored.changes(), guest.changes());
        guest = restored;
        guest.write((105..200).map(|page| (page, ORIGINAL)), &BTreeMap::new());
    }
    host.collect(|_| false);
    assert_eq!(host.stored_pages(), 58 + 5);
}

#[test]
fn damage_to_any_file_is_refused_by_name_and_passes_into_no_later_snapshot() {
    for victim in 0..5 {
        let (mut host, mut guest) = (Host::new(), Guest::default());
        guest.write(distinct(2..9), &[(3, 3)].into());
        let id = host.save(&mut guest).id.clone();
        let mut files = files_in(&host.store.folder);
        files.sort_by_key(|path| path.metadata().unwrap().len());
        assert_eq!(files.len(), 5);
        let (file, length) = (&files[victim], files[victim].metadata().unwrap().len());
        fs::set_permissions(file, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
        File::options().write(true).open(file).unwrap().write_all_at(b"?", length * 3 / 4).unwrap();

        host.restart();
        let error = Guest::restore(&host.store.get(&id).unwrap(), false).unwrap_err();
        assert!(
            matches!(error.downcast_ref(), Some(Refused::Damaged(name)) if *name == id),
            "{error:#}"
        );
        host.collect(|_| true);
        assert!(files.iter().all(|path| path.exists()));

        guest.parent = host.store.get(&id);
        assert_eq!(
            Guest::restore(&host.save(&mut guest), false).unwrap().changes(),
            guest.changes()
        );
    }
}

#[test]
fn an_unreadable_manifest_keeps_the_packs_that_it_might_name_and_no_later_one() {
    let (mut host, mut guest) = (Host::new(), Guest::default());
    guest.write(distinct(2..9), &BTreeMap::new());
    let id = host.save(&mut guest).id.clone();
    fs::remove_file(host.store.folder.join(&id).join(snapshot::MANIFEST)).unwrap();
    host.restart();
    host.collect(|named| *named == id);

    let mut later = Guest::default();
    later.write(distinct(20..23), &BTreeMap::new());
    host.save(&mut later);
    drop(later);
    host.collect(|named| *named == id);
    assert_eq!(host.stored_pages(), 7);
    host.collect(|_| false);
    assert_eq!(host.stored_pages(), 0);
}

#[test]
fn a_snapshot_that_is_used_after_it_was_marked_stays() {
    let host = Host::new();
    let id = host.save(&mut Guest::default()).id.clone();
    let marked = host.store.mark_unused().unwrap();
    drop(host.store.get(&id));
    host.store.remove(&marked).unwrap();
    assert!(marked == [id.clone()] && host.store.get(&id).is_some());
}

#[test]
fn a_draft_and_its_pages_outlast_the_first_collection() {
    let (host, mut guest) = (Host::new(), Guest::default());
    guest.write(distinct(2..9), &[(3, 3)].into());
    let draft = host.draft(&guest);
    host.collect(|_| false);
    let snapshot = draft.commit().unwrap();
    host.collect(|_| false);
    assert_eq!(Guest::restore(&snapshot, false).unwrap().changes(), guest.changes());
}

#[test]
fn a_parents_pages_are_found_however_many_packs_have_come_since() {
    let (host, mut guest) = (Host::new(), Guest::default());
    guest.write(distinct(2..9), &BTreeMap::new());
    let first = host.save(&mut guest);
    for other in (100..).take(page_index::MAX_PACKS) {
        let mut stranger = Guest::default();
        stranger.write([(0, other)], &BTreeMap::new());
        host.save(&mut stranger);
    }
    let before = host.stored_pages();
    host.save(&mut Guest::restore(&first, false).unwrap());
    assert_eq!(host.stored_pages(), before);
}

#[test]
fn a_pass_looks_at_few_of_many_snapshots_and_each_has_its_turn() {
    use snapshot_store::{MAX_OPEN, SWEEP_BATCH};
    let (mut host, mut guest) = (Host::new(), Guest::default());
    guest.write(distinct(2..9), &BTreeMap::new());
    let manifest = host.save(&mut guest).folder.join(snapshot::MANIFEST);
    let ids: Vec<_> =
        (0..MAX_OPEN + SWEEP_BATCH).map(|_| uuid::Uuid::new_v4().to_string()).collect();
    for folder in ids.iter().map(|id| host.store.folder.join(id)) {
        fs::create_dir(&folder).unwrap();
        fs::hard_link(&manifest, folder.join(snapshot::MANIFEST)).unwrap();
    }
    host.restart();
    ids.iter().for_each(|id| drop(host.store.get(id).unwrap()));
    host.collect(|id| ids.contains(id));
    assert!(host.store.open_count() < ids.len());
    assert_eq!(host.store.mark_unused().unwrap().len(), SWEEP_BATCH);

    drop(host.store.get(&ids[7]));
    host.collect(|id| *id != ids[7]);
    assert_eq!((host.store.has(&ids[7]), host.stored_pages()), (false, 7));
    (0..2 * ids.len() / SWEEP_BATCH).for_each(|_| host.collect(|_| false));
    assert_eq!(files_in(&host.store.folder), Vec::<std::path::PathBuf>::new());
}

#[derive(Clone, Debug)]
enum Step {
    Write(Index, BTreeMap<u64, u8>, BTreeMap<u64, u8>),
    WriteRun(Index, u8, u8),
    Save(Index, bool),
    /// As if the daemon died before the database row was written, or even before the files were.
    SaveAndDie(Index, bool),
    Start(Index, bool),
    Kill(Index),
    Delete(Index),
    Compress,
}

fn step() -> impl Strategy<Value = Step> {
    let writes = |places: u64| prop::collection::btree_map(0..places, 0..40_u8, 0..12);
    prop_oneof![
        4 => (any::<Index>(), writes(30), writes(16)).prop_map(|(who, pages, clusters)| Step::Write(who, pages, clusters)),
        3 => (any::<Index>(), 0..30_u8, 2..200_u8).prop_map(|(who, first, byte)| Step::WriteRun(who, first, byte)),
        5 => any::<(Index, bool)>().prop_map(|(who, shares)| Step::Save(who, shares)),
        1 => any::<(Index, bool)>().prop_map(|(who, is_whole)| Step::SaveAndDie(who, is_whole)),
        2 => any::<(Index, bool)>().prop_map(|(which, is_shared)| Step::Start(which, is_shared)),
        1 => any::<Index>().prop_map(Step::Kill),
        2 => any::<Index>().prop_map(Step::Delete),
        1 => Just(Step::Compress),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), cases: 30, ..Default::default()
    })]

    #[test]
    fn whatever_is_deleted_in_any_order_the_rest_stays_whole_and_nothing_is_left(
        steps in prop::collection::vec(step(), 0..50),
    ) {
        let (mut host, mut guests, mut rows) = (Host::new(), vec![Guest::default()], Vec::new());
        for step in steps {
            match step {
                Step::Write(who, pages, clusters) => {
                    who.get_mut(&mut guests).write(pages, &clusters)
                }
                Step::WriteRun(who, first, byte) => {
                    let run = (first.into()..).zip(byte..byte + byte % 16);
                    who.get_mut(&mut guests).write(run, &BTreeMap::new())
                }
                Step::Save(who, shares) => {
                    host.shares_with_team = shares;
                    let guest = who.get_mut(&mut guests);
                    rows.push((host.save(guest).id.clone(), guest.changes()));
                }
                Step::SaveAndDie(who, is_whole) => {
                    let draft = host.draft(who.get(&guests));
                    if is_whole {
                        drop(draft.commit().unwrap())
                    } else {
                        std::mem::forget(draft)
                    }
                    host.restart();
                    for held in guests
                        .iter_mut()
                        .flat_map(|guest| [&mut guest.parent, &mut guest.mapped])
                        .flatten()
                    {
                        *held = host.store.get(&held.id).unwrap();
                    }
                }
                Step::Start(which, is_shared) if !rows.is_empty() => {
                    let (id, changes) = which.get(&rows);
                    guests.push(Guest::restore(&host.store.get(id).unwrap(), is_shared).unwrap());
                    prop_assert_eq!(&guests[guests.len() - 1].changes(), changes);
                }
                Step::Kill(who) if guests.len() > 1 => {
                    drop(guests.swap_remove(who.index(guests.len())))
                }
                Step::Delete(which) if !rows.is_empty() => {
                    drop(rows.swap_remove(which.index(rows.len())))
                }
                Step::Compress => host.store.compress(Duration::ZERO).unwrap(),
                _ => {}
            }
            host.collect(|id| rows.iter().any(|row| row.0 == *id));
        }
        drop(guests);
        while let Some((id, changes)) = rows.pop() {
            prop_assert_eq!(
                Guest::restore(&host.store.get(&id).unwrap(), false).unwrap().changes(),
                changes
            );
            host.collect(|id| rows.iter().any(|row| row.0 == *id));
        }
        host.collect(|_| false);
        prop_assert_eq!(files_in(&host.store.folder), Vec::<std::path::PathBuf>::new());
    }
}

proptest! {
    #![proptest_config(sandboxd_fuzz::config(60))]

    #[test]
    fn fuzz_a_damaged_snapshot_is_refused_or_gives_what_was_saved(
        damage in sandboxd_fuzz::damage(&["sbxpack1", "sbxzstd1", "\"", "9", "../"]),
        victim: Index,
        is_compressed: bool,
        // The tables of a pack are at its end, and those of a disk at its start.
        end in prop::option::of(any::<bool>()),
    ) {
        let (mut host, mut guest) = (Host::new(), Guest::default());
        guest.write(distinct(2..9), &[(3, 3)].into());
        let id = host.save(&mut guest).id.clone();
        if is_compressed {
            host.store.compress(Duration::ZERO).unwrap();
        }
        let mut files = files_in(&host.store.folder);
        files.sort_by_key(|path| path.metadata().unwrap().len());
        let mut bytes = fs::read(victim.get(&files)).unwrap();
        let part = match end {
            None => 0..bytes.len(),
            Some(false) => 0..bytes.len().min(120),
            Some(true) => bytes.len().saturating_sub(260)..bytes.len(),
        };
        bytes.splice(part.clone(), damage.to(&bytes[part]));
        fs::remove_file(victim.get(&files)).unwrap();
        fs::write(victim.get(&files), bytes).unwrap();

        host.restart();
        if let Ok(restored) = Guest::restore(&host.store.get(&id).unwrap(), false) {
            prop_assert_eq!(restored.changes(), guest.changes());
        }
    }
}
