"""Serves several MCP servers, which speak on stdio, behind one HTTP endpoint.

The gateway is running when its template is saved, so that a sandbox waits neither for its imports
nor for Docker. The command `mcp-gateway` only passes it a configuration, through a socket.
"""

from pathlib import Path

PORT = 50005
CONTROL_SOCKET = Path("/run/mcp-gateway.sock")
DOCKER_SOCKET = Path("/run/docker.sock")
SETTINGS = Path("/etc/mcp-gateway")
LOGS = Path("/var/log/mcp-gateway")
FOLDERS = Path("/var/lib/mcp-gateway")


class GatewayError(Exception):
    """Its message is for the user."""


def require_docker() -> None:
    if not DOCKER_SOCKET.exists():
        raise GatewayError(
            "an image needs Docker, which runs only in sandboxes that are VMs. "
            "Give the server's package as `npm` or `pypi`, or its repository as `git`"
        )
