-- Where templates' files lie on a memory device that several hosts share.
CREATE TABLE device_extents (
    id TEXT PRIMARY KEY,
    -- The id in the device's header.
    device TEXT NOT NULL,
    start BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    file_id TEXT NOT NULL,
    -- The data folder of the node that has allocated it, and when that was.
    writer TEXT NOT NULL,
    allocated_at BIGINT NOT NULL,
    -- Until this is true it has one user, which writes it. Afterwards it never changes.
    is_written BOOLEAN NOT NULL DEFAULT FALSE
);
CREATE INDEX device_extents_file ON device_extents (device, file_id);

-- The nodes that may be writing or mapping an extent. One that is down may be doing so too.
CREATE TABLE extent_users (
    node TEXT NOT NULL REFERENCES nodes (name) ON DELETE CASCADE,
    extent_id TEXT NOT NULL REFERENCES device_extents (id),
    PRIMARY KEY (node, extent_id)
);
CREATE INDEX extent_users_extent ON extent_users (extent_id);
