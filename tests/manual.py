"""The manual's examples, as files that tests can run."""

import re
import textwrap
from pathlib import Path

from helpers import ROOT


def example(page, name):
    """Write the code block of a page that starts with the comment `# name` into the current folder."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    path = Path(Path(name).name)
    block = re.search(rf"(?s)```\w+\n( *# {re.escape(name)}\n.*?)```", text)[1]
    path.write_text(textwrap.dedent(block), encoding="utf-8")
    return path
