//! The part of qcow2 that disks made of layers need: version 3, 64 KiB clusters, no compression and
//! no internal snapshots. The layout is that of QEMU's `docs/interop/qcow2`.

mod read;
mod write;

pub use read::{Cluster, Layer, clusters_with_data};
pub use write::{Backing, LayerWriter, create_overlay};

const MAGIC: &[u8] = b"QFI\xfb";
const VERSION: u32 = 3;
const CLUSTER_BITS: u32 = 16;
pub const CLUSTER_BYTES: usize = 1 << CLUSTER_BITS;
const CLUSTER: u64 = 1 << CLUSTER_BITS;
/// How many entries a table of one cluster has.
const ENTRIES: u64 = CLUSTER / 8;
/// What one L2 table, and so one L1 entry, covers.
const L2_SPAN: u64 = ENTRIES * CLUSTER;
/// The most that an L1 table of one cluster covers: 4 TiB.
const MAX_DISK_BYTES: u64 = ENTRIES * L2_SPAN;
/// In an L2 entry: the cluster reads as zeros, whatever lies below.
const ZERO_FLAG: u64 = 1;

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::fs::File;
    use std::os::unix::fs::{FileExt, MetadataExt};
    use std::path::Path;
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn run(program: &str, arguments: &[&str], image: &Path) -> String {
        let program = crate::tool::find(program).expect("./dev installs qemu-utils");
        let output = Command::new(program).args(arguments).arg(image).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// The first byte of each cluster that the layer has.
    fn contents(path: &Path, bytes: u64) -> BTreeMap<u64, u8> {
        let (layer, mut buffer) = (Layer::open(path, bytes).unwrap(), [0; CLUSTER_BYTES]);
        let first =
            |&(index, cluster)| layer.read(cluster, &mut buffer).map(|()| (index, buffer[0]));
        layer.clusters().iter().map(first).collect::<Result<_, _>>().unwrap()
    }

    fn scratch(bytes: u64) -> (tempfile::TempDir, Backing<'static>) {
        let folder = tempfile::tempdir().unwrap();
        File::create(folder.path().join("raw")).unwrap().write_all_at(&[9; 512], 0).unwrap();
        (folder, Backing { path: "raw", format: "raw", bytes })
    }

    #[test]
    fn qemu_img_finds_no_fault_in_an_overlay_of_any_size() {
        for bytes in [1 << 20, L2_SPAN, L2_SPAN + 512, 10 << 30, MAX_DISK_BYTES] {
            let (folder, backing) = scratch(bytes);
            let path = folder.path().join("overlay");
            create_overlay(&File::create(&path).unwrap(), backing).unwrap();
            assert!(path.metadata().unwrap().blocks() * 512 <= 4 * CLUSTER);
            run("qemu-img", &["check"], &path);
            let info = run("qemu-img", &["info"], &path);
            assert!(info.contains(&format!("({bytes} bytes)")), "{info}");
            assert!(info.contains("backing file format: raw"), "{info}");
        }
    }

    #[test]
    fn a_disk_too_large_for_the_table_is_refused() {
        let backing = Backing { path: "raw", format: "raw", bytes: MAX_DISK_BYTES + 1 };
        assert!(create_overlay(&tempfile::tempfile().unwrap(), backing).is_err());
    }

    #[test]
    fn qemu_reads_what_we_write_and_we_read_what_it_writes() {
        let (folder, backing) = scratch(10 << 30);
        let path = folder.path().join("layer");
        let file = File::create(&path).unwrap();
        let mut writer = LayerWriter::new(&file, backing).unwrap();
        for (index, byte) in [(0, 0), (5, 1), (ENTRIES * 3, 2)] {
            writer.put(index, &[byte; CLUSTER_BYTES]).unwrap();
        }
        writer.finish().unwrap();
        run("qemu-img", &["check"], &path);
        let steps = [
            "read -P0 0 64k",
            "read -P1 320k 64k",
            "read -P2 1536M 64k",
            "write -P3 64k 512",
            "write -z 320k 64k",
        ];
        run("qemu-io", &steps.map(|step| ["-c", step]).concat(), &path);
        let expected = BTreeMap::from([(0, 0), (1, 3), (5, 0), (ENTRIES * 3, 2)]);
        assert_eq!(contents(&path, backing.bytes), expected);
    }

    #[test]
    fn the_zeros_within_a_cluster_take_no_space() {
        let (folder, backing) = scratch(10 << 30);
        let path = folder.path().join("layer");
        let file = File::create(&path).unwrap();
        let (mut writer, mut cluster) =
            (LayerWriter::new(&file, backing).unwrap(), [0; CLUSTER_BYTES]);
        (cluster[5000], cluster[CLUSTER_BYTES - 9]) = (1, 2);
        (0..100).for_each(|index| writer.put(index, &cluster).unwrap());
        writer.finish().unwrap();
        assert!(file.metadata().unwrap().blocks() * 512 < 100 * CLUSTER / 4);
        let (layer, mut found) = (Layer::open(&path, backing.bytes).unwrap(), [9; CLUSTER_BYTES]);
        layer.read(layer.find(99).unwrap(), &mut found).unwrap();
        assert_eq!(found, cluster);
    }

    #[test]
    fn a_layer_past_the_reach_of_one_refcount_block_is_counted_whole() {
        let (folder, backing) = scratch(10 << 30);
        let path = folder.path().join("layer");
        let file = File::create(&path).unwrap();
        let (mut writer, mut cluster) =
            (LayerWriter::new(&file, backing).unwrap(), [0; CLUSTER_BYTES]);
        // The zeros after it become a hole, so this takes 128 MiB and not 2 GiB.
        cluster[0] = 1;
        (0..CLUSTER / 2).for_each(|index| writer.put(index, &cluster).unwrap());
        writer.finish().unwrap();
        run("qemu-img", &["check"], &path);
    }

    #[test]
    fn an_overlay_that_a_power_cut_has_shortened_keeps_what_reached_it() {
        let (folder, backing) = scratch(10 << 30);
        let path = folder.path().join("overlay");
        let file = File::create(&path).unwrap();
        create_overlay(&file, backing).unwrap();
        run("qemu-io", &["-c", "write -P1 0 64k"], &path);
        let synced = file.metadata().unwrap().len();
        run("qemu-io", &["-c", "write -P2 64k 64k", "-c", "write -P3 1G 64k"], &path);

        for (length, indexes) in [(synced, vec![0]), (0, vec![])] {
            file.set_len(length).unwrap();
            assert!(Layer::open(&path, backing.bytes).is_err());
            let layer = Layer::salvage(&path, backing.bytes).unwrap();
            assert_eq!(layer.clusters().iter().map(|it| it.0).collect::<Vec<_>>(), indexes);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default()
        })]

        #[test]
        fn a_layer_reads_back_and_no_damage_makes_the_reader_panic(
            written in prop::collection::btree_map(0..3 * ENTRIES, 0..3_u8, 0..6),
            damage in prop::collection::vec((0..12_u64, 0..104_u64, any::<u8>()), 1..9),
        ) {
            let (folder, backing) = scratch(3 * L2_SPAN);
            let path = folder.path().join("layer");
            let file = File::create(&path).unwrap();
            let mut writer = LayerWriter::new(&file, backing).unwrap();
            written
                .iter()
                .for_each(|(&index, &byte)| writer.put(index, &[byte; CLUSTER_BYTES]).unwrap());
            writer.finish().unwrap();
            prop_assert_eq!(contents(&path, backing.bytes), written);

            for (cluster, offset, byte) in damage {
                file.write_all_at(&[byte], cluster * CLUSTER + offset).unwrap();
            }
            prop_assert!(Layer::salvage(&path, backing.bytes).is_ok());
            if Layer::open(&path, backing.bytes).is_ok() {
                prop_assert!(
                    contents(&path, backing.bytes).keys().all(|&index| index < 3 * ENTRIES)
                );
            }
        }
    }
}
