"""`code-interpreter-v1`, through E2B's client for it."""

import base64

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox
from support.builds import cli, context
from support.images import Image, debian

pytestmark = pytest.mark.any_runtime

PLOT = """
import matplotlib.pyplot as plt, pandas as pd
sales = pd.read_csv("sales.csv").groupby("city", as_index=False).sum()
plt.bar(sales.city, sales.units); plt.title("Units"); plt.show()
sales
"""


@pytest.fixture
def create(daemon):
    assert cli(daemon, "prepare code-interpreter-v1").returncode == 0
    return lambda **options: Sandbox.create(timeout=1800, request_timeout=600, **options)


def value(sandbox, code, **options):
    execution = sandbox.run_code(code, timeout=900, request_timeout=600, **options)
    assert execution.error is None
    return execution.text or "".join(execution.logs.stdout).strip()


def test_a_csv_becomes_a_picture_a_chart_and_a_table(create):
    sandbox = create()
    loaded = (
        "import sys; all(name in sys.modules for name in ('numpy', 'pandas', 'matplotlib.pyplot'))"
    )
    first = sandbox.run_code(loaded)
    assert (first.text, first.execution_count) == ("True", 1)
    sandbox.files.write("sales.csv", "city,units\nOslo,1\nLima,5\nOslo,2\n")
    picture, table = sandbox.run_code(PLOT, timeout=900).results
    assert base64.b64decode(picture.png).startswith(b"\x89PNG")
    assert [(bar.label, bar.value) for bar in picture.chart.elements] == [("Lima", 5), ("Oslo", 3)]
    assert table.data == {"city": ["Lima", "Oslo"], "units": [5, 3]}
    assert "<table" in table.html
    assert table.is_main_result


def test_clones_and_forks_draw_different_numbers(create):
    draw = "import random, numpy; print(random.random(), numpy.random.rand())"
    first, second = create(), create()
    numbers = [value(sandbox, draw) for sandbox in (first, second)]
    (child,) = first.fork()
    numbers += [value(sandbox, draw) for sandbox in (first, child)]
    assert len(set(" ".join(numbers).split())) == 8


def test_a_context_outlives_errors_timeouts_and_its_kernel(create):
    sandbox, lines = create(envs={"WHO": "sandbox"}), []
    failed = sandbox.run_code("x = 1; print('out', flush=True); 1 / 0", on_stdout=lines.append)
    assert (failed.error.name, [it.line for it in lines]) == ("ZeroDivisionError", ["out\n"])
    who = "import os; os.environ['WHO']"
    assert [value(sandbox, who, envs={"WHO": "call"}), value(sandbox, who)] == ["call", "sandbox"]
    with pytest.raises(TimeoutException):
        sandbox.run_code("import time; time.sleep(999)", timeout=3)
    assert value(sandbox, "x") == "1"

    assert sandbox.run_code("os._exit(1)", timeout=900).error
    assert value(sandbox, "'x' in dir()") == "False"


def test_other_languages_and_contexts(create):
    sandbox = create()
    assert value(sandbox, "const a = await Promise.resolve(2); a * 21", language="js") == "42"
    assert value(sandbox, "process.env.A + a", language="javascript", envs={"A": "a"}) == "a2"
    assert sandbox.run_code("null.x", language="javascript").error.name == "TypeError"
    assert value(sandbox, "cd /tmp; B=1", language="bash") == ""
    assert value(sandbox, "echo $PWD $B", language="bash") == "/tmp 1"

    context = sandbox.create_code_context(cwd="/code", language="javascript", request_timeout=600)
    assert (
        value(sandbox, "var b = 1; process.cwd() + typeof a", context=context) == "/codeundefined"
    )
    sandbox.restart_code_context(context)
    assert value(sandbox, "typeof b", context=context) == "undefined"
    sandbox.remove_code_context(context)
    assert context.id not in [it.id for it in sandbox.list_code_contexts()]
    with pytest.raises(Exception, match="no kernel for 'java'; build one with the package"):
        sandbox.run_code("", language="java")


def test_a_bash_cell_runs_and_fails_as_a_script_does(create):
    sandbox = create()

    def bash(code):
        cell = sandbox.run_code(code, language="bash", timeout=900)
        return "".join(cell.logs.stdout), "".join(cell.logs.stderr), cell.error and cell.error.value

    makefile = "cat > Makefile <<'END'\nall:\n\t@echo made\nEND\nmake"
    assert bash(f'{makefile}; echo "done!!"; echo no >&2') == ("made\ndone!!\n", "no\n", None)
    assert bash("A=1; f() { echo $A; }; cd /tmp; set -e; false; echo never") == ("", "", "1")
    assert bash("false; f; pwd; printf end; exit 3") == ("1\n/tmp\nend", "", "3")
    assert bash("sleep 7001 & read line || echo no input") == ("no input\n", "", None)
    _, complaint, status = bash("echo 'unclosed")
    assert ("unexpected EOF" in complaint, status) == (True, "2")
    with pytest.raises(TimeoutException):
        sandbox.run_code("sleep 999", language="bash", timeout=3)
    assert bash("f; pgrep -cx sleep") == ("1\n1\n", "", None)


def test_a_python_cell_gives_all_of_its_output_and_none_of_ours(create):
    sandbox = create()
    assert value(sandbox, r"print('a\ud800b\udcff'); print('rest')") == "a\ufffdb\ufffd\nrest"
    assert sandbox.run_code(r"raise ValueError('\ud800')").error.value == "\ufffd"
    plots = """
import matplotlib.pyplot as plt
plt.boxplot([[1, 2, 3], [2, 3, 9]]); plt.show()
plt.colorbar(plt.imshow([[1, 2], [3, 4]])); plt.show()"""
    cell = sandbox.run_code(plots, timeout=900)
    assert (cell.logs.stderr, [bool(it.png) for it in cell.results]) == ([], [True, True])
    twice = "import pandas; pandas.DataFrame([[1, 2, 3, 4]], columns=['a', 'a', 'a.1', 'a'])"
    assert sandbox.run_code(twice).results[0].data == {"a": [1], "a.2": [2], "a.1": [3], "a.3": [4]}


def test_a_javascript_cell_may_declare_any_name_again(create):
    sandbox = create()
    for code in [
        "import fs from 'fs'",
        "const fs = require('fs')",
        "class fs {}",
        "let fs",
        "import * as fs from 'fs'",
    ]:
        value(sandbox, code, language="js")
    assert (
        value(sandbox, "const { sep } = require('path'); fs.existsSync(sep)", language="js")
        == "true"
    )
    assert sandbox.run_code("sep = 1", language="js").error.name == "TypeError"


@pytest.mark.slow
def test_r_and_java_run_in_a_template_that_has_their_packages(daemon):
    # Tests have no network, so the packages come from an image.
    packages = Image([debian("r-cran-irkernel", "default-jdk-headless")]).oci_archive()
    text = """FROM template:code-interpreter-v1
        RUN --mount=from=oci-archive:packages,target=/mnt cp -a --update=none /mnt/usr /mnt/etc /"""
    done = cli(daemon, f"build more {context(daemon, {'Dockerfile': text, 'packages': packages})}")
    assert done.returncode == 0, done.stderr
    sandbox = Sandbox.create("more", timeout=3600, envs={"WHO": 'a "é"'})

    def cell(language, code, **options):
        return sandbox.run_code(code, language=language, **{"timeout": 900} | options)

    assert cell("r", "x <- 20; cat(Sys.getenv('WHO'))").logs.stdout == ['a "é"']
    assert [it.text for it in cell("r", "x + 1").results] == ["[1] 21"]
    assert base64.b64decode(cell("r", "plot(1:3)").results[0].png).startswith(b"\x89PNG")
    assert "no good" in cell("r", "stop('no good')").error.value

    first = cell("java", 'int x = 20;\nSystem.out.print(System.getProperty("WHO")); // end')
    assert (first.text, first.logs.stdout) == (None, ['a "é"'])
    assert cell("java", "int next(int n) { return n + 1; }\nList.of(next(x))").text == "[21]"
    assert cell("java", "x / 0").error.name == "java.lang.ArithmeticException"
    assert "cannot find symbol" in cell("java", "y").error.value
    assert cell("java", "if (x > 1) {").error.name == "CompilationError"

    for language, endless in [("r", "repeat {}"), ("java", "while (true) {}")]:
        with pytest.raises(TimeoutException):
            cell(language, endless, timeout=3)
        assert [it.text[-2:] for it in cell(language, "x").results] == ["20"]
    sandbox.kill()
    assert cli(daemon, "rm more").returncode == 0
