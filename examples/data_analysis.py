"""A model analyses a CSV file with pandas, and its plots are saved here.

python data_analysis.py MODEL sales.csv "Which city sells most? Plot it."

MODEL is a name that LangChain's `init_chat_model` takes, such as `provider:model`.
"""

import sys
from base64 import b64decode
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain.messages import HumanMessage, ToolMessage

from sandboxd import Network
from sandboxd.langchain import SandboxToolkit


def analyse(model: BaseChatModel, table: Path, question: str) -> tuple[str, list[bytes]]:
    """Returns the answer and the plots. The data can't leave the sandbox but through the model."""
    with SandboxToolkit(network=Network(internet=False)) as toolkit:
        toolkit.sandbox().files.upload(table, "data.csv")
        agent = create_agent(
            model,
            toolkit.get_tools(["python"]),
            system_prompt="Answer from the file data.csv, with pandas and matplotlib.",
        )
        messages = agent.invoke({"messages": [HumanMessage(question)]})["messages"]
    blocks = (
        it for said in messages if isinstance(said, ToolMessage) for it in said.content_blocks
    )
    return messages[-1].text, [b64decode(it["base64"]) for it in blocks if it["type"] == "image"]


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    answer, plots = analyse(init_chat_model(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
    print(answer)
    for number, plot in enumerate(plots, 1):
        Path(f"plot-{number}.png").write_bytes(plot)
        print(f"Saved plot-{number}.png")
