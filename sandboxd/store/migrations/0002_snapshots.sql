-- JSON objects. The variables are kept for a boot from disk, and for forks.
ALTER TABLE sandboxes ADD COLUMN env TEXT NOT NULL DEFAULT '{}';
ALTER TABLE sandboxes ADD COLUMN lifecycle TEXT NOT NULL DEFAULT '{}';
-- What it was started from or, while it is paused, will be. NULL for a template.
ALTER TABLE sandboxes ADD COLUMN snapshot_id TEXT;
ALTER TABLE sandboxes ADD COLUMN snapshot_is_own BOOLEAN NOT NULL DEFAULT FALSE;
ALTER TABLE sandboxes ADD COLUMN snapshot_is_mapped BOOLEAN NOT NULL DEFAULT FALSE;
-- A JSON object, or NULL while it runs. While it is set, slot and lease mean nothing.
ALTER TABLE sandboxes ADD COLUMN paused TEXT;

CREATE INDEX sandboxes_snapshot ON sandboxes (snapshot_id) WHERE snapshot_id IS NOT NULL;

-- The snapshots that users have asked for, which serve as templates.
CREATE TABLE snapshot_names (
    team_id TEXT NOT NULL REFERENCES teams (id),
    name TEXT NOT NULL,
    tag TEXT NOT NULL,
    snapshot_id TEXT NOT NULL,
    build_id TEXT NOT NULL,
    sandbox_id TEXT NOT NULL,
    env TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (team_id, name, tag)
);

CREATE INDEX snapshot_names_snapshot ON snapshot_names (snapshot_id);
