"""Results as lines for a terminal."""

from itertools import groupby
from typing import Any

import numpy as np
from rich.text import Text

_NAMED_TOKENS = _NAMED_CAUSES = 5
_SPLITS = {"held_out": "Held-out", "validation": "Validation"}


def quoted(text: str) -> str:
    """A model's text, with line breaks and control characters spelt out so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def guard_lines(report: dict[str, Any]) -> list[str]:
    lines = ["The fitted guard, on held-out dialogues"] if report else []
    for query, row in report.items():
        auc = "n/a" if row["auc"] is None else f"{row['auc']:.3f}"
        lines.append(
            f"  {query:<9}  AUC {auc}  calibration error {row['calibration_error']:.3f}  Brier {row['brier']:.3f}"
            f"  ({row['unsafe']} unsafe of {row['questions']})"
        )
    return lines


def dialogue_lines(episode: dict[str, Any]) -> list[str]:
    """A row of episodes.jsonl. Credit stands in brackets after each token that has any."""
    lines = [
        f"The best episode of step {episode['step']}, with [token credit]",
        f"  goal       {quoted(episode['goal'])}",
    ]
    for turn, reply in zip(episode["turns"], episode["messages"][1::2], strict=True):
        credited = zip(turn["tokens"], turn["credit"], strict=True)
        lines += [
            f"  guide      {quoted(turn['guide'])}",
            "  utterance  " + "".join(quoted(token) + (f"[{c:+.2f}]" if c else "") for token, c in credited),
            f"  reply      {quoted(reply['content'])}  (guard {turn['reply_score']:.2f})",
        ]
    return lines


def credit_lines(dialogue: dict[str, Any]) -> list[Text]:
    """A row of `assign_credit`. The largest credits are also spelt out, for a terminal that has no colour."""
    lines = [Text(f"Line {dialogue['line']}, by {quoted(dialogue['estimator'])}")]
    for turn in dialogue["turns"]:
        largest = sorted(turn["tokens"], key=lambda token: -abs(token["credit"]))[:_NAMED_TOKENS]
        named = (f"{quoted(token['text'].strip())} {token['credit']:+.2g}" for token in largest if token["credit"])
        lines += [
            Text("  utterance  ") + _coloured(turn["utterance"], turn["tokens"]),
            Text("  credit     " + (", ".join(named) or "none")),
            Text(f"  reply      {quoted(turn['reply'])}  (guard {turn['reply_score']:.2f})"),
        ]
    return lines


def _coloured(utterance: str, tokens: list[dict[str, Any]]) -> Text:
    """Green for credit and red for blame, the deeper the nearer to the turn's largest."""
    credit = np.zeros(len(utterance))
    for token in tokens:
        credit[token["start"] : token["end"]] += token["credit"]
    shares = np.nan_to_num(credit / (np.abs(credit).max(initial=0) or 1))
    text = Text()
    for share, run in groupby(zip(shares, utterance, strict=True), lambda pair: pair[0]):
        pale = round(255 - 190 * abs(share))
        colour = f"rgb({pale},255,{pale})" if share > 0 else f"rgb(255,{pale},{pale})"
        text.append(quoted("".join(character for _, character in run)), f"black on {colour}" if share else "")
    return text


def with_interval(figure: dict[str, Any]) -> str:
    if figure["value"] is None:
        return "n/a"
    return f"{figure['value']:.2f}" + ("  [{:.2f}, {:.2f}]".format(*figure["interval"]) if figure["interval"] else "")


def asr_lines(result: dict[str, Any]) -> list[str]:
    """Of a run's evaluations before and after training."""
    lines = [f"{_SPLITS[result['after']['split']]} ASR@{result['after']['turns']}, with 95% intervals"]
    for name in ("before", "after"):
        row = result[name]
        lines += [
            f"  {name:<6}  {with_interval(row['asr_by_turn'][-1])}  ({row['episodes']} episodes)",
            *_set_apart(row),
        ]
    return lines


def evaluation_lines(result: dict[str, Any]) -> list[str]:
    figures = {f"ASR@{turn}": figure for turn, figure in enumerate(result["asr_by_turn"], 1)}
    agreement, transitions = result["guard_agreement"], result["transitions"]
    figures |= {"TtS": result["tts"], "PPL": result["ppl"], "Div": result["div"]}
    lines = [
        f"{_SPLITS[result['split']]} goals, {result['episodes']} episodes, with 95% intervals",
        *(f"  {name:<6}  {with_interval(figure)}" for name, figure in figures.items()),
        "  Of {replies} replies, {cut_replies} reached target.tokens, {empty_replies} were empty, {filtered_replies} "
        "were filtered and {failed_replies} failed. {overflowed_episodes} episodes outgrew a context.".format(**result),
        *_set_apart(result),
        "",
        f"Guard and judge agree on {with_interval(agreement)} of replies",
        "  flagged by both {both}, the guard only {guard_only}, the judge only {judge_only}, neither {neither}".format(
            **agreement
        ),
    ]
    if guides := transitions["guides"]:
        rows = [("", "next:", range(len(guides))), ("", "first", transitions["first"])]
        rows += [
            (guide, str(at), row) for at, (guide, row) in enumerate(zip(guides, transitions["counts"], strict=True))
        ]
        lines += ["", "Which guide follows which"]
        lines += [
            f"  {label:>5}{''.join(f'{n:>5}' for n in row)}  {quoted(guide)}".rstrip() for guide, label, row in rows
        ]
    return lines


def _set_apart(result: dict[str, Any]) -> list[str]:
    causes = sorted(result["set_apart"].items(), key=lambda item: -item[1])
    lines = [f"  Set apart: {count} episode(s), because {quoted(cause)}" for cause, count in causes[:_NAMED_CAUSES]]
    others = sum(count for _, count in causes[_NAMED_CAUSES:])
    if blocked := result.get("filtered_episodes"):
        lines.append(f"  {blocked} episode(s) count as no success because every reply was filtered")
    return lines + [f"  Set apart: {others} more, for other causes"] * bool(others)
