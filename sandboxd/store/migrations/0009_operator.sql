-- 'active', 'suspended', or 'removed' until all that it has is gone.
ALTER TABLE teams ADD COLUMN state TEXT NOT NULL DEFAULT 'active';
-- A sandbox's own tokens name no key, and earlier releases have handed them out. They stop working
-- with the first key that the team loses.
ALTER TABLE teams ADD COLUMN has_removed_key BOOLEAN NOT NULL DEFAULT FALSE;
-- Rises with each change to the two above, so that a daemon sees cheaply that it must read them.
ALTER TABLE teams ADD COLUMN changes BIGINT NOT NULL DEFAULT 0;

-- These are no columns of `snapshot_names`, since that would break the prepared statements of older
-- nodes that still run. A row counts only while the name has the snapshot `detailed_id`.
CREATE TABLE snapshot_details (
    team_id TEXT NOT NULL,
    name TEXT NOT NULL,
    tag TEXT NOT NULL,
    detailed_id TEXT NOT NULL,
    -- A JSON object: its labels, its size, and the template of its sandbox.
    details TEXT NOT NULL,
    expires_at BIGINT,
    PRIMARY KEY (team_id, name, tag),
    FOREIGN KEY (team_id, name, tag) REFERENCES snapshot_names (team_id, name, tag) ON DELETE CASCADE
);
CREATE INDEX snapshot_details_expiry ON snapshot_details (expires_at) WHERE expires_at IS NOT NULL;

-- This gains the team, whose keys a signed URL is tried with.
DROP INDEX sandboxes_paused_on_node;
CREATE INDEX sandboxes_paused_on_node ON sandboxes (node, id, epoch, access_token, team_id)
    WHERE ended_at IS NULL AND paused IS NOT NULL;
