#!/bin/sh
cd /opt/sandboxd/mcp-gateway && exec /usr/bin/python3 -ES -m gateway.command "$@"
