-- The history of each sandbox that keeps one.
CREATE TABLE sandbox_steps (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    number BIGINT NOT NULL,
    team_id TEXT NOT NULL,
    -- Its checkpoint, and the template of that. Both are NULL for a step that has none.
    snapshot_id TEXT,
    build_id TEXT,
    -- An encrypted JSON object: what was done, and when.
    details TEXT NOT NULL,
    PRIMARY KEY (sandbox_id, number)
);
CREATE INDEX sandbox_steps_snapshot ON sandbox_steps (snapshot_id) WHERE snapshot_id IS NOT NULL;
CREATE INDEX sandbox_steps_build ON sandbox_steps (build_id) WHERE build_id IS NOT NULL;

-- This gains the checkpoints.
DROP VIEW uses;
CREATE VIEW uses (id, must_last) AS
    SELECT snapshot_id, TRUE FROM snapshot_names
    UNION ALL SELECT build_id, TRUE FROM snapshot_names
    UNION ALL SELECT snapshot_id, snapshot_is_own FROM sandboxes WHERE snapshot_id IS NOT NULL
    UNION ALL SELECT durable_snapshot_id, TRUE FROM sandboxes WHERE durable_snapshot_id IS NOT NULL
    UNION ALL SELECT build_id, TRUE FROM sandboxes WHERE ended_at IS NULL
    UNION ALL SELECT folder, TRUE FROM builds JOIN template_tags ON build_id = id
    UNION ALL SELECT build_id, TRUE FROM baked_templates
    UNION ALL SELECT build_id, TRUE FROM parcels WHERE build_id IS NOT NULL
    UNION ALL SELECT snapshot_id, TRUE FROM sandbox_steps WHERE snapshot_id IS NOT NULL
    UNION ALL SELECT build_id, TRUE FROM sandbox_steps WHERE build_id IS NOT NULL;
