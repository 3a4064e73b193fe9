-- A team's own quotas. Where one is NULL, the default in [limits] holds.
ALTER TABLE teams ADD COLUMN max_sandboxes BIGINT;
ALTER TABLE teams ADD COLUMN max_cpus BIGINT;
ALTER TABLE teams ADD COLUMN max_memory_mib BIGINT;
ALTER TABLE teams ADD COLUMN max_storage_mib BIGINT;
ALTER TABLE teams ADD COLUMN max_variants BIGINT;

-- What each node has found a team to take of its data folder. Any row may be deleted at any time.
CREATE TABLE team_storage (
    node TEXT NOT NULL,
    team_id TEXT NOT NULL,
    -- All of it, and the part that is in snapshots.
    bytes BIGINT NOT NULL,
    snapshot_bytes BIGINT NOT NULL,
    -- How many files those had, and when the count began.
    snapshot_files BIGINT NOT NULL,
    measured_at BIGINT NOT NULL,
    PRIMARY KEY (node, team_id)
);

-- How much data each file has. It is no column of `files`, since that would break the prepared
-- statements of older nodes that still run. An older file gets an estimate: its chunks take about
-- 72 characters for each MiB.
CREATE TABLE file_sizes (
    sized_id TEXT PRIMARY KEY REFERENCES files (id) ON DELETE CASCADE,
    bytes BIGINT NOT NULL
);
INSERT INTO file_sizes SELECT id, (CAST(LENGTH(chunks) AS BIGINT) / 72 - 2) * 1048576 FROM files
    WHERE LENGTH(chunks) > 216;

CREATE INDEX sandboxes_team_build ON sandboxes (team_id, build_id, ended_at) WHERE ended_at IS NULL;
CREATE INDEX snapshot_names_team_build ON snapshot_names (team_id, build_id);
