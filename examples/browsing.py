"""A model answers a question by browsing a folder of pages, which its sandbox serves.

python browsing.py MODEL ./site "What does the blue lamp cost?"

MODEL is a name that LangChain's `init_chat_model` takes, such as `provider:model`. The model may
also open any public site. Watch it in the dashboard.
"""

import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain.messages import HumanMessage

from sandboxd.langchain import SandboxToolkit


def browse(model: BaseChatModel, site: Path, question: str) -> str:
    with SandboxToolkit("base") as toolkit:
        sandbox = toolkit.sandbox()
        sandbox.files.upload(site, "site")
        sandbox.start("python -m http.server 8000", cwd="site", detach=True)
        sandbox.wait_for_port(8000, timeout=300)
        agent = create_agent(
            model,
            toolkit.get_tools(["browser"]),
            system_prompt="Answer by browsing. Start at http://localhost:8000.",
        )
        return str(agent.invoke({"messages": [HumanMessage(question)]})["messages"][-1].text)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    print(browse(init_chat_model(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]))
