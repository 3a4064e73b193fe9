-- Times are Unix microseconds. The types are ones that SQLite and PostgreSQL share.

CREATE TABLE teams (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL UNIQUE,
    created_at BIGINT NOT NULL
);

CREATE TABLE api_keys (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL REFERENCES teams (id),
    -- SHA-256, in hex. A key is 160 random bits, so it needs no salt and no slow hash.
    hash TEXT NOT NULL UNIQUE,
    -- The key's last four characters, by which a person can tell it.
    suffix TEXT NOT NULL,
    created_at BIGINT NOT NULL
);

CREATE TABLE templates (
    id TEXT PRIMARY KEY,
    -- NULL for a stock template, which every team may use.
    team_id TEXT REFERENCES teams (id),
    -- Names the folder that new sandboxes start from.
    build_id TEXT NOT NULL,
    -- A digest of what that build was made from.
    fingerprint TEXT NOT NULL
);

CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL REFERENCES teams (id),
    template_id TEXT NOT NULL,
    build_id TEXT NOT NULL,
    hypervisor TEXT NOT NULL,
    envd_version TEXT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    disk_mib BIGINT NOT NULL,
    slot BIGINT NOT NULL,
    lease TEXT NOT NULL,
    access_token TEXT,
    traffic_token TEXT,
    -- JSON objects.
    metadata TEXT NOT NULL,
    network TEXT NOT NULL,
    idempotency_key TEXT,
    request_digest TEXT,
    started_at BIGINT NOT NULL,
    end_at BIGINT NOT NULL,
    -- Both NULL while it runs. An ended row stays a while, to tell callers why it ended.
    ended_at BIGINT,
    end_reason TEXT
);

CREATE INDEX sandboxes_live ON sandboxes (team_id, started_at, id) WHERE ended_at IS NULL;
CREATE INDEX sandboxes_ended ON sandboxes (ended_at) WHERE ended_at IS NOT NULL;
CREATE UNIQUE INDEX sandboxes_idempotency ON sandboxes (team_id, idempotency_key)
    WHERE ended_at IS NULL AND idempotency_key IS NOT NULL;
