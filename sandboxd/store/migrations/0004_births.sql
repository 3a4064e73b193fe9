-- How a sandbox was first started, as JSON. It is null for those from before this column.
ALTER TABLE sandboxes ADD COLUMN birth TEXT;
