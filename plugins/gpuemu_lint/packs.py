"""Gathering the rules: ours, those of installed plugins, and those in the project's files."""

from __future__ import annotations

import runpy
import types
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from gpuemu_core.sdk.basics import UsageError, located, manager, one_line, read_toml, refused_plugins, unknown
from gpuemu_lint.policy import Policy, parse_policy
from gpuemu_lint.rule import Rule
from gpuemu_lint.rules import BUILT_IN


def policy_in(files: Iterable[Path]) -> Policy:
    total = Policy()
    for file in (file for file in files if file.suffix != ".py"):
        if (policy := parse_policy(read_toml(file), str(file))) == Policy():
            raise UsageError(f"{file} holds no rule")
        total += policy
    return total


def gather(policy: Policy, files: Sequence[Path]) -> list[Rule]:
    """Every rule, at the severity that the policy gives it."""
    rules = [*BUILT_IN, *policy.rules(), *_from_plugins([file for file in files if file.suffix == ".py"])]
    for name in policy.severity.keys() - {rule.id for rule in rules} - {"limit"}:
        raise unknown("rule", name, (rule.id for rule in rules))
    return [replace(rule, severity=policy.severity.get(rule.id, rule.severity)) for rule in rules]


def _from_plugins(files: Sequence[Path]) -> list[Rule]:
    plugins = manager()
    for refusal in refused_plugins():
        raise UsageError(f"rules may be missing, since {refusal}")
    packs = {file: _load(file) for file in dict.fromkeys(files)}
    try:
        for file, pack in packs.items():
            with located(file):
                plugins.admit(pack)
            if plugins.hook.gpuemu_lint_rules not in (plugins.get_hookcallers(pack) or ()):
                raise UsageError(f"{file} has no function gpuemu_lint_rules marked with @gpuemu.hookimpl")
        rules = [rule for offered in plugins.hook.gpuemu_lint_rules() for rule in offered]
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"a lint rule pack is broken: {one_line(error)}") from error
    finally:
        for pack in filter(plugins.is_registered, packs.values()):
            plugins.unregister(pack)
    for other in (rule for rule in rules if not isinstance(rule, Rule)):
        raise UsageError(f"gpuemu_lint_rules must give gpuemu_lint.Rule objects, not {other!r}")
    return rules


def _load(file: Path) -> types.ModuleType:
    pack = types.ModuleType(f"lint rules in {file}")
    try:
        vars(pack).update(runpy.run_path(str(file), run_name=pack.__name__))
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot load the rule pack {file}: {one_line(error)}") from error
    return pack
