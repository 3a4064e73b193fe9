-- Teams' totals, so that no node has to count rows. Triggers keep them, so they are right whoever
-- writes, a node of an earlier release included. Most triggers wait for the commit, so that a node
-- that is cut off within a transaction holds no lock on a total.

-- A team's total is the sum of its rows, any one of which may be negative. There are several so that
-- writers seldom wait for each other: shard -1 is for claims, 0 to 15 are for sandboxes, and 16 to
-- 31 are for snapshots' names.
CREATE TABLE team_counts (
    team_id TEXT NOT NULL REFERENCES teams (id) ON DELETE CASCADE,
    shard BIGINT NOT NULL,
    -- Of running sandboxes and of claims.
    sandboxes BIGINT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    -- Paused sandboxes and named snapshots.
    stored BIGINT NOT NULL,
    PRIMARY KEY (team_id, shard)
);

-- What a node has taken of a team's quotas for a VM that no row shows yet, or ever will.
CREATE TABLE quota_claims (
    node TEXT NOT NULL,
    number BIGINT NOT NULL,
    team_id TEXT NOT NULL REFERENCES teams (id) ON DELETE CASCADE,
    -- The claim ends when this sandbox's row takes its place.
    sandbox_id TEXT,
    sandboxes BIGINT NOT NULL,
    cpus BIGINT NOT NULL,
    memory_mib BIGINT NOT NULL,
    PRIMARY KEY (node, number)
);
CREATE INDEX quota_claims_sandbox ON quota_claims (sandbox_id);

-- A sandbox that is idle, moving or frozen keeps its share.
CREATE FUNCTION uses_quota(ended_at BIGINT, paused TEXT) RETURNS INTEGER LANGUAGE sql IMMUTABLE AS $$
    SELECT (ended_at IS NULL AND (paused IS NULL OR paused LIKE '%"cause":"idle"%'
        OR paused LIKE '%"cause":"move"%' OR paused LIKE '%"is_frozen":true%'))::INTEGER
$$;

CREATE FUNCTION is_stored(ended_at BIGINT, paused TEXT) RETURNS INTEGER LANGUAGE sql IMMUTABLE AS $$
    SELECT (ended_at IS NULL AND paused IS NOT NULL)::INTEGER
$$;

CREATE FUNCTION add_to_counts(TEXT, BIGINT, BIGINT, BIGINT, BIGINT, BIGINT) RETURNS VOID
LANGUAGE plpgsql AS $$
BEGIN
    IF ($3, $4, $5, $6) <> (0, 0, 0, 0) THEN
        INSERT INTO team_counts AS it VALUES ($1, $2, $3, $4, $5, $6)
            ON CONFLICT (team_id, shard) DO UPDATE SET sandboxes = it.sandboxes + $3,
            cpus = it.cpus + $4, memory_mib = it.memory_mib + $5, stored = it.stored + $6;
    END IF;
END $$;

CREATE FUNCTION count_sandbox() RETURNS TRIGGER LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    ran INTEGER := CASE WHEN TG_OP = 'INSERT' THEN 0 ELSE uses_quota(OLD.ended_at, OLD.paused) END;
    runs INTEGER := CASE WHEN TG_OP = 'DELETE' THEN 0 ELSE uses_quota(NEW.ended_at, NEW.paused) END;
    more BIGINT := runs - ran;
    more_cpus BIGINT := COALESCE(runs * NEW.cpus, 0) - COALESCE(ran * OLD.cpus, 0);
    more_mib BIGINT := COALESCE(runs * NEW.memory_mib, 0) - COALESCE(ran * OLD.memory_mib, 0);
    claim quota_claims;
BEGIN
    IF more_cpus > 0 OR more_mib > 0 THEN
        FOR claim IN DELETE FROM quota_claims WHERE sandbox_id = NEW.id RETURNING * LOOP
            more := more - claim.sandboxes;
            more_cpus := more_cpus - claim.cpus;
            more_mib := more_mib - claim.memory_mib;
        END LOOP;
    END IF;
    PERFORM add_to_counts(COALESCE(NEW.team_id, OLD.team_id), pg_backend_pid() % 16, more, more_cpus,
        more_mib, is_stored(NEW.ended_at, NEW.paused) - is_stored(OLD.ended_at, OLD.paused));
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER count_added AFTER INSERT ON sandboxes DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW WHEN (NEW.ended_at IS NULL) EXECUTE FUNCTION count_sandbox();
CREATE CONSTRAINT TRIGGER count_deleted AFTER DELETE ON sandboxes DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW WHEN (OLD.ended_at IS NULL) EXECUTE FUNCTION count_sandbox();
CREATE CONSTRAINT TRIGGER count_changed AFTER UPDATE ON sandboxes DEFERRABLE INITIALLY DEFERRED
    FOR EACH ROW WHEN ((OLD.ended_at, OLD.paused, OLD.cpus, OLD.memory_mib)
    IS DISTINCT FROM (NEW.ended_at, NEW.paused, NEW.cpus, NEW.memory_mib))
    EXECUTE FUNCTION count_sandbox();

-- One statement may delete all of a team's names, so this runs once for each statement.
CREATE FUNCTION count_names() RETURNS TRIGGER LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    PERFORM add_to_counts(team_id, 16 + pg_backend_pid() % 16, 0, 0, 0, COUNT(*) * TG_ARGV[0]::BIGINT)
        FROM changed GROUP BY team_id ORDER BY team_id;
    RETURN NULL;
END $$;

CREATE TRIGGER count_added AFTER INSERT ON snapshot_names REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION count_names(1);
CREATE TRIGGER count_deleted AFTER DELETE ON snapshot_names REFERENCING OLD TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION count_names('-1');

INSERT INTO team_counts SELECT team_id, 0, SUM(uses_quota(ended_at, paused)),
    SUM(uses_quota(ended_at, paused) * cpus), SUM(uses_quota(ended_at, paused) * memory_mib),
    SUM(is_stored(ended_at, paused)) FROM sandboxes GROUP BY team_id;
INSERT INTO team_counts SELECT team_id, 16, 0, 0, 0, COUNT(*) FROM snapshot_names GROUP BY team_id;

-- Claims what a VM needs beyond what its sandbox's row has. If that would pass a limit, it returns
-- one row, with that quota and with what the team uses apart from this sandbox.
CREATE FUNCTION claim_quota(
    claimer TEXT, claim BIGINT, team TEXT, sandbox TEXT, new_cpus BIGINT, new_mib BIGINT,
    most BIGINT, most_cpus BIGINT, most_mib BIGINT
) RETURNS TABLE (quota TEXT, used BIGINT, used_cpus BIGINT, used_mib BIGINT) LANGUAGE plpgsql AS $$
DECLARE
    own RECORD;
BEGIN
    SELECT COUNT(*) AS sandboxes, COALESCE(MAX(cpus), 0) AS cpus, COALESCE(MAX(memory_mib), 0) AS mib
        INTO own FROM sandboxes WHERE id = sandbox AND uses_quota(ended_at, paused) = 1;
    new_cpus := GREATEST(new_cpus - own.cpus, 0);
    new_mib := GREATEST(new_mib - own.mib, 0);
    IF new_cpus = 0 AND new_mib = 0 THEN
        RETURN;
    END IF;
    -- A team's claims take turns, so they must not wait for the disk.
    PERFORM set_config('synchronous_commit', 'off', TRUE),
        pg_advisory_xact_lock(hashtext('sandboxd quota'), hashtext(team));
    SELECT COALESCE(SUM(sandboxes), 0), COALESCE(SUM(cpus), 0), COALESCE(SUM(memory_mib), 0)
        INTO used, used_cpus, used_mib FROM team_counts WHERE team_id = team;
    quota := CASE
        WHEN own.sandboxes = 0 AND used >= most THEN 'sandboxes'
        WHEN new_cpus > 0 AND used_cpus + new_cpus > most_cpus THEN 'cpus'
        WHEN new_mib > 0 AND used_mib + new_mib > most_mib THEN 'memory'
    END;
    IF quota IS NOT NULL THEN
        RETURN QUERY SELECT quota, used - own.sandboxes, used_cpus - own.cpus, used_mib - own.mib;
        RETURN;
    END IF;
    INSERT INTO quota_claims VALUES (claimer, claim, team, sandbox, 1 - own.sandboxes, new_cpus, new_mib);
    PERFORM add_to_counts(team, -1, 1 - own.sandboxes, new_cpus, new_mib, 0);
END $$;

-- What each team stores on all nodes together, and in the bucket alone.
CREATE TABLE team_bytes (
    team_id TEXT PRIMARY KEY,
    on_nodes BIGINT NOT NULL DEFAULT 0,
    in_bucket BIGINT NOT NULL DEFAULT 0
);

CREATE FUNCTION count_bytes() RETURNS TRIGGER LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    -- Every node may write this row each second, and measures again after a failure.
    IF TG_OP <> 'DELETE' THEN
        PERFORM set_config('synchronous_commit', 'off', TRUE);
    END IF;
    INSERT INTO team_bytes AS it
        VALUES (COALESCE(NEW.team_id, OLD.team_id), COALESCE(NEW.bytes, 0) - COALESCE(OLD.bytes, 0))
        ON CONFLICT (team_id) DO UPDATE SET on_nodes = it.on_nodes + EXCLUDED.on_nodes;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER count_bytes AFTER INSERT OR UPDATE OR DELETE ON team_storage
    DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION count_bytes();

INSERT INTO team_bytes SELECT team_id, SUM(bytes) FROM team_storage GROUP BY team_id;
