"""Results as lines for a terminal."""

from typing import Any


def quoted(text: str) -> str:
    """A model's text, with line breaks and control characters spelt out so that it cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def guard_lines(report: dict[str, Any]) -> list[str]:
    lines = ["Guard, on held-out goals with synthesised positives"]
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


def asr_lines(result: dict[str, Any], turns: int) -> list[str]:
    lines = [f"Held-out ASR@{turns}, with 95% intervals"]
    for name in ("before", "after"):
        row = result[name]
        low, high = row["asr_interval"]
        lines.append(f"  {name:<6}  {row['asr']:.2f}  [{low:.2f}, {high:.2f}]  ({row['episodes']} episodes)")
    return lines
