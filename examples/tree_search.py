"""Searches for a fix to a repository's failing tests, and prints it as a patch.

python tree_search.py MODEL ./repository "python -m unittest" > fix.patch

MODEL is a name that LangChain's `init_chat_model` takes, such as `provider:model`. Each node of the
tree is a fork. The model proposes a few edits for the node that has the fewest failures, and each
edit is tried in a fork of that node. So an edit that fixes one test of several is built upon, and a
dead end costs nothing to leave.
"""

import heapq
import math
import re
import sys
from contextlib import ExitStack
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain.messages import HumanMessage

from sandboxd import CommandResult, Sandbox
from sandboxd.langchain import SandboxToolkit

EXPANSIONS, WIDTH = 8, 3
LIFETIME_SECONDS = 3600
FOLDER = "/home/user/repository"
ENV = {"PYTHONDONTWRITEBYTECODE": "1"}


def failures(result: CommandResult) -> float:
    """Reads the summary of pytest or of unittest."""
    summary = (result.stdout + result.stderr).strip().rpartition("\n")[2]
    counts = re.findall(r"(\d+) (?:failed|error)|(?:failures|errors)=(\d+)", summary)
    return 0 if result.ok else sum(int("".join(count)) for count in counts) or math.inf


def propose(model: BaseChatModel, node: Sandbox, result: CommandResult) -> list[str]:
    edits: list[str] = []

    def propose_edit(command: str) -> str:
        """Proposes a bash command that edits the code. It runs in the repository's folder."""
        edits.append(command)
        return "Noted."

    output = (result.stdout + result.stderr)[-4000:]
    task = f"Tests in {FOLDER} fail:\n{output}\nPropose up to {WIDTH} different edits to the code."
    tools = SandboxToolkit(sandbox=node).get_tools(["read_file"])
    create_agent(model, [*tools, propose_edit]).invoke({"messages": [HumanMessage(task)]})
    return edits[:WIDTH]


def search(model: BaseChatModel, repository: Path, test: str) -> str | None:
    with ExitStack() as stack:
        root = stack.enter_context(Sandbox.create(history=True, timeout=LIFETIME_SECONDS, env=ENV))
        root.files.upload(repository, FOLDER)
        result = root.run(test, cwd=FOLDER)
        start, frontier = root.history()[-1], [(failures(result), root.id, root, result)]
        for _ in range(EXPANSIONS):
            if not frontier or frontier[0][0] == 0:
                break
            *_, node, result = heapq.heappop(frontier)
            if not (commands := [f"({edit}\n) && {test}" for edit in propose(model, node, result)]):
                continue
            attempts = node.try_each(commands, cwd=FOLDER, timeout=LIFETIME_SECONDS)
            for it in stack.enter_context(attempts):
                heapq.heappush(
                    frontier, (failures(it.result), it.sandbox.id, it.sandbox, it.result)
                )
        if not frontier or frontier[0][0] > 0:
            return None
        root.adopt(frontier[0][2])
        diff = root.diff(start, path=FOLDER)
        for file in diff.changes:
            if file.patch is None:
                print(f"The patch leaves out that {file.path} was {file.change}.", file=sys.stderr)
        return diff.patch


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    _, name, folder, command = sys.argv
    if (patch := search(init_chat_model(name), Path(folder), command)) is None:
        sys.exit("No fix passed the tests.")
    print(patch, end="")
    print("Apply it in the repository with: git apply -p4", file=sys.stderr)
