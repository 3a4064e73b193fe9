"""Guests that together use several times the daemon's memory, and sleeps of real length."""

import pytest
from conftest import connected_daemon
from e2b import Sandbox
from support.guest import background, run
from support.quotas import new_key
from support.shortage import (
    fetch,
    fill_memory,
    finish_filling,
    oom_kills,
    wait_until_asleep,
)

from devtools.limits import memory_limit


@pytest.mark.parametrize(("limit_mib", "count", "mib"), [(3000, 12, 330), (2048, 18, 342)])
def test_all_finish_with_the_right_checksums(new_daemon, host, limit_mib, count, mib):
    if host.is_lab:
        limit_mib, count, mib = limit_mib // 4, count // 4, 200
    daemon = new_daemon({"start.standbys": 2, "start.spare_slots": 16}, start=False)
    with memory_limit(daemon, limit_mib) as cgroup:
        daemon.start().use()
        other = Sandbox.create(timeout=3600, api_key=new_key(daemon))
        filled = fill_memory(count, mib)
        assert daemon.metrics()["swapped_bytes"] > 0
        assert run(other, "echo alive") == "alive"
        finish_filling(filled)
        assert oom_kills(daemon, cgroup) == 0
        assert other.kill()


def test_a_guest_sleeps_while_a_reply_takes_a_minute_and_its_stream_stays(seed):
    with connected_daemon(seed, {"sleep.idle_seconds": 0.25}) as daemon:
        daemon.use()
        call = background(Sandbox.create(timeout=1800), fetch("/held/60"))
        wait_until_asleep(daemon)
        assert call.wait().stdout == "b'released'\n"
        # For the reply, the stream's keepalive message and the end of an idle connection.
        assert daemon.metrics()['wake_seconds_count{cause="idle"}'] <= 4
        daemon.kill_all()
