"""The way out, tried with the daemon in a namespace whose only neighbours are stand-in servers."""

import contextlib
import shlex

import pytest
from conftest import connected_daemon, from_host
from e2b import CommandExitException, Sandbox, SandboxException
from support import internet, packages
from support.browser import Refused, start_site
from support.guest import background, python, run, succeeds, wait_until
from support.internet import ALPHA, BANNED, BETA, HOST, LINK_LOCAL, MIRROR, PRIVATE

from devtools.host import wait_for

EVERYTHING = ["0.0.0.0/0"]
OPERATOR = {
    "egress.dns_servers": [ALPHA],
    "egress.allow": ["10.8.0.0/24", f"{BANNED}/32"],
    "egress.deny": [f"{BANNED}/32"],
    "egress.max_connections": 24,
    "egress.max_mbit_per_second": 8,
}


@pytest.fixture(scope="module")
def connected(seed):
    with connected_daemon(seed, OPERATOR) as daemon:
        yield daemon


@pytest.fixture
def shared_daemon(connected):
    """In this file, `daemon` and `sandbox` have the stand-in internet."""
    from_host(connected, f"http://{ALPHA}/seen")
    return connected


def seen(daemon):
    """What has reached any stand-in since the last look."""
    return set(from_host(daemon, f"http://{ALPHA}/seen").splitlines())


def fetch(sandbox, *targets):
    """For each, the address that answered, or nothing."""
    commands = (f"curl -sk --max-time 300 {target}; echo '|'" for target in targets)
    return [part.strip() for part in run(sandbox, "; ".join(commands)).split("|")[:-1]]


def resolve(sandbox, name):
    return set(run(sandbox, f"getent ahosts {name} | cut -d' ' -f1").split())


def send_udp(sandbox, *addresses):
    run(sandbox, "; ".join(f"echo hello > /dev/udp/{address}/7" for address in addresses))


def test_tcp_udp_and_dns_work(sandbox):
    targets = [ALPHA, "https://beta.example.net", "mirror.example.net"]
    assert fetch(sandbox, *targets) == [ALPHA, BETA, MIRROR]
    # This answer is too long for UDP.
    assert len(resolve(sandbox, "many.example.org")) == 100
    assert resolve(sandbox, "unknown.example.org") == set()
    program = f"""
import os, socket
udp = socket.socket(type=socket.SOCK_DGRAM)
for address, size in [("{ALPHA}", 1), ("{BETA}", 1400), ("{ALPHA}", 20000)]:
    data = os.urandom(size)
    udp.sendto(data, (address, 7))
    assert udp.recvfrom(65535) == (data, (address, 7))
tcp, data = socket.create_connection(("{ALPHA}", 7)), os.urandom(50000)
tcp.sendall(data)
tcp.shutdown(socket.SHUT_WR)
print(tcp.makefile("rb").read() == data)
"""
    assert python(sandbox, program) == "True"


def test_ping_reaches_only_what_the_rules_allow(daemon):
    sandbox = Sandbox.create(timeout=1800, network={"deny_out": [BETA]})
    for size in (57, 3000):
        answer = run(sandbox, f"ping -n -c 2 -i 0.2 -w 300 -s {size} alpha.example.org")
        assert f"{size + 8} bytes from {ALPHA}" in answer
        assert not any(word in answer for word in ("BAD", "DUP", "wrong"))
    # The last address is allowed, and has no machine.
    silent = [BETA, HOST, PRIVATE, BANNED, LINK_LOCAL, "198.51.100.77"]
    script = "".join(f"ping -q -c 1 -W 3 {address} & " for address in silent) + "wait"
    assert run(sandbox, script).count(" 0 received") == len(silent)


@pytest.mark.any_runtime
def test_pip_npm_apt_and_git_work(sandbox):
    url = "http://mirror.example.net"
    files = packages.python_index() | packages.npm_registry(url) | packages.apt_repository()
    sandbox.files.write_files([{"path": f"out/{n}", "data": data} for n, data in files.items()])
    run(
        sandbox,
        "git init -q out/git && cd out/git && "
        "git -c user.name=a -c user.email=a@b commit -q --allow-empty -m 'from git' && "
        "git update-server-info && rm -r .git/hooks && cd .. && "
        f"find * -type f -printf '-T %p {url}/%p\\n' | xargs curl -sf -H Expect:",
    )

    run(sandbox, f"pip install -q --trusted-host mirror.example.net -i {url}/simple standin")
    assert (
        run(sandbox, "python -m standin; ls /usr/local/lib/python3*/*/standin.py")[:8] == "from pip"
    )
    run(sandbox, f"npm install -g --no-audit --no-update-notifier --registry {url}/npm standin")
    assert run(sandbox, "node /usr/local/lib/node_modules/standin") == "from npm"
    assert (
        run(sandbox, f"git clone -q {url}/git/.git got && git -C got log --format=%s") == "from git"
    )
    apt = (
        "rm /etc/apt/sources.list.d/*; "
        f"echo 'deb [trusted=yes] {url}/apt ./' > /etc/apt/sources.list; "
        "(apt-get update && apt-get install -y standin) >&2; cat /opt/standin"
    )
    assert run(sandbox, apt, user="root") == "from apt"


def test_the_host_and_private_ranges_are_closed_whatever_a_tenant_allows(daemon):
    closed = [HOST, internet.HOST_IN_MIRRORS_RANGE, PRIVATE, LINK_LOCAL, BANNED]
    ipv6 = f"[{internet.IPV6}]"
    # Each of them does answer the host.
    for address in [*closed, ipv6]:
        assert from_host(daemon, f"http://{address}/") == address.strip("[]")
    seen(daemon)

    sandbox = Sandbox.create(network={"allow_out": [*closed, "::/0"]}, timeout=1800)
    api = [f"{address}:{internet.API_PORT}/health" for address in (HOST, "169.254.0.22")]
    assert set(fetch(sandbox, *closed, *api, "169.254.0.22:15001", f"-g {ipv6}")) == {""}
    send_udp(sandbox, PRIVATE, LINK_LOCAL, BANNED, BETA)
    assert wait_for("the last datagram", lambda: seen(daemon)) == {f"udp {BETA}"}


@pytest.mark.vm_only("a container can't change its network")
def test_root_in_the_guest_gets_no_further_by_changing_its_network(daemon, sandbox):
    run(
        sandbox,
        "sysctl -qw net.ipv6.conf.eth0.disable_ipv6=0 net.ipv4.conf.all.route_localnet=1; "
        "ip address add 2001:db8::5/64 dev eth0 nodad; "
        f"ip neighbour add {internet.IPV6} lladdr 02:73:62:78:00:22 dev eth0; "
        f"ip address add {internet.GATEWAY}/32 dev eth0; "
        "ip route add 127.0.0.9 via 169.254.0.22 table local",
        user="root",
    )
    attempts = [f"-g [{internet.IPV6}]", f"--interface {internet.GATEWAY} {ALPHA}", "127.0.0.9"]
    assert fetch(sandbox, *(f"--connect-timeout 3 {attempt}" for attempt in attempts)) == [""] * 3
    assert seen(daemon) == set()


def test_dns_answers_hold_only_what_can_be_reached(sandbox):
    assert resolve(sandbox, "mixed.example.org") == {BETA}
    for name in ("private", "host", "loopback"):
        assert resolve(sandbox, f"{name}.example.org") == set()


def test_sandboxes_cannot_reach_each_other(daemon, sandbox):
    other = Sandbox.create(timeout=1800)
    background(other, "python -m http.server 8000")
    wait_until(other, "curl -f localhost:8000")
    through_proxy = f"-H 'Host: {other.get_host(8000)}' {HOST}:{internet.API_PORT}"
    assert fetch(sandbox, "169.254.0.21:8000", "169.254.0.22:8000", through_proxy) == [""] * 3


def test_without_internet_access_nothing_leaves_not_even_dns(daemon):
    sandbox = Sandbox.create(allow_internet_access=False, timeout=1800)
    send_udp(sandbox, ALPHA)
    assert fetch(sandbox, ALPHA, "secret.example.org") == ["", ""]
    assert seen(daemon) == set()


def test_allowed_addresses_beat_denied_ones(daemon):
    network = {"allow_out": [ALPHA], "deny_out": ["198.51.100.0/24"]}
    sandbox = Sandbox.create(network=network, timeout=1800)
    assert fetch(sandbox, "alpha.example.org", BETA, MIRROR) == [ALPHA, "", MIRROR]
    assert sandbox.get_info().network["allow_out"] == [ALPHA]


def test_a_domain_rule_dials_where_the_name_leads(daemon):
    network = {"allow_out": ["*.Example.org"], "deny_out": EVERYTHING}
    sandbox = Sandbox.create(network=network, timeout=1800)
    allowed = [
        "alpha.example.org",
        "https://deep.sub.example.org",
        # The guest names an allowed host and dials another.
        f"-H 'Host: alpha.example.org' {BETA}",
        f"--resolve alpha.example.org:443:{PRIVATE} https://alpha.example.org",
    ]
    assert fetch(sandbox, *allowed) == [ALPHA] * 4
    seen(daemon)
    refused = [
        ALPHA,
        f"https://{ALPHA}",
        "beta.example.net",
        f"--resolve beta.example.net:443:{ALPHA} https://beta.example.net",
        *(f"-H 'Host: {name}.example.org' {ALPHA}" for name in ("private", "host", "loopback")),
    ]
    assert set(fetch(sandbox, *refused)) == {""}
    assert seen(daemon) == {f"dns {name}.example.org" for name in ("private", "host", "loopback")}


def test_an_update_applies_at_once_and_to_open_connections(daemon, sandbox):
    def hold(address):
        command = background(sandbox, f"exec 3<>/dev/tcp/{address}/7; echo hi >&3; cat <&3")
        assert next(iter(command))[0] == "hi\n"
        return command

    cut, kept = hold(BETA), hold(ALPHA)
    sandbox.update_network({"deny_out": [BETA]})
    assert fetch(sandbox, ALPHA, BETA) == [ALPHA, ""]
    wait_for("the reset", lambda: [p.pid for p in sandbox.commands.list()] == [kept.pid])
    with contextlib.suppress(CommandExitException):
        cut.wait()

    with pytest.raises(SandboxException, match="'not an address'"):
        sandbox.update_network({"deny_out": ["not an address"]})
    assert fetch(sandbox, BETA) == [""]
    sandbox.update_network({})
    assert fetch(sandbox, BETA) == [BETA]


def test_connections_are_capped_for_each_sandbox(daemon, sandbox):
    program = f"""
import socket, time
held = []
for _ in range(30):
    try:
        tcp = socket.create_connection(("{ALPHA}", 7))
        tcp.sendall(b"x")
        held += [tcp] * len(tcp.recv(1))
    except ConnectionError:
        pass
print(len(held), end="", flush=True)
time.sleep(3000)
"""
    holder = background(sandbox, f"python -c {shlex.quote(program)}")
    assert next(iter(holder))[0] == "24"
    assert fetch(Sandbox.create(), ALPHA) == [ALPHA]
    holder.kill()
    wait_until(sandbox, f"curl -f {ALPHA}")


def test_bandwidth_is_capped_over_all_connections(sandbox):
    # 4 MB at 1 MB/s. A slow machine only takes longer, so this can't fail by chance.
    two = f"curl -sZ --parallel-immediate {ALPHA}/bytes/2000000 {BETA}/bytes/2000000 | wc -c"
    size, millis = run(sandbox, f"s=$(date +%s%3N); {two}; echo $(($(date +%s%3N) - s))").split()
    assert int(size) == 4_000_000
    assert int(millis) >= 3800


def test_the_rules_outlive_the_egress_process_and_the_daemon(daemon):
    sandbox = Sandbox.create(timeout=1800)
    sandbox.update_network({"deny_out": [BETA]})
    daemon.host.run(shlex.join(["kill", "-9", *map(str, daemon.egress_pids())]))
    wait_until(sandbox, f"curl -f {ALPHA}")
    assert not succeeds(sandbox, f"curl -f {BETA}")

    daemon.stop("KILL")
    daemon.start()
    assert fetch(sandbox, ALPHA, BETA) == [ALPHA, ""]


def test_the_hosts_network_is_untouched(daemon, sandbox):
    assert fetch(sandbox, ALPHA) == [ALPHA]
    links = daemon.host.run(f"{daemon.wrapper} ip -br link").splitlines()
    assert [link.split("@")[0].split()[0] for link in links if "UP" in link] == ["lo", "out"]
    assert daemon.host.run(f"{daemon.wrapper} nft list ruleset") == ""


def browse(client, *addresses, **context):
    """For each, the address that answered, or nothing."""
    session = client.open(**context)[1]
    client.call("Security.setIgnoreCertificateErrors", ignore=True)

    def load(address):
        if "errorText" in client.call("Page.navigate", session, url=address):
            return ""
        return client.evaluate(session, "fetch('/').then(it => it.text())")

    return [load(address) for address in addresses]


def test_the_browser_has_its_sandboxs_rules_whatever_proxy_is_asked_for(daemon, sandbox, cdp):
    narrow = Sandbox.create(network={"allow_out": ["alpha.example.org"], "deny_out": EVERYTHING})
    free, bound = cdp(daemon, sandbox), cdp(daemon, narrow)
    assert daemon.metrics()["browsers"] == 1
    public = ["http://alpha.example.org", "https://beta.example.net", f"http://{BETA}"]
    closed = [BANNED, PRIVATE, HOST, LINK_LOCAL, "private.example.org", "loopback.example.org"]
    assert browse(free, *public) == [ALPHA, BETA, BETA]
    assert not any(browse(free, *(f"http://{host}" for host in closed)))
    seen(daemon)
    assert browse(bound, *public) == [ALPHA, "", ""]

    proxied = bound.call("Target.createBrowserContext", proxyServer=f"http://{BETA}:80")
    assert browse(bound, *public, **proxied) == ["", "", ""]
    assert seen(daemon) == {"dns alpha.example.org", f"http {ALPHA}"}
    for asked in ({"proxyServer": "direct://"}, {"proxyBypassList": "*"}):
        with pytest.raises(Refused, match="proxy"):
            bound.call("Target.createBrowserContext", **asked)
    # A proxy that the sandbox may reach is used.
    start_site(narrow)
    proxied = bound.call("Target.createBrowserContext", proxyServer="localhost:8000")
    session = bound.open("http://far.example.com/target", **proxied)[1]
    assert bound.evaluate(session, "document.body.innerText") == "http://far.example.com/target"

    sandbox.update_network({"deny_out": [BETA]})
    assert browse(free, *public) == [ALPHA, "", ""]
