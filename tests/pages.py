"""Reads the code blocks of a page in docs/, so that tests run the examples as users see them."""

import re
import shlex
from pathlib import Path


def blocks(page, language):
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(page):
    """Returns the arguments of each hrl-jax command."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("hrl-jax ")]
