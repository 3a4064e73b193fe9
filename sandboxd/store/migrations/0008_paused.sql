-- With these, a daemon finds the few sandboxes that it must look at among any number of paused ones.
--
-- Nodes of the release before this one may still be running. Their prepared statements would fail
-- if `sandboxes` had a new column, so it gets none. They don't fill the two new tables either; a
-- newer node adds what is missing there.

-- A query must repeat these conditions word for word, or SQLite can't use the index.
CREATE INDEX sandboxes_active ON sandboxes (node) WHERE ended_at IS NULL
    AND (paused IS NULL OR paused LIKE '%"cause":"idle"%' OR paused LIKE '%"cause":"move"%'
    OR paused LIKE '%"is_unsaved":true%');
CREATE INDEX sandboxes_seem_running ON sandboxes (team_id, started_at, id) WHERE ended_at IS NULL
    AND (paused IS NULL OR paused LIKE '%"cause":"idle"%' OR paused LIKE '%"cause":"move"%');
CREATE INDEX sandboxes_timing_out ON sandboxes (node, id) WHERE ended_at IS NULL
    AND paused LIKE '%"timeout":"running"%';
CREATE INDEX sandboxes_paused_on_node ON sandboxes (node, id, epoch, access_token)
    WHERE ended_at IS NULL AND paused IS NOT NULL;
CREATE INDEX sandboxes_labelled ON sandboxes (id) WHERE ended_at IS NULL AND metadata <> '{}';
CREATE INDEX sandboxes_template ON sandboxes (team_id, template_id, started_at, id)
    WHERE ended_at IS NULL;

-- These two gain a column, which spares their queries the rows, and so the rows' variables.
DROP INDEX sandboxes_node;
CREATE INDEX sandboxes_node ON sandboxes (node, build_id) WHERE ended_at IS NULL;
DROP INDEX sandboxes_births;
CREATE INDEX sandboxes_births ON sandboxes (team_id, started_at, birth) WHERE birth IS NOT NULL;

-- When a paused sandbox next needs its task. It is NULL for one that waits only for its owner.
CREATE TABLE sandbox_deadlines (
    sandbox_id TEXT PRIMARY KEY REFERENCES sandboxes (id) ON DELETE CASCADE,
    -- The sandbox's epoch when this was written. After a change of owner, it is written again.
    sandbox_epoch BIGINT NOT NULL,
    due_at BIGINT
);
CREATE INDEX sandbox_deadlines_due ON sandbox_deadlines (due_at, sandbox_id)
    WHERE due_at IS NOT NULL;

-- Finds sandboxes by their metadata. A label is a hash of a team, a key and a value.
CREATE TABLE sandbox_labels (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes (id) ON DELETE CASCADE,
    label BIGINT NOT NULL,
    sandbox_started_at BIGINT NOT NULL,
    PRIMARY KEY (sandbox_id, label)
);
CREATE INDEX sandbox_labels_order ON sandbox_labels (label, sandbox_started_at, sandbox_id);
