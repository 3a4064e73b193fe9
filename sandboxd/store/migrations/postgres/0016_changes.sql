-- With these, a node reads what has changed, and not all that there is.

-- Each node's last change, apart from its lease and its load. A removed node keeps its row.
CREATE TABLE node_changes (
    changed_name TEXT PRIMARY KEY,
    number BIGSERIAL
);
CREATE INDEX node_changes_number ON node_changes (number);

CREATE FUNCTION note_node_change() RETURNS TRIGGER LANGUAGE plpgsql AS $$
BEGIN
    -- Changes then commit in the order of their numbers, so a reader misses none.
    PERFORM pg_advisory_xact_lock(hashtext('sandboxd nodes'));
    INSERT INTO node_changes VALUES (COALESCE(NEW.name, OLD.name))
        ON CONFLICT (changed_name) DO UPDATE SET number = EXCLUDED.number;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER note_added_or_removed AFTER INSERT OR DELETE ON nodes
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note_node_change();
CREATE CONSTRAINT TRIGGER note_changed AFTER UPDATE ON nodes DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW WHEN (
        (OLD.session, OLD.is_up, OLD.is_draining, OLD.report = '{}', OLD.report LIKE '%"is_ready":true%')
        <> (NEW.session, NEW.is_up, NEW.is_draining, NEW.report = '{}', NEW.report LIKE '%"is_ready":true%')
    ) EXECUTE FUNCTION note_node_change();

INSERT INTO node_changes SELECT name FROM nodes;

-- The artifacts that have lost a replica since garbage collection last looked.
CREATE TABLE released_parcels (released_id TEXT PRIMARY KEY);

-- From now on, a file that no artifact has is always marked.
UPDATE files SET released_at = 0
    WHERE released_at IS NULL AND NOT EXISTS (SELECT 1 FROM parcel_files WHERE file_id = files.id);

DROP INDEX holders_node;
CREATE INDEX holders_node ON holders (node, parcel_id);
