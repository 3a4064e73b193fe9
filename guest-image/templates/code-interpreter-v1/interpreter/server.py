"""The routes on port 49999."""

import asyncio
import json
import os
import socket
from contextlib import suppress
from typing import Any

from tornado.httpclient import AsyncHTTPClient
from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

from .context import Context
from .languages import LANGUAGES, PYTHON, Language, User
from .outputs import Event

PORT = 49999
ENVD = "http://127.0.0.1:49983"
HOME = "/home/user"
TOKEN_HEADER = "X-Access-Token"
MAX_CONTEXTS = 100
#: Takes the steps of a typical first cell, and leaves no name behind.
REHEARSAL = "display(__import__('pandas').DataFrame({'a': [1.0, 2.0]}).describe()); print()"

contexts: dict[str, Context] = {}
#: The context of each language for calls that name none.
defaults: dict[str, Context] = {}
#: What envd last said, by the hostname and the token that it was asked with.
variables: dict[tuple[str, str], dict[str, str]] = {}


class Refusal(HTTPError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.text = message


def add_context(language: Language, cwd: str) -> Context:
    if len(contexts) >= MAX_CONTEXTS:
        raise Refusal(429, f"a sandbox has at most {MAX_CONTEXTS} contexts; remove one")
    context = Context(language, cwd)
    contexts[context.id] = context
    return context


def default_context(language: Language) -> Context:
    if language.name not in defaults or defaults[language.name].id not in contexts:
        defaults[language.name] = add_context(language, HOME)
    return defaults[language.name]


def find_context(context_id: str) -> Context:
    if context_id not in contexts:
        raise Refusal(404, f"context {context_id} not found")
    return contexts[context_id]


def find_language(name: str | None) -> Language:
    language = LANGUAGES.get((name or "python").strip().lower())
    if language and language.is_installed():
        return language
    installed = ", ".join(name for name, it in LANGUAGES.items() if it.is_installed())
    advice = (
        f"build one with the package {language.package}" if language else f"it has: {installed}"
    )
    raise Refusal(400, f"this template has no kernel for {name!r}; {advice}")


async def ask_envd(path: str, token: str) -> Any:
    """None if envd refuses the token."""
    headers = {TOKEN_HEADER: token}
    reply = await AsyncHTTPClient().fetch(ENVD + path, headers=headers, raise_error=False)
    return json.loads(reply.body) if reply.code == 200 else None


async def sandbox_variables(token: str) -> dict[str, str] | None:
    """None if envd refuses the token."""
    key = (socket.gethostname(), token)
    if key not in variables:
        if (found := await ask_envd("/envs", token)) is None:
            return None
        variables.clear()
        variables[key] = found
    return variables[key]


class Route(RequestHandler):
    def prepare(self) -> None:
        try:
            self.body = json.loads(self.request.body or "{}")
        except ValueError as error:
            raise Refusal(400, f"the body is not JSON: {error}") from error
        if not isinstance(self.body, dict):
            raise Refusal(400, "the body is not a JSON object")

    def text(self, name: str) -> str | None:
        value = self.body.get(name)
        if value is None or isinstance(value, str):
            return value
        raise Refusal(400, f"{name} must be a string")

    def reply(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(value))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs["exc_info"][1]
        message = error.text if isinstance(error, Refusal) else str(error)
        self.reply({"code": status_code, "message": message})


class Health(Route):
    async def get(self) -> None:
        await default_context(find_language(None)).ready()
        self.reply("OK")


class Execute(Route):
    def initialize(self) -> None:
        self.abandoned = asyncio.Event()

    def on_connection_close(self) -> None:
        self.abandoned.set()

    async def post(self) -> None:
        own = await sandbox_variables(self.request.headers.get(TOKEN_HEADER, ""))
        if own is None:
            raise Refusal(401, f"this sandbox needs its token in the {TOKEN_HEADER} header")
        code, context_id, language = map(self.text, ["code", "context_id", "language"])
        if code is None:
            raise Refusal(400, "code is missing")
        if context_id and language:
            raise Refusal(400, "give either context_id or language")
        given = self.given_variables()
        context = (
            find_context(context_id) if context_id else default_context(find_language(language))
        )
        user = await self.user_for(context)
        self.set_header("Content-Type", "application/x-ndjson")
        await self.send()
        await context.execute(code, own | given, user, self.send, self.abandoned)
        await self.send({"type": "end_of_execution"})

    async def user_for(self, context: Context) -> User | None:
        """Cells run as root, as E2B's do, unless they ask for the user that commands have."""
        if not self.body.get("as_default_user"):
            return None
        if context.language != PYTHON:
            raise Refusal(400, "only a Python cell can run as the default user")
        user: User | None = await ask_envd(
            "/default-user", self.request.headers.get(TOKEN_HEADER, "")
        )
        if user is None:
            raise Refusal(400, "the sandbox's default user has no account")
        return user

    def given_variables(self) -> dict[str, str]:
        given = self.body.get("env_vars") or {}
        if not isinstance(given, dict) or not all(isinstance(v, str) for v in given.values()):
            raise Refusal(400, "env_vars must map names to strings")
        for name, value in given.items():
            if not name or "=" in name or "\0" in name + value:
                raise Refusal(400, f"in env_vars, no program can be given {name!r} as it is")
        return given

    async def send(self, event: Event | None = None) -> None:
        if event:
            self.write(json.dumps(event) + "\n")
        with suppress(StreamClosedError):
            await self.flush()


class Rehearse(Execute):
    """Runs before a sandbox is handed out, so that the first cell finds its way warm."""

    async def post(self) -> None:
        await sandbox_variables("")
        await default_context(find_language(None)).rehearse(REHEARSAL, self.send)


class Contexts(Route):
    def get(self) -> None:
        self.reply([context.describe() for context in contexts.values()])

    async def post(self) -> None:
        cwd = os.path.join(HOME, self.text("cwd") or HOME)
        if not os.path.isdir(cwd):
            raise Refusal(400, f"cwd {cwd!r} does not exist as a directory")
        context = add_context(find_language(self.text("language")), cwd)
        try:
            await context.ready()
        except Exception:
            contexts.pop(context.id, None)
            raise
        self.reply(context.describe())


class OneContext(Route):
    def delete(self, context_id: str) -> None:
        find_context(context_id).close()
        del contexts[context_id]


class Restart(Route):
    async def post(self, context_id: str) -> None:
        await find_context(context_id).restart()


async def serve() -> None:
    for name in ("python", "javascript"):
        default_context(LANGUAGES[name])
    await defaults["python"].ready()
    routes: list[Any] = [
        ("/health", Health),
        ("/execute", Execute),
        ("/rehearse", Rehearse),
        ("/contexts", Contexts),
        ("/contexts/([^/]+)", OneContext),
        ("/contexts/([^/]+)/restart", Restart),
    ]
    Application(routes, log_function=lambda _: None).listen(PORT, "0.0.0.0")
    await asyncio.Event().wait()
