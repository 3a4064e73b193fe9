"""The one MCP server that clients see. It passes each request to the servers that it is for."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeVar

from mcp import ClientSession, MCPError, types
from mcp.server import Server
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import ConnectionClosedError

from . import GatewayError
from .upstream import Upstream

Context = ServerRequestContext[Any]
Page = types.PaginatedRequestParams | None
T = TypeVar("T", bound=types.PaginatedResult)
Named = TypeVar("Named", types.Tool, types.Prompt)

log = logging.getLogger(__name__)
LIST_SECONDS = 30


class Proxy:
    def __init__(self) -> None:
        self.upstreams: Sequence[Upstream] = ()
        self.server = Server(
            "mcp-gateway",
            # Without this, each call would first list the tools of all servers.
            get_tool_input_schema=lambda _: None,
            on_list_tools=self.list_tools,
            on_call_tool=self.call_tool,
            on_list_prompts=self.list_prompts,
            on_get_prompt=self.get_prompt,
            on_list_resources=self.list_resources,
            on_list_resource_templates=self.list_resource_templates,
            on_read_resource=self.read_resource,
        )

    async def list_tools(self, _: Context, __: Page) -> types.ListToolsResult:
        pages = await self._pages("tools", ClientSession.list_tools)
        tools = [prefixed(owner, it) for owner, page in pages for it in page.tools]
        return types.ListToolsResult(tools=tools)

    async def list_prompts(self, _: Context, __: Page) -> types.ListPromptsResult:
        pages = await self._pages("prompts", ClientSession.list_prompts)
        prompts = [prefixed(owner, it) for owner, page in pages for it in page.prompts]
        return types.ListPromptsResult(prompts=prompts)

    async def list_resources(self, _: Context, __: Page) -> types.ListResourcesResult:
        pages = await self._pages("resources", ClientSession.list_resources)
        return types.ListResourcesResult(
            resources=[it for _, page in pages for it in page.resources]
        )

    async def list_resource_templates(
        self, _: Context, __: Page
    ) -> types.ListResourceTemplatesResult:
        pages = await self._pages("resources", ClientSession.list_resource_templates)
        return types.ListResourceTemplatesResult(
            resource_templates=[it for _, page in pages for it in page.resource_templates]
        )

    async def call_tool(
        self, context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        upstream, name = self._owner("tool", params.name)
        call = types.CallToolRequestParams(name=name, arguments=params.arguments)
        async with session_of(upstream) as session:
            # `call_tool` would check the result against its schema, which is the client's job.
            return await session.send_request(
                types.CallToolRequest(params=call),
                types.CallToolResult,
                progress_callback=context.session.report_progress,
            )

    async def get_prompt(
        self, _: Context, params: types.GetPromptRequestParams
    ) -> types.GetPromptResult:
        upstream, name = self._owner("prompt", params.name)
        async with session_of(upstream) as session:
            return await session.get_prompt(name, params.arguments)

    async def read_resource(
        self, _: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        """URIs also occur in what tools return, so they get no prefix, and each server is asked."""
        refusals = []
        for upstream in self.upstreams:
            try:
                async with session_of(upstream) as session:
                    if offers(session, "resources"):
                        return await session.read_resource(params.uri)
            except MCPError as error:
                refusals.append(f"\n{upstream.spec.name}: {error.message}")
        raise MCPError(types.INVALID_PARAMS, f"no server has {params.uri}{''.join(refusals)}")

    def _owner(self, kind: str, name: str) -> tuple[Upstream, str]:
        for upstream in self.upstreams:
            if name.startswith(prefix := f"{upstream.spec.prefix}-"):
                return upstream, name.removeprefix(prefix)
        prefixes = [f"{upstream.spec.prefix}-" for upstream in self.upstreams]
        raise MCPError(types.INVALID_PARAMS, f"no {kind} '{name}'; names begin with {prefixes}")

    async def _pages(
        self, capability: str, fetch: Callable[..., Awaitable[T]]
    ) -> list[tuple[Upstream, T]]:
        """A server that fails is left out, so that the others stay of use."""

        async def pages_of(upstream: Upstream) -> list[tuple[Upstream, T]]:
            pages: list[T] = []
            try:
                async with asyncio.timeout(LIST_SECONDS), session_of(upstream) as session:
                    if offers(session, capability):
                        pages.append(await fetch(session))
                    while pages and (cursor := pages[-1].next_cursor):
                        params = types.PaginatedRequestParams(cursor=cursor)
                        pages.append(await fetch(session, params=params))
            except (MCPError, TimeoutError, ValueError) as error:
                log.warning("listing the %s of '%s': %r", capability, upstream.spec.name, error)
            return [(upstream, page) for page in pages]

        found = await asyncio.gather(*map(pages_of, self.upstreams))
        return [page for pages in found for page in pages]


@contextlib.asynccontextmanager
async def session_of(upstream: Upstream) -> AsyncIterator[ClientSession]:
    try:
        yield await upstream.session()
    except GatewayError as error:
        raise MCPError(types.INTERNAL_ERROR, str(error)) from None
    except ConnectionClosedError:
        lost = upstream.error("it exited during the request")
        raise MCPError(types.INTERNAL_ERROR, str(lost)) from None


def offers(session: ClientSession, capability: str) -> bool:
    return getattr(session.server_capabilities, capability, None) is not None


def prefixed(owner: Upstream, item: Named) -> Named:
    return item.model_copy(update={"name": f"{owner.spec.prefix}-{item.name}"})
