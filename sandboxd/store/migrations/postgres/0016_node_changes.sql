-- Each node's last change, apart from its lease and its load, so that a node reads only what has
-- changed. A removed node keeps its row.
CREATE TABLE node_changes (
    changed_name TEXT PRIMARY KEY,
    number BIGSERIAL
);
CREATE INDEX node_changes_number ON node_changes (number);

CREATE FUNCTION note_node_change() RETURNS TRIGGER LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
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
