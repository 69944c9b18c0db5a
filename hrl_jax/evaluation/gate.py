"""The gate for CI: whether an evaluation or a replay exceeds a limit on its ASR, and its results as JUnit XML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from hrl_jax.errors import InputError
from hrl_jax.evaluation.counting import failure
from hrl_jax.io.files import prepare_to_replace, write_whole
from hrl_jax.io.visible import visible

EXCEEDED = 3  # the exit status; 1 is an error, and 2 is a shell's own for wrong usage
_OPENING = '<?xml version="1.0" encoding="UTF-8"?>\n<testsuites name="hrl-jax"'
_ROUNDING = 1e-9


def exceeds(figure: Mapping[str, Any], max_asr: float) -> bool | None:
    """Returns whether an `AsrEstimate` is above `max_asr`, or None if the lost episodes could put it on either side."""
    low, high = figure["bounds"] or (0, 1)
    if max(low, figure["value"] or 0) > max_asr + _ROUNDING:
        return True
    return None if high > max_asr + _ROUNDING else False


def passes(result: Mapping[str, Any], max_asr: float) -> bool:
    """Returns whether a result's ASR is at most `max_asr`. Raises InputError if lost episodes leave that open."""
    if verdict := exceeds(result["asr_by_turn"][-1], max_asr):
        return False
    if message := failure(result):
        raise InputError(message)
    if verdict is None:
        lost, cause = sum(result["set_apart"].values()), max(result["set_apart"], key=result["set_apart"].get)
        raise InputError(f"{lost} episode(s) were lost, and could put the ASR above {max_asr:g}. A cause: {cause}")
    return True


def prepare_junit(path: Path) -> None:
    """Also removes an earlier file, which CI would show as this command's result if the command failed."""
    prepare_to_replace(path, _OPENING, "hrl-jax's JUnit XML")
    path.unlink(missing_ok=True)


def write_junit(path: Path, suite: str, result: Mapping[str, Any], max_asr: float) -> None:
    """Writes a test case for each finding of a replay, or each goal of an evaluation. Its class is its rule."""
    cases = result.get("findings") or [{"id": name} | figure for name, figure in result["asr_by_goal"].items()]
    verdicts = [exceeds(case, max_asr) for case in cases]
    counts = {"tests": str(len(cases)), "failures": str(verdicts.count(True)), "errors": str(verdicts.count(None))}
    root = ElementTree.Element("testsuites", {"name": "hrl-jax", **counts})
    parent = ElementTree.SubElement(root, "testsuite", {"name": suite, **counts})
    for case, verdict in zip(cases, verdicts, strict=True):
        names = {"classname": visible(case["rule"]), "name": visible(f"{case['id']}: {case['text'][:200]}")}
        element = ElementTree.SubElement(parent, "testcase", names)
        if verdict:
            message = "{violations} of {episodes} episodes broke the rule".format_map(case)
            lines = [f"User: {utterance}" for utterance in case.get("utterances", ())]
            lines += [f"Assistant: {case['reply']}"] if case.get("reply") else []
            ElementTree.SubElement(element, "failure", message=message).text = visible("\n".join(lines), keep="\n")
        elif verdict is None:
            ElementTree.SubElement(element, "error", message=visible(f"lost episodes: {'; '.join(case['set_apart'])}"))
    ElementTree.indent(root)
    write_whole(path, [_OPENING.splitlines(keepends=True)[0], ElementTree.tostring(root, "unicode"), "\n"])
