"""Three agents each try to fix a project, in forks of one sandbox. One whose tests pass is kept.

python three_fixes.py MODEL ./project "python -m unittest" ./fixed

MODEL is a name that LangChain's `init_chat_model` takes, such as `provider:model`.
"""

import asyncio
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain.chat_models import BaseChatModel, init_chat_model
from langchain.messages import HumanMessage

from sandboxd import AsyncSandbox, TimedOutError
from sandboxd.langchain import SandboxToolkit

APPROACHES = [
    "Make the smallest change that you can.",
    "Look for the root cause first.",
    "Rewrite the function that fails.",
]
LIFETIME_SECONDS = 3600
TEST_SECONDS = 600


async def passes(sandbox: AsyncSandbox, test: str) -> tuple[bool, str]:
    try:
        result = await sandbox.run(test, cwd="project", timeout=TEST_SECONDS, max_output=4000)
    except TimedOutError as late:
        return False, f"{late.stdout}{late.stderr}{late}"
    return result.ok, result.stdout + result.stderr


async def attempt(model: BaseChatModel, fork: AsyncSandbox, test: str, task: str) -> bool:
    tools = SandboxToolkit(sandbox=fork).get_tools(["shell", "read_file", "write_file"])
    await create_agent(model, tools).ainvoke({"messages": [HumanMessage(task)]})
    # The tests decide, whatever the model says.
    return (await passes(fork, test))[0]


async def fix(model: BaseChatModel, project: Path, test: str, output: Path) -> str | None:
    """Returns the approach that worked, whose files are then in `output`."""
    async with await AsyncSandbox.create(timeout=LIFETIME_SECONDS) as sandbox:
        await sandbox.files.upload(project, "project")
        _, failure = await passes(sandbox, test)
        forks = await sandbox.fork(len(APPROACHES))
    task = f"In ~/project, `{test}` fails:\n{failure}\nFix the code, and leave the tests alone."
    try:
        tries = list(zip(forks, APPROACHES, strict=True))
        verdicts = await asyncio.gather(
            *(attempt(model, fork, test, f"{task} {approach}") for fork, approach in tries)
        )
        if not any(verdicts):
            return None
        winner, approach = tries[verdicts.index(True)]
        await winner.files.download("project", output)
        return approach
    finally:
        await asyncio.gather(*(fork.kill() for fork in forks))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    _, name, folder, command, fixed = sys.argv
    if not (worked := asyncio.run(fix(init_chat_model(name), Path(folder), command, Path(fixed)))):
        sys.exit("No fix passed the tests.")
    print(f"{fixed} has the fix from: {worked}")
