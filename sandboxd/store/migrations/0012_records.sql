ALTER TABLE api_keys ADD COLUMN is_admin BOOLEAN NOT NULL DEFAULT FALSE;

-- `value` and `reference` are encrypted. The reference is what a placeholder names the secret by.
CREATE TABLE team_secrets (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL REFERENCES teams (id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    reference TEXT NOT NULL,
    value TEXT NOT NULL,
    version BIGINT NOT NULL,
    metadata TEXT NOT NULL,
    created_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    UNIQUE (team_id, name)
);

-- Events and usage are written in batches for many teams, so a team that has just been removed
-- must not make one fail. They have no reference to it.
CREATE TABLE events (
    team_id TEXT NOT NULL,
    at BIGINT NOT NULL,
    id TEXT NOT NULL,
    sandbox_id TEXT NOT NULL,
    category TEXT NOT NULL,
    type TEXT NOT NULL,
    bytes BIGINT NOT NULL,
    details TEXT NOT NULL,
    PRIMARY KEY (team_id, at, id)
);
CREATE INDEX events_of_category ON events (team_id, category, at);
CREATE INDEX events_of_sandbox ON events (team_id, sandbox_id, at);

-- What a team has used on one node in the `seconds` from `at`.
CREATE TABLE team_usage (
    team_id TEXT NOT NULL,
    seconds BIGINT NOT NULL,
    at BIGINT NOT NULL,
    node TEXT NOT NULL,
    started BIGINT NOT NULL,
    most_running BIGINT NOT NULL,
    sandbox_millis BIGINT NOT NULL,
    vcpu_millis BIGINT NOT NULL,
    memory_mib_millis BIGINT NOT NULL,
    sent_bytes BIGINT NOT NULL,
    received_bytes BIGINT NOT NULL,
    PRIMARY KEY (team_id, seconds, at, node)
);

-- `target` is encrypted, and has the URL and the secret.
CREATE TABLE webhooks (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL REFERENCES teams (id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    types TEXT NOT NULL,
    is_enabled BOOLEAN NOT NULL,
    target TEXT NOT NULL,
    created_at BIGINT NOT NULL
);
CREATE INDEX webhooks_of_team ON webhooks (team_id);

-- One event for one webhook. `due_at` is null once it has arrived or has been given up.
CREATE TABLE webhook_deliveries (
    webhook_id TEXT NOT NULL REFERENCES webhooks (id) ON DELETE CASCADE,
    event_at BIGINT NOT NULL,
    event_id TEXT NOT NULL,
    due_at BIGINT,
    attempts TEXT NOT NULL,
    PRIMARY KEY (webhook_id, event_at, event_id)
);
CREATE INDEX webhook_deliveries_due ON webhook_deliveries (webhook_id, due_at)
    WHERE due_at IS NOT NULL;

-- The answers to requests that had an Idempotency-Key. `answer` is null while one is under way.
CREATE TABLE idempotent_requests (
    team_id TEXT NOT NULL REFERENCES teams (id) ON DELETE CASCADE,
    idempotency_key TEXT NOT NULL,
    digest TEXT NOT NULL,
    answer TEXT,
    expires_at BIGINT NOT NULL,
    PRIMARY KEY (team_id, idempotency_key)
);
