"""The deepagents backend, in LangChain's own suite and in an agent."""

import pytest
from deepagents import create_deep_agent
from langchain_tests.integration_tests import SandboxIntegrationTests
from support.guest import TIMEOUT
from support.scripted import Scripted

from sandboxd import Sandbox
from sandboxd.deepagents import SandboxdBackend

pytestmark = pytest.mark.any_runtime

#: Where the suite asks for the opposite of deepagents' own `BackendProtocol`.
CONTRADICTED = {
    "test_write_existing_file_fails": "write overwrites",
    "test_glob_with_directories": "glob returns regular files alone",
    **dict.fromkeys(
        [
            "test_glob",
            "test_glob_basic_pattern",
            "test_glob_hidden_files_explicitly",
            "test_glob_with_character_class",
            "test_glob_with_question_mark",
        ],
        "glob returns absolute paths",
    ),
}


class TestStandard(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls, shared_daemon):
        shared_daemon.use()
        with Sandbox.create(timeout=7200) as sandbox:
            yield SandboxdBackend(sandbox, timeout=TIMEOUT)

    @pytest.fixture(autouse=True)
    def _expect_contradictions(self, request):
        if reason := CONTRADICTED.get(request.node.originalname):
            request.applymarker(
                pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError)
            )


def test_an_agent_writes_and_runs_a_program(daemon):
    calls = [
        ("write_file", {"file_path": "/tmp/a.sh", "content": "echo $((6 * 7))"}),
        ("execute", {"command": "sh /tmp/a.sh"}),
    ]
    backend = SandboxdBackend(Sandbox.create(timeout=1800), timeout=TIMEOUT)
    agent = create_deep_agent(Scripted(script=lambda _: calls), backend=backend)
    assert agent.invoke({"messages": ["Go"]})["messages"][-1].text.startswith("42")
    assert backend.execute("sleep 99", timeout=1).exit_code == 124
