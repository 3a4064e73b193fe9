-- With its node here, a node reads only its own deadlines.
ALTER TABLE sandbox_deadlines ADD COLUMN due_node TEXT NOT NULL DEFAULT '';
UPDATE sandbox_deadlines SET due_node = (SELECT node FROM sandboxes WHERE id = sandbox_id);
DROP INDEX sandbox_deadlines_due;
CREATE INDEX sandbox_deadlines_due ON sandbox_deadlines (due_node, due_at, sandbox_id)
    WHERE due_at IS NOT NULL;

-- The artifacts that a cluster's backup has found in use, and whose upload it waits for.
CREATE TABLE pinned_parcels (
    pinned_id TEXT NOT NULL,
    backup_id TEXT NOT NULL,
    -- In case the backup is killed.
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (pinned_id, backup_id)
);
