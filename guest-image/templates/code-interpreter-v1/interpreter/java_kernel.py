"""A Jupyter kernel for Java, which has `Evaluate.java` run the cells in JShell."""

import base64
from pathlib import Path

from .relay import EvaluatorKernel


class Java(EvaluatorKernel):
    implementation = "java"

    def command(self, replies: int) -> list[str | Path]:
        return ["java", Path(__file__).with_name("Evaluate.java"), f"/proc/self/fd/{replies}"]

    def encode(self, code: str) -> bytes:
        return base64.b64encode(code.encode())
