"""Jupyter kernels for JavaScript and TypeScript, which have `evaluate.js` run the cells."""

import json
from pathlib import Path

from .relay import EvaluatorKernel


class JavaScript(EvaluatorKernel):
    implementation = "javascript"

    def command(self, replies: int) -> list[str | Path]:
        return ["node", Path(__file__).with_name("evaluate.js"), str(replies), self.implementation]

    def encode(self, code: str) -> bytes:
        return json.dumps(code).encode()


class TypeScript(JavaScript):
    implementation = "typescript"
