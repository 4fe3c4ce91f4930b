"""Runs each lesson in examples/, and writes its prose, code, output and picture to docs/lessons/.

In a lesson, a string that stands alone at the top level is prose, and the rest is code.
"""

import ast
import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).parents[2]
LESSONS = sorted((ROOT / "examples").glob("[0-9][0-9]_*.py"))


def page_of(lesson: Path) -> Path:
    return ROOT / "docs" / "lessons" / f"{lesson.stem}.md"


def _is_prose(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _blocks(lesson: Path, run: Callable[[ast.Module], str]) -> Iterator[str]:
    source = lesson.read_text(encoding="utf-8")
    lines, done = source.splitlines(), 0
    for is_prose, group in groupby(ast.parse(source).body, _is_prose):
        statements = list(group)
        start, done = done, statements[-1].end_lineno
        if is_prose:
            text = "\n\n".join(statement.value.value.strip() for statement in statements)
            yield text if start else f"# {int(lesson.name[:2])}. {text}"
            if not start:
                command = f"python examples/{lesson.name}"
                yield f'To run it: `pip install ".[lessons]"`, then `{command}`.'
            continue
        code = "\n".join(lines[start:done]).strip()
        yield f"```python\n{code}\n```"
        if output := run(ast.Module(statements, [])):
            yield f'```text title="Output"\n{output.rstrip()}\n```'
        if "savefig" in code:
            yield f"![The picture that this code draws]({lesson.stem}.png)"


def render(lesson: Path, picture: Path) -> str:
    """Runs a lesson, and returns its page."""
    namespace = {"__name__": "__main__"}

    def run(cell: ast.Module) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(cell, str(lesson), "exec"), namespace)
        return output.getvalue()

    sys.argv[:] = [str(lesson), "--picture", str(picture)]
    origin = f"<!-- Written by `make lessons` from examples/{lesson.name}. -->\n"
    return "\n\n".join([*_blocks(lesson, run), origin])


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT / "examples"))
    for path in map(Path, sys.argv[1:]):
        page_of(path).write_text(render(path, page_of(path).with_suffix(".png")), encoding="utf-8")
