"""Copies a paused sandbox in a stopped daemon's data folder, which is much faster than pausing
thousands. Each copy has a row and a snapshot's folder of its own. The folder's files are hard
links, so all copies share the original's pages."""

import shlex

from .daemon import Daemon

SCRIPT = """
import json, os, secrets, shutil, sqlite3, sys, uuid
folder, original, first, end = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
database = sqlite3.connect(f"{folder}/sandboxd.db")
database.row_factory = sqlite3.Row
row = dict(database.execute("SELECT * FROM sandboxes WHERE id = ?", [original]).fetchone())
insert = f"INSERT INTO sandboxes VALUES ({', '.join('?' * len(row))})"
snapshots = f"{folder}/snapshots/{row['team_id']}"
for number in range(first, end):
    copy = row | {
        "id": secrets.token_hex(12),
        "snapshot_id": str(uuid.uuid4()),
        "access_token": secrets.token_hex(32),
        "started_at": row["started_at"] + number + 1,
        "metadata": json.dumps(json.loads(row["metadata"]) | {"copy": str(number)}),
    }
    database.execute(insert, list(copy.values()))
    source, target = (f"{snapshots}/{it['snapshot_id']}" for it in (row, copy))
    shutil.copytree(source, target, copy_function=os.link)
    if number % 50 == 0:
        database.commit()
database.commit()
database.close()
"""


def copy_paused(daemon: Daemon, sandbox_id: str, numbers: range) -> None:
    """Each copy has its number in its metadata, under `copy`. A higher one has started later."""
    arguments = [str(it) for it in (daemon.data_dir, sandbox_id, numbers.start, numbers.stop)]
    daemon.host.run(shlex.join(["python3", "-Sc", SCRIPT, *arguments]))
