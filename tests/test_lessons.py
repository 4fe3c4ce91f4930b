"""Each lesson passes its own closing check, and its page shows the code that ran."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

ROOT = Path(__file__).parents[1]
RENDERER = runpy.run_path(str(ROOT / "docs/tools/render_lessons.py"))
OUTPUT = re.compile(r'```text title="Output"\n.*?```', re.DOTALL)


# ArviZ and matplotlib use features that their own dependencies have deprecated.
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("lesson", RENDERER["LESSONS"], ids=lambda lesson: lesson.stem)
def test_lesson(lesson, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.syspath_prepend(lesson.parent)
    with plt.rc_context({"backend": "agg"}):
        page = RENDERER["render"](lesson, tmp_path / "picture.png")
    plt.close("all")
    torch.set_printoptions(profile="default")
    assert "\nok  " in page and (tmp_path / "picture.png").exists()
    published = RENDERER["page_of"](lesson).read_text(encoding="utf-8")
    assert OUTPUT.sub("", page) == OUTPUT.sub("", published), "Run `make lessons`."
