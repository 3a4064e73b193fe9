"""Tokens that a sandbox uses and never sees, tried against a stand-in for an API."""

import asyncio
import base64
import shlex
from pathlib import Path

import e2b
import playwright
import pytest
from conftest import connected_daemon
from support.api import StandIn, new_token
from support.api_server import LOGIN, SOCKS_PORT, TLS_SOCKS_PORT
from support.guest import TIMEOUT, background, out, run, succeeds, visit, wait_until
from support.internet import ALPHA, API
from support.quotas import new_key, operate
from support.shell import out as shell

from devtools.host import Process, wait_for
from sandboxd import (
    AsyncSandbox,
    AsyncSecret,
    Daemon,
    InvalidRequestError,
    Network,
    Sandbox,
    Secret,
)

HOST, OTHER = "api.example.org", "other.example.org"
CURL = 'curl -sS -H "Authorization: Bearer $API_TOKEN"'
PYTHON = f"""
import os, urllib.request as r
bearer = {{'Authorization': 'Bearer ' + os.environ['API_TOKEN']}}
r.urlopen(r.Request('https://{HOST}/', headers=bearer))
# pip's copy of requests has a list of authorities of its own, as the real one has.
from pip._vendor import requests
requests.get('https://{HOST}/', headers=bearer).raise_for_status()
"""
NODE = (
    f"fetch('https://{HOST}/', {{headers: {{authorization: 'Bearer ' + process.env.API_TOKEN}}}})"
)
WEBSOCKET = rf"""
import os, socket, ssl
tls = ssl.create_default_context().wrap_socket(socket.create_connection(('{HOST}', 443)), server_hostname='{HOST}')
tls.sendall(b'GET /socket HTTP/1.1\r\nHost: {HOST}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n'
    b'Sec-WebSocket-Key: a2V5\r\nAuthorization: ' + os.environb[b'API_TOKEN'] + b'\r\n\r\n')
reply = tls.makefile('rb')
assert b' 101 ' in reply.readline() and b'connection: upgrade\r\n' in map(bytes.lower, iter(reply.readline, b'\r\n'))
while reply.read(1) != b'\x81': pass
print(reply.read(reply.read(1)[0]).decode())
tls.sendall(b'both ways')
print(reply.read(9).decode())
"""  # noqa: E501
HTTP2_SERVER = """
const [address, folder] = process.argv.slice(1), read = (name) => fs.readFileSync(`${folder}/${name}`);
http2.createSecureServer({key: read("server.key"), cert: read("server.pem")}, (request, reply) => {
  const headers = {...request.headers, host: request.authority};
  fs.appendFileSync(`${folder}/log`, JSON.stringify({headers}) + "\\n");
  request.pipe(reply);
}).listen(2443, address, () => console.log("ready"));
"""  # noqa: E501


@pytest.fixture(scope="module")
def world(seed):
    api = StandIn(seed.host)
    with (
        connected_daemon(seed, {"egress.dns_servers": [API]}, api.trust) as daemon,
        api.running(f"nsenter --net={daemon.servers_namespace}", API),
    ):
        yield daemon, api


@pytest.fixture
def shared_daemon(world):
    return world[0]


@pytest.fixture
def api(world):
    world[1].take()
    return world[1]


@pytest.fixture
def token(daemon):
    Secret.set("api_token", token := new_token())
    yield token
    for secret in Secret.list():
        Secret.remove(secret.name)


def with_token(*hosts, **options):
    return Sandbox.create(timeout=1800, secrets={"api_token": hosts or HOST}, **options)


def rule(**headers):
    return [{"transform": {"headers": headers}}]


def files_with(daemon, text):
    command = f"grep -rlaF --exclude='*.erofs' -D skip {text} {daemon.data_dir}/snapshots"
    return daemon.host.attempt(f"{command} {daemon.data_dir}/sandboxd.db* {daemon.log}").stdout


def test_curl_python_node_and_git_send_it_and_nothing_keeps_it(daemon, api, token):
    box = with_token(env={"CANARY": (canary := new_token())})
    echoed = out(box, f"{CURL} -i https://{HOST}/echo")
    box.files.write("a.py", PYTHON)
    out(box, f"python a.py; node -e {shlex.quote(NODE)}")
    assert api.tokens() == [(HOST, f"Bearer {token}")] * 4
    assert "refs/heads/main" in out(box, f'git ls-remote "https://me:$API_TOKEN@{HOST}/repo"')
    basic = base64.b64encode(f"me:{token}".encode()).decode()
    assert api.tokens()[-1] == (HOST, f"Basic {basic}")

    # The server returns the token in a header and in the body.
    assert echoed.count("Bearer " + "*" * len(token)) == 2
    assert basic[:20] not in out(box, f'curl -su "me:$API_TOKEN" https://{HOST}/echo')
    box.pause()
    replies = [
        box.info(),
        box.events(),
        box.logs(),
        Secret.list(),
        daemon.query("SELECT * FROM sandboxes"),
    ]
    assert token not in repr(replies)
    assert files_with(daemon, token) == files_with(daemon, basic) == ""
    # The search does find what the guest has in memory, and that is in no other place.
    assert all("/snapshots/" in path for path in files_with(daemon, canary).split() or [""])


@pytest.mark.any_runtime
def test_it_goes_to_no_other_host_port_or_header(daemon, api, token):
    box, placeholder = with_token(HOST, "*.wild.example.org:8443"), "${e2b.secrets.api_token}"
    box.files.write("ca.pem", daemon.host.read(f"{api.folder}/ca.pem"))
    out(box, "cat /etc/ssl/certs/ca-certificates.crt >> ca.pem")
    curl = f"{CURL} --cacert ca.pem"
    out(box, f"{curl} --location-trusted https://{HOST}/redirect")
    out(box, f"{curl} http://{HOST}/ https://{HOST}:8443/ https://a.b.wild.example.org/ -k")
    out(box, f"{curl} https://a.wild.example.org:8443/")
    assert [it == f"Bearer {token}" for _, it in api.tokens()] == [True, *[False] * 4, True]
    # TLS to other hosts is not opened.
    assert "CN=authority" in out(box, f"{curl} -v https://{OTHER}/ 2>&1")

    api.take()
    out(box, f'curl -s -H "Origin: $API_TOKEN" -d "$API_TOKEN" "https://{HOST}/"')
    (request,) = api.take()
    assert request["headers"]["origin"] == request["body"] == placeholder
    status = f"{CURL} -o /dev/null -w '%{{http_code}}' https://{HOST}/"
    for flags, expected in {
        f"-H 'Host: {OTHER}'": "421",
        f"--request-target https://{OTHER}/": "421",
        "-X TRACE": "405",
        # The guest's choice of an address counts for nothing.
        f"--resolve {HOST}:443:{ALPHA} --request-target /landed": "200",
    }.items():
        assert out(box, f"{status} {flags}") == expected, flags
    assert [it["path"] for it in api.take()] == ["/landed"]


@pytest.mark.any_runtime
def test_a_server_with_the_wrong_certificate_is_sent_nothing(api, token):
    box = with_token("liar.example.org")
    assert "invalid peer certificate" in out(box, f"{CURL} https://liar.example.org/")
    assert api.take() == []


@pytest.mark.any_runtime
def test_a_rule_grants_no_access(api, token):
    box = with_token(network=Network(internet=False, allow=[OTHER]))
    assert not box.run(f"{CURL} --resolve {HOST}:443:{API} https://{HOST}/", timeout=TIMEOUT).ok
    box.set_network(Network(internet=False, allow=[HOST]), secrets={"api_token": HOST})
    out(box, f"{CURL} https://{HOST}/")
    assert api.tokens() == [(HOST, f"Bearer {token}")]


def test_streams_uploads_and_websockets_pass(api, token):
    box, stars = with_token(), "*" * len(token)
    # The server sends its second line only once the guest has read the first.
    go_on = f'{{ read a; curl -s https://{HOST}/go-on; read b; echo "$a $b"; }}'
    assert out(box, f"{CURL} -N https://{HOST}/stream | {go_on}") == f"first Bearer {stars}"
    upload = f"head -c 5M /dev/zero | {CURL} --data-binary @- https://{HOST}/size"
    assert out(box, upload) == str(5 << 20)
    box.files.write("a.py", WEBSOCKET)
    assert out(box, "python a.py").splitlines() == [stars, "both ways"]
    assert api.tokens()[-1] == (HOST, token)


@pytest.mark.any_runtime
def test_http2_passes(daemon, api, token):
    if daemon.host.is_lab:
        pytest.skip("the lab host has no Node for the server")
    node = Path(playwright.__file__).parent / "driver/node"
    words = shlex.join([str(node), "-e", HTTP2_SERVER, API, str(api.folder)])
    server = Process(daemon.host, f"{api.enter} {words}")
    try:
        assert server.read_line().strip() == "ready"
        box, url = with_token(f"{HOST}:2443"), f"https://{HOST}:2443/"
        both = f"{CURL} -Z --data-binary @in -w '%{{http_version}}' -o a {url} -o b {url}"
        assert out(box, f"head -c 3M /dev/urandom > in; {both}; cmp in a; cmp in b") == "22"
        assert api.tokens() == [(f"{HOST}:2443", f"Bearer {token}")] * 2
        assert "another host" in out(box, f"{CURL} -H 'Host: {OTHER}' {url}")
    finally:
        server.end()


@pytest.mark.any_runtime
def test_a_rotation_and_a_removal_reach_open_connections(api, token):
    box = with_token()
    program = f"""
import http.client, os, sys
server = http.client.HTTPSConnection('{HOST}')
for _ in range(3):
    open('next').read()
    server.request('GET', '/', headers={{'Authorization': os.environ['API_TOKEN']}})
    with open('done', 'wb') as done:
        done.write(server.getresponse().read())
"""
    out(box, "mkfifo next done")
    box.files.write("a.py", program)
    box.start("python a.py")
    assert out(box, "echo > next; cat done") == "ok"
    assert Secret.set("API_Token", f"{token}-2\r\n").version == 2
    assert out(box, "echo > next; cat done") == "ok"
    Secret.remove("api_token")
    assert "'api_token' no longer exists" in out(box, "echo > next; cat done")
    assert api.tokens() == [(HOST, token), (HOST, f"{token}-2")]


@pytest.mark.slow_on_qemu
def test_it_outlasts_a_fork_a_pause_and_the_loss_of_both_processes(daemon, api, token):
    box = Sandbox.create(timeout=1800)
    box.set_network(Network(), secrets={"api_token": HOST})
    ask = f"{CURL} https://{HOST}/ && node -e {shlex.quote(NODE)}"
    out(box, ask)
    (child,) = box.fork()
    box.pause()
    box.resume()
    out(box, ask)
    daemon.host.run(shlex.join(["kill", "-9", *map(str, daemon.egress_pids())]))
    wait_for("a new process", lambda: child.run(ask, timeout=TIMEOUT).ok, TIMEOUT)
    daemon.stop("KILL")
    daemon.start()
    out(child, ask)
    assert api.tokens() == [(HOST, f"Bearer {token}")] * 8

    child.set_network(Network())
    out(child, f"{CURL} -k https://{HOST}/")
    assert api.tokens() == [(HOST, "Bearer ${e2b.secrets.api_token}")]


@pytest.mark.any_runtime
def test_each_team_has_its_own_secrets_and_its_own_process(daemon, api, token):
    other = Daemon(daemon.url, new_key(daemon))
    with pytest.raises(InvalidRequestError, match="no secret 'api_token'"):
        with_token(daemon=other)
    Secret.set("api_token", theirs := new_token(), daemon=other)
    ours, box = with_token(), with_token(daemon=other)
    try:
        for each in ours, box:
            out(each, f"{CURL} https://{HOST}/")
        assert api.tokens() == [(HOST, f"Bearer {it}") for it in (token, theirs)]
        memories = [memory_of(daemon, pid) for pid in daemon.egress_pids()]
        holders = [[it in memory for it in (token, theirs)] for memory in memories]
        assert sorted(it for it in holders if any(it)) == [[False, True], [True, False]]
    finally:
        box.kill()


def memory_of(daemon, pid):
    program = """
import re, sys
memory = open(f'/proc/{sys.argv[1]}/mem', 'rb', 0)
for start, end in re.findall(r'(?m)^(\\w+)-(\\w+) rw', open(f'/proc/{sys.argv[1]}/maps').read()):
    memory.seek(int(start, 16))
    print(re.findall(rb'tok_\\w+', memory.read(int(end, 16) - int(start, 16))))
"""
    return daemon.host.attempt(shlex.join(["python3", "-Sc", program, str(pid)])).stdout


@pytest.mark.any_runtime
def test_e2bs_secrets_and_rules(daemon, api, token):
    named = e2b.Secret.create("Named", value := new_token(), metadata={"a": "b"})
    hidden = e2b.Secret.create("hidden", other := new_token(), randomized_placeholder=True)
    assert (named.name, named.version, named.metadata) == ("named", 1, {"a": "b"})
    assert e2b.Secret.exists("named")
    assert not e2b.Secret.exists("none")
    with pytest.raises(e2b.SecretException, match="exists already"):
        e2b.Secret.create("named", "again")
    with pytest.raises(e2b.SandboxException, match="no secret 'hidden'"):
        e2b.Sandbox.create(network={"rules": {HOST: rule(A=e2b.Secret.fill("hidden"))}})

    headers = {"Authorization": f"Bearer {e2b.Secret.fill(named)}", "X-Plain": "text"}
    rules = {HOST.upper(): rule(**headers, **{"X-Key": e2b.Secret.fill(hidden)})}
    envs = {"KEY": e2b.Secret.fill(hidden)}
    sandbox = e2b.Sandbox.create(timeout=1800, network={"rules": rules}, envs=envs)
    assert sandbox.get_info().network["rules"] == {HOST: rule(**headers)}
    run(sandbox, f'curl -s https://{HOST}/ -H "X-Plain: own" -H "X-Key: $KEY"')
    assert e2b.Secret.update(named.secret_id, value + "2").metadata == {"a": "b"}
    run(sandbox, f'curl -s https://{HOST}/ -H "X-Key: guess"')
    sent = [
        [it["headers"].get(name) for name in ("authorization", "x-plain", "x-key")]
        for it in api.take()
    ]
    assert sent == [[f"Bearer {value}", "text", other], [f"Bearer {value}2", "text", None]]

    reader = {"X-API-Key": operate(daemon, "key create --read-only").strip()}
    seen = [
        daemon.api.get(it, headers=reader).text
        for it in ("/secrets", f"/sandboxes/{sandbox.sandbox_id}")
    ]
    assert "hidden" in seen[0]
    assert "v2." not in "".join(seen)
    assert "X-Plain" not in seen[1]
    pages = e2b.Secret.list(limit=2)
    assert [[it.name for it in pages.next_items()] for _ in "12"] == [
        ["hidden", "named"],
        ["api_token"],
    ]
    assert [e2b.Secret.destroy("named") for _ in "12"] == [True, False]


@pytest.mark.any_runtime
def test_the_cli_and_the_async_sdk_have_them(daemon, api, token):
    script = f"""
        printf '\\xef\\xbb\\xbf%s\\r\\n' {token}-cli | sandboxd secret set gh-token
        sandboxd run --rm --secret gh-token={OTHER},{HOST} base \\
            sh -c 'curl -s -H "Authorization: $GH_TOKEN" https://{HOST}/'
        sandboxd secret ls; sandboxd secret rm gh-token
    """
    printed = shell(script, env={"SANDBOXD_URL": daemon.url})
    assert "gh-token" in printed
    assert token not in printed

    async def use():
        secret = await AsyncSecret.set("other", f"{token}-async")
        network = Network(headers={HOST: {"Authorization": secret.placeholder}})
        box = await AsyncSandbox.create(timeout=1800, network=network)
        await box.run(f"curl -s https://{HOST}/", timeout=TIMEOUT)
        return [it.name for it in await AsyncSecret.list()]

    assert asyncio.run(use()) == ["other", "api_token"]
    assert api.tokens() == [(HOST, f"{token}-cli"), (HOST, f"{token}-async")]


@pytest.mark.any_runtime
@pytest.mark.parametrize("is_tls", [False, True])
def test_a_sandboxs_own_proxy_carries_all_tcp_or_none_passes(daemon, api, token, is_tls):
    port = TLS_SOCKS_PORT if is_tls else SOCKS_PORT
    proxy = {"address": f"proxy.example.org:{port}", "username": LOGIN[0], "password": LOGIN[1]}
    if is_tls:
        proxy["tls"] = {"ca_cert": daemon.host.read(f"{api.folder}/ca.pem")}
    rules = {HOST: rule(Authorization="${e2b.secrets.api_token}")}
    network = {
        "egress_proxy": proxy,
        "rules": rules,
        "allow_out": [HOST, ALPHA],
        "deny_out": ["0.0.0.0/0"],
    }
    sandbox = e2b.Sandbox.create(timeout=1800, network=network)
    assert run(sandbox, f"curl -s {ALPHA} https://{HOST}/") == f"{ALPHA}ok"
    first, second, request = api.take()
    assert [first["target"], second["target"]] == [f"{ALPHA}:80", f"{HOST}:443"]
    assert request["headers"]["authorization"] == token
    assert not succeeds(sandbox, f"curl -f http://{API}/")
    details = daemon.api.get(f"/sandboxes/{sandbox.sandbox_id}").text
    assert LOGIN[0] in details
    assert LOGIN[1] not in details + repr(daemon.query("SELECT network FROM sandboxes"))

    sandbox.update_network({"egress_proxy": proxy | {"password": "wrong"}})
    assert not succeeds(sandbox, f"curl -f {ALPHA}")
    assert api.take() == []


@pytest.mark.any_runtime
def test_dns_servers_can_be_reached_beside_allowed_domains(daemon):
    network = {"allowOut": [HOST], "denyOut": ["0.0.0.0/0"]}
    for servers, is_reached in ([ALPHA], True), ([], False):
        body = {"templateID": "base", "timeout": 1800, "network": network | {"dnsServers": servers}}
        sandbox = e2b.Sandbox.connect(daemon.api.post("/sandboxes", json=body).json()["sandboxID"])
        assert succeeds(sandbox, f"curl -f {ALPHA}") == is_reached


@pytest.mark.any_runtime
def test_a_port_that_serves_https_is_reached(daemon):
    sandbox = e2b.Sandbox.create(timeout=1800, network={"https_ports": [8443, 8000]})
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=own"
    run(sandbox, f"openssl req -x509 {key} -keyout a.pem -out a.pem")
    background(
        sandbox, "python -m http.server 8000 & openssl s_server -accept 8443 -cert a.pem -www"
    )
    wait_until(sandbox, "curl -k https://localhost:8443 && curl localhost:8000")
    assert "Ciphers" in visit(daemon, sandbox, 8443).text
    assert "among httpsPorts" in visit(daemon, sandbox, 8000).json()["message"]
    assert sandbox.get_info().network["https_ports"] == [8443, 8000]
