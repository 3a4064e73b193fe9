-- A daemon that is in no cluster is the node ''. The new tables stay empty there.

-- Its owner. The epoch rises with each change of owner, and each write names both.
ALTER TABLE sandboxes ADD COLUMN node TEXT NOT NULL DEFAULT '';
ALTER TABLE sandboxes ADD COLUMN epoch BIGINT NOT NULL DEFAULT 0;
-- The last snapshot of its own that reached the bucket.
ALTER TABLE sandboxes ADD COLUMN durable_snapshot_id TEXT;
ALTER TABLE builds ADD COLUMN node TEXT NOT NULL DEFAULT '';

CREATE INDEX sandboxes_node ON sandboxes (node) WHERE ended_at IS NULL;
CREATE INDEX sandboxes_build ON sandboxes (build_id) WHERE ended_at IS NULL;
CREATE INDEX sandboxes_durable ON sandboxes (durable_snapshot_id)
    WHERE durable_snapshot_id IS NOT NULL;
CREATE INDEX snapshot_names_build ON snapshot_names (build_id);
CREATE INDEX builds_folder ON builds (folder);

-- These two are each node's own.
CREATE TABLE baked_templates (
    node TEXT NOT NULL,
    id TEXT NOT NULL,
    -- Names the folder that new sandboxes start from.
    build_id TEXT NOT NULL,
    -- A digest of what that build was made from.
    fingerprint TEXT NOT NULL,
    PRIMARY KEY (node, id)
);
INSERT INTO baked_templates SELECT '', id, build_id, fingerprint FROM templates;
DROP TABLE templates;
CREATE INDEX baked_templates_build ON baked_templates (build_id);

ALTER TABLE build_cache RENAME TO old_build_cache;
CREATE TABLE build_cache (
    node TEXT NOT NULL,
    team_id TEXT NOT NULL REFERENCES teams (id),
    key TEXT NOT NULL,
    id TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    used_at BIGINT NOT NULL,
    CONSTRAINT build_cache_key PRIMARY KEY (node, team_id, key)
);
INSERT INTO build_cache SELECT '', team_id, key, id, bytes, used_at FROM old_build_cache;
DROP TABLE old_build_cache;

-- What all nodes must agree on: the cluster's id, and its keys.
CREATE TABLE secrets (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE nodes (
    name TEXT PRIMARY KEY,
    -- Tells its data folder from another that is given the same name.
    folder_id TEXT NOT NULL,
    -- New with each start of its daemon.
    session TEXT NOT NULL,
    address TEXT NOT NULL,
    -- JSON objects: its hypervisor, and what it last said of itself.
    machine TEXT NOT NULL,
    report TEXT NOT NULL,
    -- By the database's clock.
    lease_until BIGINT NOT NULL,
    -- Once this is false, its sandboxes are others'.
    is_up BOOLEAN NOT NULL,
    is_draining BOOLEAN NOT NULL DEFAULT FALSE
);

-- A template's build or a snapshot, as nodes pass it around.
CREATE TABLE parcels (
    id TEXT PRIMARY KEY,
    -- A snapshot's team and template. NULL for a template.
    team_id TEXT,
    build_id TEXT,
    -- Whether its rows in parcel_files are there.
    is_described BOOLEAN NOT NULL DEFAULT FALSE,
    -- Whether its files, and its template's, are in the bucket.
    is_durable BOOLEAN NOT NULL DEFAULT FALSE,
    -- The hypervisor that saved its memory, as JSON.
    machine TEXT
);
CREATE INDEX parcels_build ON parcels (build_id);

CREATE TABLE holders (
    parcel_id TEXT NOT NULL REFERENCES parcels (id) ON DELETE CASCADE,
    node TEXT NOT NULL REFERENCES nodes (name) ON DELETE CASCADE,
    is_whole BOOLEAN NOT NULL,
    since BIGINT NOT NULL,
    PRIMARY KEY (parcel_id, node)
);
CREATE INDEX holders_node ON holders (node);

CREATE TABLE files (
    id TEXT PRIMARY KEY,
    -- Its place in the bucket. It is new with each row, so a late delete hits no later upload.
    folder TEXT NOT NULL,
    -- A JSON object: its length and its chunks' digests.
    chunks TEXT NOT NULL,
    is_stored BOOLEAN NOT NULL DEFAULT FALSE,
    -- Since when no parcel has had it.
    released_at BIGINT
);

CREATE TABLE parcel_files (
    parcel_id TEXT NOT NULL REFERENCES parcels (id) ON DELETE CASCADE,
    path TEXT NOT NULL,
    file_id TEXT NOT NULL REFERENCES files (id),
    PRIMARY KEY (parcel_id, path)
);
CREATE INDEX parcel_files_file ON parcel_files (file_id);

-- Each use of a parcel. A fork's snapshot need not last, since its children end with their nodes.
CREATE VIEW uses (id, must_last) AS
    SELECT snapshot_id, TRUE FROM snapshot_names
    UNION ALL SELECT build_id, TRUE FROM snapshot_names
    UNION ALL SELECT snapshot_id, snapshot_is_own FROM sandboxes WHERE snapshot_id IS NOT NULL
    UNION ALL SELECT durable_snapshot_id, TRUE FROM sandboxes WHERE durable_snapshot_id IS NOT NULL
    UNION ALL SELECT build_id, TRUE FROM sandboxes WHERE ended_at IS NULL
    UNION ALL SELECT folder, TRUE FROM builds JOIN template_tags ON build_id = id
    UNION ALL SELECT build_id, TRUE FROM baked_templates
    UNION ALL SELECT build_id, TRUE FROM parcels WHERE build_id IS NOT NULL;
