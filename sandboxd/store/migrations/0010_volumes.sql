-- A deleted volume loses its name at once, and its row when its files are gone. That may be after
-- its team has gone, so it has no reference to that.
CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    team_id TEXT NOT NULL,
    name TEXT,
    -- What its servers have counted, and the size of its image once it has one.
    bytes BIGINT NOT NULL,
    image_bytes BIGINT,
    is_frozen BOOLEAN NOT NULL,
    created_at BIGINT NOT NULL,
    deleted_at BIGINT,
    UNIQUE (team_id, name)
);
CREATE INDEX volumes_deleted ON volumes (deleted_at) WHERE deleted_at IS NOT NULL;
