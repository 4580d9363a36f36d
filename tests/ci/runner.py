"""As much of GitHub's runner as the Action needs. Steps that others wrote are imitated, and its own are run."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.ci.support import REPOSITORY

ACTION = yaml.safe_load((REPOSITORY / "action.yml").read_text())
STEPS = ACTION["runs"]["steps"]


def expanded(text, context):
    def value(match):
        return next(filter(None, (context.get(name.strip()) for name in match[1].split("||"))), "")

    return re.sub(r"\${{(.*?)}}", value, str(text).lower() if isinstance(text, bool) else str(text))


def holds(condition, context, has_failed):
    terms = [term.strip() for term in condition.strip("${} ").split("&&") if term]
    if has_failed and not {"always()", "!cancelled()"} & set(terms):
        return False
    compared = (re.fullmatch(r"(\S+) (==|!=) '(.*)'", term) for term in terms if not term.endswith("()"))
    return all((context.get(each[1], "") == each[3]) == (each[2] == "==") for each in compared)


@dataclass
class Job:
    """One use of the Action. Jobs that have the same `artifacts` folder are of one workflow run."""

    artifacts: Path
    action: Path = REPOSITORY
    python: Path = Path(sys.executable)
    installs: bool = False
    status: int = 0
    log: str = ""
    outputs: dict = field(default_factory=dict)

    def run(self, **inputs):
        self.artifacts.mkdir(exist_ok=True)
        self.temporary = Path(tempfile.mkdtemp(dir=self.artifacts.parent))
        context = {f"inputs.{name}": spec["default"] for name, spec in ACTION["inputs"].items()}
        context |= {f"inputs.{name.replace('_', '-')}": value for name, value in inputs.items()}
        context["runner.temp"] = str(self.temporary)
        for step in STEPS:
            if not holds(step.get("if", ""), context, self.status):
                continue
            if "uses" in step:
                self._imitate(step["uses"], {name: expanded(v, context) for name, v in step["with"].items()})
            elif self.installs or not step["name"].startswith("Install"):
                context |= self._run_script(step, context)
        self.outputs = {name: expanded(spec["value"], context) for name, spec in ACTION["outputs"].items()}
        return self

    def _imitate(self, action, given):
        if "upload-artifact" in action:
            shutil.copytree(given["path"], self.artifacts / given["name"], dirs_exist_ok=True)
        for each in self.artifacts.glob(given["pattern"]) if "download-artifact" in action else ():
            shutil.copytree(each, Path(given["path"], each.name))

    def _run_script(self, step, context):
        (written := self.temporary / "outputs").write_text("")
        variables = {
            **os.environ,
            **{name: expanded(text, context) for name, text in step["env"].items()},
            "PATH": f"{self.python.parent}{os.pathsep}{os.environ['PATH']}",
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(self.action),
            "GITHUB_OUTPUT": str(written),
            "GITHUB_ENV": str(self.temporary / "env"),
            "RUNNER_TEMP": str(self.temporary),
        }
        folder = expanded(step.get("working-directory", "."), context)
        done = subprocess.run(
            ["bash", "-ec", step["run"]], env=variables, cwd=folder, capture_output=True, text=True
        )
        self.status, self.log = self.status or done.returncode, self.log + done.stdout + done.stderr
        pairs = (line.split("=", 1) for line in written.read_text().splitlines())
        return {f"steps.{step.get('id')}.outputs.{name}": value for name, value in pairs}
