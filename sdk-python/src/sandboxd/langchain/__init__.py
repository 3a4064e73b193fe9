"""Tools for LangChain's `create_agent`. They need the extra `sandboxd[langchain]`."""

from ._toolkit import SandboxTool, SandboxToolkit

__all__ = ["SandboxTool", "SandboxToolkit"]
