"""Prints the lowest version that pyproject.toml allows of each dependency, as pip takes them."""

import re
import sys
import tomllib
from pathlib import Path

# These take gigabytes. The oldest Triton has a run of its own.
FRAMEWORKS = {"cuda-toolkit", "jax", "ray", "tensorflow", "torch", "triton"}


def floors() -> dict[str, str]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [
        each for name, extra in project["optional-dependencies"].items() if name != "dev" for each in extra
    ]
    found = {}
    for requirement in (*project["dependencies"], *extras):
        if not (parts := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement)):
            raise ValueError(f"{requirement} states no lowest version")
        found[parts[1]] = parts[2]
    return {name: version for name, version in found.items() if name not in FRAMEWORKS}


if __name__ == "__main__":
    sys.stdout.writelines(f"{name}=={version}\n" for name, version in floors().items())
