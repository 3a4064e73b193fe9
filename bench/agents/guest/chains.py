"""The three LangChain agents."""

import calendar
import random
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen

from langchain.agents import create_agent
from langchain_core.output_parsers import StrOutputParser
from langchain_openai import ChatOpenAI
from pydantic import SecretStr

from .serve import Run

#: The trace plays the cards that this deals.
DECK_SEED = 233
TESTS = """
import unittest, dates

class Leap(unittest.TestCase):
    def test_february(self):
        for year, days in [(1900, 28), (1996, 29), (2000, 29)]:
            self.assertEqual(dates.monthrange(year, 2)[1], days)
"""


def model(run: Run) -> ChatOpenAI:
    return ChatOpenAI(
        model=run.agent,
        base_url=f"{run.url}/v1",
        api_key=SecretStr("unused"),
        # A connection that the snapshot kept would be dead in each clone.
        default_headers={"X-Run": run.id, "Connection": "close"},
        max_retries=0,
    )


def converse(run: Run, task: str, *tools: Callable[..., str]) -> str:
    state = create_agent(model(run), tools).invoke({"messages": [("user", task)]})  # type: ignore[call-overload]
    return str(state["messages"][-1].text)


def blackjack(run: Run) -> str:
    deck, stake = [*range(2, 12), 10, 10, 10] * 4, 0
    random.Random(DECK_SEED).shuffle(deck)
    hand: list[int] = []

    def deal(bet: int) -> str:
        """Bets, and takes two cards."""
        nonlocal stake
        stake = bet
        hand.append(deck.pop())
        return hit()

    def hit() -> str:
        """Takes a card."""
        hand.append(deck.pop())
        return f"You have {sum(hand)}."

    def stand() -> str:
        """Lets the dealer draw."""
        dealer = 0
        while dealer < 17:
            dealer += deck.pop()
        has_won = sum(hand) <= 21 and not sum(hand) <= dealer <= 21
        return f"The dealer has {dealer}. You {'win' if has_won else 'lose'} {stake}."

    return converse(run, "Play one hand of blackjack.", deal, hit, stand)


def bug_fixer(run: Run) -> str:
    """Its project is the standard library's calendar, with one mistake."""
    with TemporaryDirectory(dir="/var/tmp") as folder:
        project, original = Path(folder), Path(calendar.__file__)
        (project / "dates.py").write_text(original.read_text().replace("400 == 0", "400 == 1"))
        (project / "test_dates.py").write_text(TESTS)

        def run_tests() -> str:
            """Runs the project's tests."""
            command = [sys.executable, "-B", "-m", "unittest"]
            return subprocess.run(command, cwd=project, capture_output=True, text=True).stderr

        def search(word: str) -> str:
            """Finds text in the project and in its libraries."""
            command = ["grep", "-rnF", "--include=*.py", "-e", word, ".", str(original.parent)]
            return subprocess.run(command, cwd=project, capture_output=True, text=True).stdout

        def read_file(name: str, near: str) -> str:
            """Reads the part of a file that follows some text."""
            text = (project / name).read_text()
            return text[text.index(near) :][:2000]

        def replace(name: str, old: str, new: str) -> str:
            """Edits a file."""
            text = (project / name).read_text()
            (project / name).write_text(text.replace(old, new))
            return f"Replaced {text.count(old)}."

        return converse(run, "Make the tests pass.", run_tests, search, read_file, replace)


def map_reduce(run: Run) -> str:
    """It keeps an index of each section's words, by which it picks what the model is shown."""
    with TemporaryDirectory(dir="/var/tmp") as folder, urlopen(f"{run.url}/report") as download:
        saved = Path(folder, "report.txt")
        saved.write_bytes(download.read())
        sections = [section.split() for section in saved.read_text().split("\n\n")]
        prompts = []
        for words in sections:
            index = defaultdict(list)
            for place, word in enumerate(words):
                index[word].append(place)
            chief = max(index, key=lambda word: len(index[word]))
            excerpts = (" ".join(words[place : place + 12]) for place in index[chief][:100])
            prompts.append(f"Sum up a section whose chief word is {chief}:\n" + "\n".join(excerpts))
        chat = model(run)
        # LangChain computes this at its first use, and two threads that do so at once can fail.
        _ = chat._serialized
        chain = chat | StrOutputParser()
        summaries = chain.batch([*prompts], {"max_concurrency": 2})
        return chain.invoke("Join these:\n" + "\n".join(summaries))


AGENTS = {"blackjack": blackjack, "bug-fixer": bug_fixer, "map-reduce": map_reduce}
WARM_UP_AGENTS = list(AGENTS)
