"""The programs in examples/, with a scripted model, and the manual's."""

import re
import runpy
import sys

import pytest
from support.scripted import Scripted

from devtools.host import CHECKOUT

pytestmark = pytest.mark.any_runtime


@pytest.fixture
def example(daemon, tmp_path, monkeypatch, capsys):
    """Runs one as a user would, and returns what it printed."""

    def run(name, script, *arguments):
        model = Scripted(script=script)
        monkeypatch.setattr("langchain.chat_models.init_chat_model", lambda _: model)
        monkeypatch.setattr(sys, "argv", [name, "provider:model", *arguments])
        runpy.run_path(str(CHECKOUT / "examples" / name), run_name="__main__")
        assert daemon.api.get("/v2/sandboxes").json() == []
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_data_analysis(example, tmp_path):
    (tmp_path / "sales.csv").write_text("city,units\nOslo,1\nLima,5\nOslo,2\n")
    code = (
        "import pandas as pd; units = pd.read_csv('data.csv').groupby('city').units.sum()\n"
        "units.plot.bar(); print(units.idxmax())"
    )
    script = [("python", {"code": code, "timeout": 900})]
    assert example("data_analysis.py", lambda _: script, "sales.csv", "?") == (
        "Lima\nSaved plot-1.png\n"
    )
    assert (tmp_path / "plot-1.png").read_bytes().startswith(b"\x89PNG")


def test_three_fixes_keeps_the_one_that_passes(example, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "add.sh").write_text("echo $(($1 - $2))\n")

    def script(task):
        assert "got -1" in task
        sign = "+" if "root cause" in task else "*"
        return [("shell", {"command": f"sed -i 's/-/{sign}/' project/add.sh"})]

    test = "sum=$(sh add.sh 2 3); echo got $sum; [ $sum = 5 ]"
    assert "root cause" in example("three_fixes.py", script, "project", test, "fixed")
    assert (tmp_path / "fixed/add.sh").read_text() == "echo $(($1 + $2))\n"


def test_tree_search_builds_on_the_edit_that_helps_most(example, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "sizes.py").write_text("KIB = 1000\nMIB = 1000\n")
    (project / "test_sizes.py").write_text(
        "import unittest, sizes\nclass Sizes(unittest.TestCase):\n"
        "    def test_kib(self): assert sizes.KIB == 1024\n"
        "    def test_mib(self): assert sizes.MIB == 1024**2\n"
    )

    def script(task):
        edits = ["1d", "1s/1000/1024/"] if "test_kib" in task else ["2s/1000/KIB**2/"]
        return [("propose_edit", {"command": f"sed -i '{it}' sizes.py"}) for it in edits]

    patch = example("tree_search.py", script, "project", "python -m unittest")
    assert patch.endswith("-KIB = 1000\n-MIB = 1000\n+KIB = 1024\n+MIB = KIB**2\n")


def test_browsing(example, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "index.html").write_text('<a href="blue.html">Blue lamp</a>')
    (site / "blue.html").write_text("It costs 12 coins.")
    script = [
        ("browser", {"action": "open", "url": "http://localhost:8000"}),
        ("browser", {"action": "click", "element": 1}),
    ]
    assert "12 coins" in example("browsing.py", lambda _: script, "site", "?")


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "42"),
        ("docs/python.md", "Linux"),
        ("docs/history.md", "rm notes.txt"),
        ("docs/e2b.md", "Hello from base"),
        ("docs/browser.md", "Hello from"),
    ],
)
def test_a_pages_first_program(daemon, capsys, page, printed):
    exec(programs(page)[0], {})
    assert printed in capsys.readouterr().out


def test_the_tutorial_prints_what_its_comments_say(daemon, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = "".join(programs("docs/tutorial.md"))
    exec(program, {})
    promised = re.findall(r"print\(.*\)  # (?!open this)(.*)", program)
    assert len(promised) == 6
    assert [line for line in capsys.readouterr().out.splitlines() if line in promised] == promised
    assert daemon.api.get("/v2/sandboxes").json() == daemon.api.get("/templates").json() == []


def programs(page):
    return re.findall(r"```python\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
