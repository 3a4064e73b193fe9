"""A chat model that follows a script."""

import uuid
from collections.abc import Callable

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult


class Scripted(BaseChatModel):
    """`script` maps what the user last said to the calls to make, each a name and arguments.
    Afterwards the model repeats the last tool's text."""

    script: Callable

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        asked = max(index for index, it in enumerate(messages) if isinstance(it, HumanMessage))
        calls = self.script(messages[asked].text)[(len(messages) - asked) // 2 :]
        if calls:
            name, args = calls[0]
            said = AIMessage("", tool_calls=[{"name": name, "args": args, "id": uuid.uuid4().hex}])
        else:
            said = AIMessage(messages[-1].text)
        return ChatResult(generations=[ChatGeneration(message=said)])
