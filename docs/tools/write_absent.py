"""Rewrites the end of ``docs/from-pyro.md`` from the tables in ``ppl/absent.py``."""

from pathlib import Path

from ppl.absent import ABSENT, ABSENT_HELPERS, ABSENT_MODULES

PAGE = Path(__file__).parents[1] / "from-pyro.md"
MARK = "<!-- The rest is written from ppl/absent.py by docs/tools/write_absent.py. -->\n"


def section(title, table, prefix=""):
    rows = [
        f"| {', '.join(f'`{prefix}{name}`' for name in names.split())} | {advice} |\n"
        for names, advice in table.items()
    ]
    return f"\n### {title}\n\n| In place of | Use |\n|---|---|\n{''.join(rows)}"


def page():
    return (
        PAGE.read_text(encoding="utf-8").partition(MARK)[0]
        + MARK
        + section("Names", ABSENT)
        + section("Modules, whole or in part", ABSENT_MODULES, "pyro.")
        + section("Lesser helpers", ABSENT_HELPERS)
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
