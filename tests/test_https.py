"""HTTPS on wildcard names, with none of the variables that override E2B's URLs."""

import os
import shlex
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
from support.guest import run

from devtools.host import wait_for

pytestmark = pytest.mark.any_runtime

CLIENT = """
import httpx
from e2b import Sandbox
sandbox = Sandbox.create(timeout=900, request_timeout=600)
sandbox.files.write("big", "x" * 3_000_000)
print(sandbox.commands.run("wc -c < big", timeout=600).stdout, end="")
download = httpx.get(sandbox.download_url("big"), timeout=600)
print(len(download.text), len(Sandbox.list().next_items()))
print(sandbox.kill())
"""
ECHO = r"""
import socket
with socket.create_server(("", 8000)) as server:
    while True:
        client = server.accept()[0]
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + client.recv(9999).lower())
        client.close()
"""


def exports(daemon):
    words = shlex.split(daemon.host.run(daemon.command("env --https")))
    return dict(word.split("=", 1) for word in words if "=" in word)


def trust(daemon, path):
    return ssl.create_default_context(cadata=daemon.host.read(path))


def handshake(daemon, context, name):
    with (
        socket.create_connection(("127.0.0.1", daemon.port)) as plain,
        context.wrap_socket(plain, server_hostname=name) as secure,
    ):
        return secure.getpeercert()


def test_the_domain_the_key_and_the_ca_are_all_that_a_client_needs(daemon, tmp_path):
    settings = exports(daemon)
    (tmp_path / "ca.pem").write_text(daemon.host.read(settings["SSL_CERT_FILE"]))
    env = {name: settings[name] for name in ("E2B_DOMAIN", "E2B_API_KEY")}
    env |= {"SSL_CERT_FILE": str(tmp_path / "ca.pem"), "PATH": os.environ["PATH"]}
    done = subprocess.run([sys.executable, "-c", CLIENT], env=env, capture_output=True, text=True)
    assert done.stdout == "3000000\n3000000 1\nTrue\n", done.stderr


def test_a_guests_port_is_served_by_http2_and_its_pages_cannot_call_the_api(daemon, sandbox):
    sandbox.files.write("echo.py", ECHO)
    sandbox.commands.run("python3 echo.py", background=True, timeout=0)
    run(sandbox, "until ss -ltn | grep -q :8000; do sleep 0.1; done")
    settings, page = exports(daemon), f"https://{sandbox.get_host(8000)}"
    context = trust(daemon, settings["NODE_EXTRA_CA_CERTS"])
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    with httpx.Client(http2=True, verify=context, trust_env=False, timeout=600) as client:
        reply = client.get(f"{page}/a?b", headers=[("cookie", "a=1"), ("cookie", "b=2")])
        assert reply.http_version == "HTTP/2"
        expected = {"get /a?b http/1.1", "cookie: a=1; b=2", "x-forwarded-proto: https"}
        assert expected | {f"host: {sandbox.get_host(8000)}"} <= set(reply.text.splitlines())

        api, key = settings["SANDBOXD_URL"], {"X-API-Key": settings["E2B_API_KEY"]}
        assert client.get(f"{api}/templates/a/files/b", headers=key).json()["url"].startswith(api)
        for origin, status in [(api, 200), (page, 403), ("null", 403)]:
            reply = client.get(f"{api}/v2/sandboxes", headers=key | {"Origin": origin})
            assert reply.status_code == status
            assert "access-control-allow-origin" not in reply.headers


def test_the_local_ca_vouches_for_its_own_domain_alone(daemon):
    ca, folder = exports(daemon)["NODE_EXTRA_CA_CERTS"], daemon.host.new_path("forged")
    assert daemon.host.run(f"stat -c %a {ca}").strip() == "644"
    # Its own key is encrypted in the database, so this gives a copy of it another one.
    daemon.host.run(f"{certify(folder, 'a')}; cd {folder}; mv key own")
    daemon.host.run(f"openssl x509 -in {ca} -key {folder}/own -out {folder}/ca")
    forged = daemon.host.attempt(
        f"{certify(folder, 'example.org')} -CA {folder}/ca -CAkey {folder}/own "
        f"&& openssl verify -CAfile {folder}/ca {folder}/cert"
    )
    assert "permitted subtree violation" in forged.stderr


def certify(folder, name):
    return (
        f"mkdir -p {folder}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc "
        f"-subj /CN=test -addext 'subjectAltName=DNS:{name}' "
        f"-keyout {folder}/key -out {folder}/cert"
    )


def test_the_operators_certificate_is_served_and_renewed(new_daemon, host):
    folder = host.new_path("tls")
    host.run(certify(folder, "*.old.test"))
    host.run(f"sed -i '1s/^/\\xef\\xbb\\xbf/; s/$/\\r/' {folder}/key")
    files = {"tls.certificate": f"{folder}/cert", "tls.key": f"{folder}/key"}
    with pytest.raises(RuntimeError, match="holds no PEM certificate"):
        new_daemon(files | {"tls.certificate": f"{folder}/key"})
    daemon = new_daemon(files)
    assert "SSL_CERT_FILE" not in exports(daemon)
    assert handshake(daemon, trust(daemon, folder / "cert"), "api.old.test")

    host.run(certify(folder, "*.new.test"))

    def is_renewed():
        try:
            return handshake(daemon, trust(daemon, folder / "cert"), "api.new.test")
        except ssl.SSLCertVerificationError:
            return None

    wait_for("the new certificate", is_renewed)


def test_off_loopback_plain_http_is_refused_and_metrics_need_a_key(new_daemon):
    daemon = new_daemon(start=False)
    del daemon.config["tls.allow_http"]
    address = "203.0.113.1"
    network = f"ip link set lo up; ip address add {address}/24 dev lo"
    daemon.wrapper = f"unshare --net sh -c '{network}; exec \"$@\"' -"
    daemon.listen = "0.0.0.0:3000"
    process = daemon.launch()

    def get(host, path="/dashboard/", tls=False, source="", **headers):
        source = source or host.replace(address, "203.0.113.2")
        context = f", source_address=('{source}', 0)"
        context += ", context=ssl._create_unverified_context()" * tls
        script = (
            "import http.client as h, ssl; "
            f"c = h.HTTP{'S' * tls}Connection('{host}', 3000{context})"
            f"; c.request('GET', '{path}', headers={headers}); print(c.getresponse().status)"
        )
        return daemon.host.attempt(
            f"nsenter -n -t {process.pid} python3 -Sc {shlex.quote(script)}"
        ).stdout

    # Once this file is there, the process is in its namespace.
    wait_for(
        "the daemon", lambda: daemon.host.attempt(f"cat {daemon.data_dir}/endpoint.json").stdout
    )
    assert wait_for("an answer", lambda: get("127.0.0.1"), seconds=600) == "200\n"
    assert get(address) == "403\n"
    assert get(address, "/health") == get(address, source=address) == "200\n"
    key = daemon.host.run(daemon.command("key create --read-only")).strip()
    assert get("127.0.0.1", "/metrics") == "200\n"
    assert get("127.0.0.1", "/metrics", Forwarded="for=203.0.113.2") == "401\n"
    assert get(address, "/metrics", tls=True, Authorization="Bearer e2b_00") == "401\n"
    bearer = {"Authorization": f"Bearer {key}"}
    wait_for("the key", lambda: get(address, "/metrics", tls=True, **bearer) == "200\n")
