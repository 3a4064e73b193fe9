//! Artifacts: the templates and snapshots of a cluster, their files, and which nodes have them. It
//! needs PostgreSQL. The schema calls an artifact a `parcel`, and a replica a `holder`.
//!
//! A node registers as a replica before any row refers to the artifact, and stays one until after
//! its last use, so garbage collection can't delete the artifact in between. One advisory lock
//! keeps registration and collection apart.

use std::collections::HashSet;
use std::time::Duration;

use serde_json::Value;

use crate::error::Result;
use crate::sql::{Json, NOW, Row, Sql, sql};
use crate::{Store, TeamId, random_hex};

const SHARE_LOCK: &str = "SELECT pg_advisory_xact_lock_shared(hashtext('sandboxd parcels'))";
pub(crate) const TAKE_LOCK: &str = "SELECT pg_advisory_xact_lock(hashtext('sandboxd parcels'))";
/// Follows `FROM` in a query, for the uses of one row of `parcels`.
pub(crate) const USES: &str = "(SELECT * FROM uses UNION ALL SELECT pinned_id, TRUE \
    FROM pinned_parcels) AS uses WHERE uses.id = parcels.id";
pub(crate) const IS_HAD: &str = "EXISTS (SELECT 1 FROM parcel_files WHERE file_id = files.id)";
/// Follows `=` in a query, for any of the strings of the JSON array `$1`.
pub(crate) const ANY_GIVEN: &str = "ANY(ARRAY(SELECT json_array_elements_text($1::json)))";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Artifact {
    pub id: String,
    /// A snapshot's team and template.
    pub snapshot_of: Option<(TeamId, String)>,
    /// The hypervisor that saved its memory.
    pub machine: Option<Value>,
    /// Whether its files and their checksums are listed, so that other nodes can fetch it.
    pub is_described: bool,
    /// Whether all of it is in the bucket.
    pub is_durable: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FileRecord {
    pub path: String,
    pub id: String,
    pub chunks: String,
    /// How much data it has, without its holes.
    pub bytes: u64,
    /// Its folder in the bucket. The store sets this and `is_stored`, and ignores what it is given.
    pub folder: String,
    pub is_stored: bool,
}

/// A node that has an artifact whole.
#[derive(Clone, Debug, PartialEq)]
pub struct Replica {
    pub node: String,
    pub address: String,
    pub is_up: bool,
}

/// An artifact that this node has, or is getting.
#[derive(Clone, Debug, PartialEq)]
pub struct OwnReplica {
    pub artifact: Artifact,
    pub is_whole: bool,
    pub age: Duration,
    pub is_used: bool,
    /// Whether a name or a paused sandbox refers to it, so that it belongs in the bucket.
    pub must_last: bool,
    /// Whether another node that is up has yet to get all of it.
    pub is_awaited: bool,
}

impl Store {
    /// Records an artifact that this node has made, with the node as its replica.
    pub async fn add_artifact(&self, artifact: &Artifact) -> Result<()> {
        let (team, build) = artifact.snapshot_of.clone().unzip();
        let add = "INSERT INTO parcels (id, team_id, build_id, machine) VALUES ($1, $2, $3, $4) \
            ON CONFLICT DO NOTHING";
        let add = sql!(add, artifact.id, team, build, artifact.machine.as_ref().map(Json));
        let statements = vec![sql!(SHARE_LOCK), add, self.replica(&artifact.id, true)];
        self.durable.transact(statements).await.map(drop)
    }

    /// Registers this node as a replica. Returns false if there is no such artifact.
    pub async fn add_replica(&self, id: &str, is_whole: bool) -> Result<bool> {
        Ok(self.durable.transact(vec![sql!(SHARE_LOCK), self.replica(id, is_whole)]).await?[1] > 0)
    }

    fn replica(&self, id: &str, is_whole: bool) -> Sql {
        let sql = format!(
            "INSERT INTO holders SELECT id, $2, $3, {NOW} FROM parcels WHERE id = $1 \
             ON CONFLICT (parcel_id, node) DO UPDATE SET is_whole = holders.is_whole OR $3"
        );
        sql!(sql, id, self.node(), is_whole)
    }

    pub async fn remove_replica(&self, id: &str) -> Result<()> {
        let sql = "DELETE FROM holders WHERE parcel_id = $1 AND node = $2";
        let note = sql!("INSERT INTO released_parcels VALUES ($1) ON CONFLICT DO NOTHING", id);
        self.durable.transact(vec![sql!(sql, id, self.node()), note]).await.map(drop)
    }

    /// Lists an artifact's files. If they have been listed before, that list stays.
    pub async fn describe(&self, id: &str, files: &[FileRecord]) -> Result<()> {
        let add = "INSERT INTO files (id, folder, chunks) VALUES ($1, $2, $3) \
            ON CONFLICT DO NOTHING";
        let size = "INSERT INTO file_sizes VALUES ($1, $2) ON CONFLICT DO NOTHING";
        let link = "INSERT INTO parcel_files SELECT id, $2, $3 FROM parcels \
            WHERE id = $1 AND NOT is_described";
        let lock = "SELECT 1 FROM parcels WHERE id = $1 FOR NO KEY UPDATE";
        let mut statements = vec![sql!(SHARE_LOCK), sql!(lock, id)];
        for file in files {
            statements.push(sql!(add, file.id, random_hex::<16>(), file.chunks));
            statements.push(sql!(size, file.id, file.bytes));
            statements.push(sql!(link, id, file.path, file.id));
        }
        statements.push(sql!("UPDATE parcels SET is_described = TRUE WHERE id = $1", id));
        // The artifact may have gone, or another node may have listed other files.
        let release = format!(
            "UPDATE files SET released_at = 0 WHERE id = {ANY_GIVEN} AND released_at IS NULL \
             AND NOT {IS_HAD}"
        );
        statements.push(sql!(release, Json(Vec::from_iter(files.iter().map(|it| &it.id)))));
        self.durable.transact(statements).await.map(drop)
    }

    pub async fn artifact(&self, id: &str) -> Result<Option<Artifact>> {
        self.readers.one(sql!("SELECT * FROM parcels WHERE id = $1", id), decode).await
    }

    pub async fn files(&self, artifact: &str) -> Result<Vec<FileRecord>> {
        let sql = "SELECT parcel_files.*, files.*, COALESCE(bytes, 0) AS bytes \
            FROM parcel_files JOIN files ON id = file_id LEFT JOIN file_sizes ON sized_id = id \
            WHERE parcel_id = $1 ORDER BY path";
        let decode = |row: &Row| {
            Ok(FileRecord {
                path: row.get("path")?,
                id: row.get("id")?,
                chunks: row.get("chunks")?,
                bytes: row.get("bytes")?,
                folder: row.get("folder")?,
                is_stored: row.get("is_stored")?,
            })
        };
        self.readers.all(sql!(sql, artifact), decode).await
    }

    /// The nodes that have all of an artifact, in the order in which they registered.
    pub async fn replicas(&self, artifact: &str) -> Result<Vec<Replica>> {
        let sql = format!(
            "SELECT name, address, is_up AND lease_until > {NOW} AS is_up FROM holders \
             JOIN nodes ON name = node WHERE parcel_id = $1 AND is_whole ORDER BY since, name"
        );
        let decode = |row: &Row| {
            Ok(Replica {
                node: row.get("name")?,
                address: row.get("address")?,
                is_up: row.get("is_up")?,
            })
        };
        self.readers.all(sql!(sql, artifact), decode).await
    }

    /// The names of a few nodes that have all of an artifact, this one among them if it has.
    pub async fn some_replicas(&self, artifact: &str, count: u32) -> Result<Vec<String>> {
        let [later, earlier] = [">=", "<"].map(|test| {
            format!(
                "(SELECT node AS id FROM holders WHERE parcel_id = $1 AND is_whole \
                 AND node {test} $2 ORDER BY node LIMIT $3)"
            )
        });
        let sql = format!("{later} UNION ALL {earlier} LIMIT $3");
        self.readers.ids(sql!(sql, artifact, self.node(), count)).await
    }

    /// The address of the node from which this one had best fetch an artifact, even if that one is
    /// still fetching it too. In the order in which they registered, the replicas form a binary
    /// tree, so each serves at most two others.
    pub async fn upstream_replica(&self, artifact: &str) -> Result<Option<String>> {
        let sql = format!(
            "SELECT address AS id FROM (SELECT address, COUNT(*) OVER () AS count, \
             ROW_NUMBER() OVER (ORDER BY since, node) AS place FROM holders JOIN nodes \
             ON name = node WHERE parcel_id = $1 AND is_up AND lease_until > {NOW} AND (since, node) \
             < (SELECT since, node FROM holders WHERE parcel_id = $1 AND node = $2)) AS earlier \
             WHERE place = count / 2 + 1"
        );
        self.readers.id(sql!(sql, artifact, self.node())).await
    }

    /// The first ids past `after` of the artifacts that this node has, or is getting.
    pub async fn own_replica_ids(&self, after: &str, limit: u32) -> Result<Vec<String>> {
        let sql = "SELECT parcel_id AS id FROM holders WHERE node = $1 AND parcel_id > $2 \
            ORDER BY parcel_id LIMIT $3";
        self.readers.ids(sql!(sql, self.node(), after, limit)).await
    }

    /// Of these artifacts, the ones that this node has, or is getting. Templates come first.
    pub async fn own_replicas(&self, among: &[String]) -> Result<Vec<OwnReplica>> {
        if among.is_empty() {
            return Ok(Vec::new());
        }
        let sql = format!(
            "SELECT parcels.*, is_whole, GREATEST({NOW} - since, 0) AS age, \
             EXISTS (SELECT 1 FROM {USES}) AS is_used, \
             EXISTS (SELECT 1 FROM {USES} AND must_last) AS must_last, \
             EXISTS (SELECT 1 FROM holders AS other JOIN nodes ON name = other.node \
             WHERE other.parcel_id = parcels.id AND NOT other.is_whole AND is_up \
             AND name <> $2) AS is_awaited \
             FROM holders JOIN parcels ON id = parcel_id WHERE node = $2 AND parcel_id = {ANY_GIVEN} \
             ORDER BY team_id IS NULL DESC, since"
        );
        let decode = |row: &Row| {
            Ok(OwnReplica {
                artifact: decode(row)?,
                is_whole: row.get("is_whole")?,
                age: Duration::from_micros(row.get("age")?),
                is_used: row.get("is_used")?,
                must_last: row.get("must_last")?,
                is_awaited: row.get("is_awaited")?,
            })
        };
        self.readers.all(sql!(sql, Json(among), self.node()), decode).await
    }

    /// Of these ids, the ones that something uses.
    pub async fn used_among(&self, ids: &[String]) -> Result<HashSet<String>> {
        let sql = "SELECT id FROM json_array_elements_text($1::json) AS given (id) \
            WHERE EXISTS (SELECT 1 FROM uses WHERE uses.id = given.id)";
        self.readers.ids(sql!(sql, Json(ids))).await
    }

    pub async fn durable_among(&self, ids: &[&str]) -> Result<HashSet<String>> {
        let sql = "SELECT id FROM parcels WHERE is_durable \
            AND id IN (SELECT json_array_elements_text($1::json))";
        self.readers.ids(sql!(sql, Json(ids))).await
    }

    /// The files of this node's artifacts.
    pub async fn held_files(&self) -> Result<HashSet<String>> {
        let sql = "SELECT DISTINCT file_id AS id FROM holders JOIN parcel_files USING (parcel_id) \
            WHERE node = $1";
        self.readers.ids(sql!(sql, self.node())).await
    }

    /// Of these files, the ones that this node's artifacts have.
    pub async fn held_here(&self, files: &[String]) -> Result<HashSet<String>> {
        let sql = format!(
            "SELECT DISTINCT file_id AS id FROM parcel_files JOIN holders USING (parcel_id) \
             WHERE file_id = {ANY_GIVEN} AND node = $2"
        );
        self.readers.ids(sql!(sql, Json(files), self.node())).await
    }

    /// Of these ids of artifacts and of files, the ones that some node holds.
    pub async fn held_among(&self, ids: &[&str]) -> Result<HashSet<String>> {
        let sql = "SELECT id FROM json_array_elements_text($1::json) AS given (id) \
            WHERE EXISTS (SELECT 1 FROM holders WHERE parcel_id = id) OR EXISTS \
            (SELECT 1 FROM holders JOIN parcel_files USING (parcel_id) WHERE file_id = id)";
        self.readers.ids(sql!(sql, Json(ids))).await
    }

    /// Returns false once garbage collection has removed the file's row.
    pub async fn has_file(&self, file: &FileRecord) -> Result<bool> {
        let sql = "SELECT 1 FROM files WHERE id = $1 AND folder = $2";
        Ok(self.readers.one(sql!(sql, file.id, file.folder), |_| Ok(())).await?.is_some())
    }

    pub async fn note_stored(&self, file: &FileRecord) -> Result<()> {
        let sql = "UPDATE files SET is_stored = TRUE WHERE id = $1 AND folder = $2";
        self.durable.run(sql!(sql, file.id, file.folder)).await.map(drop)
    }

    /// Makes it durable if all its files are stored and its template is durable.
    pub async fn note_durable(&self, id: &str) -> Result<()> {
        let artifact = "UPDATE parcels SET is_durable = TRUE WHERE id = $1 AND is_described \
            AND NOT EXISTS (SELECT 1 FROM parcel_files JOIN files ON files.id = file_id \
            WHERE parcel_id = $1 AND NOT is_stored) AND (build_id IS NULL OR EXISTS \
            (SELECT 1 FROM parcels AS build WHERE build.id = parcels.build_id AND is_durable))";
        let sandboxes = "UPDATE sandboxes SET durable_snapshot_id = $1 WHERE snapshot_id = $1 \
            AND snapshot_is_own AND (SELECT is_durable FROM parcels WHERE id = $1)";
        self.durable.transact(vec![sql!(artifact, id), sql!(sandboxes, id)]).await.map(drop)
    }

    /// The last snapshot of a sandbox's own that became durable.
    pub async fn last_durable(&self, sandbox: &str) -> Result<Option<Artifact>> {
        let sql = "SELECT * FROM parcels \
            WHERE id = (SELECT durable_snapshot_id FROM sandboxes WHERE id = $1)";
        self.readers.one(sql!(sql, sandbox), decode).await
    }

    pub async fn bucket_folders(&self) -> Result<HashSet<String>> {
        self.readers.ids(sql!("SELECT folder AS id FROM files")).await
    }
}

fn decode(row: &Row) -> Result<Artifact> {
    Ok(Artifact {
        id: row.get("id")?,
        snapshot_of: row.optional("team_id")?.zip(row.optional("build_id")?),
        machine: row.optional("machine")?.map(|Json(machine)| machine),
        is_described: row.get("is_described")?,
        is_durable: row.get("is_durable")?,
    })
}
