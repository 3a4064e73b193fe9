"""Tools for LangChain's `create_agent`. They need the extra `sandboxd[langchain]`."""

from .._extras import needing

with needing("langchain"):
    from ._toolkit import SandboxTool, SandboxToolkit

__all__ = ["SandboxTool", "SandboxToolkit"]
