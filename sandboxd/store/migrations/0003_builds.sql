-- The templates that users build. `templates` keeps what the daemon builds by itself.
CREATE TABLE user_templates (
    team_id TEXT NOT NULL REFERENCES teams (id),
    name TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    spawned_at BIGINT,
    spawn_count BIGINT NOT NULL DEFAULT 0,
    build_count BIGINT NOT NULL DEFAULT 0,
    PRIMARY KEY (team_id, name)
);

CREATE TABLE builds (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT NOT NULL,
    -- waiting, building, ready or error.
    status TEXT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    disk_mib BIGINT NOT NULL,
    -- A JSON array: the tags that it gets when it is ready.
    tags TEXT NOT NULL,
    -- Once it is ready. Builds with equal fingerprints share a folder, which stays while one has a tag.
    folder TEXT,
    fingerprint TEXT,
    -- Once it has failed.
    failed_step TEXT,
    reason TEXT,
    created_at BIGINT NOT NULL,
    finished_at BIGINT,
    FOREIGN KEY (team_id, name) REFERENCES user_templates (team_id, name) ON DELETE CASCADE
);

CREATE INDEX builds_of_template ON builds (team_id, name, created_at);

CREATE TABLE template_tags (
    team_id TEXT NOT NULL,
    name TEXT NOT NULL,
    tag TEXT NOT NULL,
    build_id TEXT NOT NULL REFERENCES builds (id) ON DELETE CASCADE,
    created_at BIGINT NOT NULL,
    PRIMARY KEY (team_id, name, tag)
);

CREATE INDEX template_tags_build ON template_tags (build_id);

CREATE TABLE build_logs (
    build_id TEXT NOT NULL REFERENCES builds (id) ON DELETE CASCADE,
    number BIGINT NOT NULL,
    at BIGINT NOT NULL,
    -- 0 is debug, and 3 is error.
    level BIGINT NOT NULL,
    step TEXT NOT NULL,
    message TEXT NOT NULL,
    PRIMARY KEY (build_id, number)
);

-- What spares a later build work. Any row may be deleted at any time.
CREATE TABLE build_cache (
    team_id TEXT NOT NULL REFERENCES teams (id),
    key TEXT NOT NULL,
    -- Names a snapshot of the team's, or else a file.
    id TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    used_at BIGINT NOT NULL,
    PRIMARY KEY (team_id, key)
);
