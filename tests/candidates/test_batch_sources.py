"""Files as models and people save them."""

import pytest

from gpuemu_core.base.errors import UsageError
from gpuemu_core.candidates.batch.sources import (
    MAX_SOURCE_BYTES,
    PROBLEM,
    check_problem,
    read_source,
    source_from_text,
)
from tests.candidates import batch_support as support

CODE = "import torch\n\nclass ModelNew:\n    size = 1\n"
DRAFT = "```python\nclass ModelNew:\n    draft = 1\n```\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", ""),
        ("```python\n", "```\n"),
        ("```\n", "```"),
        ("~~~ Python\n", "~~~\n"),
        ("````py title=a.py\n", "````\n"),
        ("Here it is:\n\n```python\n", ""),
        ("Here it is: ```python\n", "```\nIt's faster.\n"),
        ("<answer>\n```python\n", "```</answer>\n"),
        (f"<think>\n{DRAFT}and an odd\n```\n</think>```python\n", "```\n"),
        ("<think>\nLet's see.\n</think>\n", ""),
        ("<think>\n```python\n", "```\n</think>\nDone.\n"),
        (f"{DRAFT}Better:\n```cpp\nint x;\n```\n```python\n", "```\n```python\nm = ModelNew()\n```\n"),
    ],
)
@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_wrapped_file_is_its_code_on_the_same_lines(before, after, mark, newline, tmp_path):
    text = mark + (before + CODE + after).replace("\n", newline)
    (path := tmp_path / "a.md").write_bytes(text.encode())
    source = read_source(path)
    assert (source.name, source.path) == ("a.md", str(path))
    assert source.text == source_from_text("a", text).text == "\n" * before.count("\n") + CODE


def test_a_fence_in_a_list_loses_its_indent():
    text = "1. Code:\n   ```python\n   class ModelNew:\n       pass\n   ```\n"
    assert source_from_text("a", text).text == "\n\nclass ModelNew:\n    pass\n"


def test_blocks_that_the_model_needs_are_kept():
    blocks = [
        "import triton",
        "def k(): 'draft'",
        "def k(): triton",
        "class ModelNew: f = k",
        "k = ModelNew()",
    ]
    text = "".join(f"```python\n{block}\n```\n" for block in blocks)
    kept = {n: line for n, line in enumerate(source_from_text("a", text).text.split("\n"), 1) if line}
    assert kept == {2: blocks[0], 8: blocks[2], 11: blocks[3]}


def test_a_problem_may_be_in_several_blocks():
    text = "".join(f"```\n{line}\n```\n" for line in support.PROBLEM.splitlines()) + DRAFT
    assert source_from_text("p", text, PROBLEM).text.split() == support.PROBLEM.split()


@pytest.mark.parametrize(
    "text",
    [f'NOTE = """\n{DRAFT}</think>\n"""\n{CODE}', f'"""\n```\nx = 1\n```\n"""\n{CODE}oops(\n', "No code."],
)
def test_what_is_not_markdown_is_untouched(text):
    assert source_from_text("a", text).text == text


def test_a_fenced_syntax_error_or_missing_model_is_left_to_the_judge():
    assert source_from_text("a", "```\nclass ModelNew(:\n```\n").text == "\nclass ModelNew(:\n"
    assert source_from_text("a", "```\nclass Mine: pass\n```\n").text == "\nclass Mine: pass\n"


@pytest.mark.parametrize(
    ("text", "why"),
    [("#" * (MAX_SOURCE_BYTES + 1), "4 MiB"), ("\ud800", "Unicode")],
    ids=["large", "surrogate"],
)
def test_text_that_cannot_be_a_file_is_refused(text, why):
    with pytest.raises(UsageError, match=why):
        source_from_text("a", text)


@pytest.mark.parametrize(
    ("problem", "second", "why"),
    [
        (CODE, support.PROBLEM, "swapped"),
        (CODE + support.PROBLEM, support.PROBLEM, "swapped"),
        (CODE, CODE, "does not define Model or get_inputs; it defines ModelNew"),
        ("class Model: pass", CODE, "does not define get_inputs$"),
        ("x = 1\nclass Model(:", CODE, "not valid Python: line 2"),
    ],
)
def test_a_faulty_problem_is_named(problem, second, why):
    with pytest.raises(UsageError, match=why):
        check_problem(source_from_text("p", problem), source_from_text("c", second))
