-- The artifacts that have lost a replica since garbage collection last looked.
CREATE TABLE released_parcels (released_id TEXT PRIMARY KEY);

-- From now on, a file that no artifact has is always marked.
UPDATE files SET released_at = 0
    WHERE released_at IS NULL AND NOT EXISTS (SELECT 1 FROM parcel_files WHERE file_id = files.id);

-- Dropping `holders_node` could deadlock with the queries of older nodes that still run.
CREATE INDEX holders_in_order ON holders (node, parcel_id);
