-- Paused sandboxes, snapshots and deleted files pile up. With these, frequent queries read only
-- the rows that they are about.
CREATE INDEX sandboxes_running ON sandboxes (team_id, node)
    WHERE ended_at IS NULL AND paused IS NULL;
CREATE INDEX sandboxes_paused ON sandboxes (team_id) WHERE ended_at IS NULL AND paused IS NOT NULL;
CREATE INDEX sandboxes_births ON sandboxes (team_id, started_at) WHERE birth IS NOT NULL;
CREATE INDEX snapshot_names_age ON snapshot_names (team_id, created_at);
CREATE INDEX files_released ON files (released_at);
