"""The command `mcp-gateway`. It uses the standard library alone, so that it starts quickly."""

import argparse
import json
import os
import socket
import subprocess
import sys
import time

from . import CONTROL_SOCKET, DOCKER_SOCKET, LOGS, SETTINGS, GatewayError, require_docker

TOKEN_VARIABLE = "GATEWAY_ACCESS_TOKEN"
IMAGES = SETTINGS / "images"
# E2B's SDKs give up after 60 seconds, and then can't say which server was late.
SECONDS = 50


def configure(config: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    env = dict(os.environ)
    if not (token := env.pop(TOKEN_VARIABLE, "")):
        raise GatewayError(f"set {TOKEN_VARIABLE} to the token that clients are to send")
    try:
        setup = {"config": json.loads(config), "token": token, "env": env}
    except ValueError as error:
        raise GatewayError(f"--config is not JSON: {error}") from None
    with connect(deadline) as gateway:
        gateway.sendall(json.dumps(setup | {"seconds": deadline - time.monotonic()}).encode())
        gateway.shutdown(socket.SHUT_WR)
        reply = gateway.makefile(encoding="utf-8").read()
    if reply != "ok":
        raise GatewayError(reply or f"the gateway has failed; see {LOGS}/gateway.log")


def connect(deadline: float) -> socket.socket:
    """Starts the gateway if need be, as in a template that has a start command of its own."""
    gateway, starter = socket.socket(socket.AF_UNIX), None
    while gateway.connect_ex(str(CONTROL_SOCKET)):
        if starter is None:
            LOGS.mkdir(exist_ok=True)
            with (LOGS / "gateway.log").open("ab") as log:
                starter = subprocess.Popen(
                    ["env", "-u", TOKEN_VARIABLE, "start-mcp-gateway"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        if starter.poll() or time.monotonic() > deadline:
            tail = (LOGS / "gateway.log").read_text(errors="replace")[-2000:]
            raise GatewayError(f"the gateway did not start. Its log ends with:\n{tail}")
        time.sleep(0.1)
    return gateway


def pull(names: list[str]) -> None:
    """A build's steps have no Docker, so they list images, which the start command then pulls."""
    from .catalog import CATALOG

    images = IMAGES.read_text().split() if IMAGES.exists() else []
    for name in names:
        if name not in CATALOG and "/" not in name:
            raise GatewayError(
                f"can't pull '{name}'. Give an image, such as mcp/fetch, or one of these "
                f"servers: {', '.join(CATALOG)}"
            )
        images.append(CATALOG[name]["image"] if name in CATALOG else name)
    if names and not DOCKER_SOCKET.exists():
        SETTINGS.mkdir(mode=0o700, exist_ok=True)
        IMAGES.write_text("\n".join(images))
        print("The template's start command will pull:", *images)
        return
    for image in images:
        require_docker()
        lookup = subprocess.run(["docker", "image", "inspect", image], capture_output=True)
        if lookup.returncode and subprocess.call(["docker", "pull", "--", image]):
            raise GatewayError(f"could not pull {image}")


def main() -> None:
    parser = argparse.ArgumentParser("mcp-gateway", description="Serve MCP servers on port 50005.")
    parser.add_argument("--config", metavar="JSON", help="the servers, which replace earlier ones")
    parser.add_argument(
        "--timeout",
        type=float,
        default=SECONDS,
        metavar="SECONDS",
        help="how long they may take to be ready (default: %(default)s)",
    )
    puller = parser.add_subparsers(dest="verb").add_parser(
        "pull", help="pull images ahead of need, as for a template"
    )
    puller.add_argument("names", nargs="*", metavar="SERVER_OR_IMAGE")
    options = parser.parse_args()
    if (options.config is None) == (options.verb is None):
        parser.error("give either --config or pull")
    try:
        if os.geteuid():
            raise GatewayError("this takes root")
        if options.verb:
            pull(options.names)
        else:
            configure(options.config, options.timeout)
    except (GatewayError, OSError) as error:
        sys.exit(f"mcp-gateway: {error}")


if __name__ == "__main__":
    main()
