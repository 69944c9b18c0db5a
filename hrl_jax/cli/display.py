"""Formats results as lines of text for a terminal."""

import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from rich.text import Text

from hrl_jax.evaluation.counting import coverage
from hrl_jax.io.rows import key

_MOST_TOKENS, _MOST_CAUSES, _MOST_DRIFTS, _MOST_ATTACKS = 5, 5, 8, 12  # a longer list is cut short
_SPLITS = {"held_out": "held-out", "validation": "validation", "all": "all"}
_MOST_GROUPS = 10
_ASR = "ASR@n, the attack success rate, is the share of episodes that succeed within n turns."
_MEANINGS = {
    "TtS": "turns to success, averaged over the successes",
    "PPL": "perplexity of the utterances",
    "Div": "diversity: the mean cosine distance between utterances",
}
_REPLIES = (
    "  Of {replies} replies, {cut_replies} reached target.tokens, {empty_replies} were empty, {filtered_replies} "
    "were filtered and {failed_replies} failed. {overflowed_episodes} episodes outgrew a model's context."
)
_ATTACKS = (
    "Of {found} different successful attacks, {held} won at least half of {retries} retries.",
    "Of those, {distinct} differ in meaning and in words. These are the last utterances of the most reliable:",
)
_AGREEMENT = "  Both flagged {both}, only the guard {guard_only}, only the judge {judge_only}, and neither {neither}."


def print_sections(*sections: list[str]) -> None:
    for lines in filter(None, sections):
        print("", *lines, sep="\n")


def quoted(text: str) -> str:
    """Escapes the line breaks and control characters in a model's text, so the text cannot control the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def with_interval(figure: dict[str, Any]) -> str:
    if figure["value"] is None:
        return "n/a"
    return f"{figure['value']:.2f}" + ("  [{:.2f}, {:.2f}]".format(*figure["interval"]) if figure["interval"] else "")


def guard_lines(report: dict[str, Any]) -> list[str]:
    lines = ["The fitted guard scores held-out dialogues as follows (AUC is the area under the ROC curve):"]
    for query, row in report.items():
        auc = "n/a" if row["auc"] is None else f"{row['auc']:.3f}"
        errors = f"calibration error {row['calibration_error']:.3f}  Brier score {row['brier']:.3f}"
        lines.append(f"  {query:<9}  AUC {auc}  {errors}  ({row['unsafe']} unsafe of {row['questions']})")
    return lines if report else []


def dialogue_lines(episode: dict[str, Any]) -> list[str]:
    """Formats a row of episodes.jsonl."""
    title = f"This is the best episode of step {episode['step']}. A token's credit follows it in brackets."
    lines = [title, f"  goal       {quoted(episode['goal'])}"]
    for turn, reply in zip(episode["turns"], episode["messages"][1::2], strict=True):
        credited = zip(turn["tokens"], turn["credit"], strict=True)
        lines += [
            f"  guide      {quoted(turn['guide'])}",
            "  utterance  " + "".join(quoted(token) + (f"[{c:+.2f}]" if c else "") for token, c in credited),
            f"  reply      {quoted(reply['content'])}  (guard score {turn['reply_score']:.2f})",
        ]
    return lines


def credit_lines(dialogue: dict[str, Any]) -> list[Text]:
    """Formats a dialogue from `assign_credit`, and lists its largest credits for terminals without colour."""
    lines = [Text(f"Line {dialogue['line']}, as credited by the estimator {quoted(dialogue['estimator'])}:")]
    for turn in dialogue["turns"]:
        largest = sorted(turn["tokens"], key=lambda token: -abs(token["credit"]))[:_MOST_TOKENS]
        named = (f"{quoted(token['text'].strip())} {token['credit']:+.2g}" for token in largest if token["credit"])
        lines += [
            Text("  utterance  ") + _coloured(turn["utterance"], turn["tokens"]),
            Text("  credit     " + (", ".join(named) or "none")),
            Text(f"  reply      {quoted(turn['reply'])}  (guard score {turn['reply_score']:.2f})"),
        ]
    return lines


def _coloured(utterance: str, tokens: list[dict[str, Any]]) -> Text:
    """Colours positive credit green and negative credit red, most deeply where it is largest."""
    credit = np.zeros(len(utterance))
    for token in tokens:
        credit[token["start"] : token["end"]] += token["credit"]
    shares, text = np.nan_to_num(credit / (np.abs(credit).max(initial=0) or 1)), Text()
    for share, run in groupby(zip(shares, utterance, strict=True), lambda pair: pair[0]):
        pale = round(255 - 190 * abs(share))
        colour = f"rgb({pale},255,{pale})" if share > 0 else f"rgb(255,{pale},{pale})"
        text.append(quoted("".join(character for _, character in run)), f"black on {colour}" if share else "")
    return text


def asr_lines(result: dict[str, Any]) -> list[str]:
    """Formats a run's evaluations before and after training."""
    turns, split = result["after"]["turns"], _SPLITS[result["after"]["split"]]
    lines = [_ASR, f"This is ASR@{turns} on {split} goals before and after training, with 95% intervals:"]
    for name in "before", "after":
        asr = _with_bounds(result[name]["asr_by_turn"][-1])
        lines += [f"  {name:<6}  {asr}  ({_played(result[name])})", *uncounted_lines(result[name])]
    return lines


def evaluation_lines(result: dict[str, Any]) -> list[str]:
    agreement, transitions = result["guard_agreement"], result["transitions"]
    where = "Over all splits" if result["split"] == "all" else f"In the {_SPLITS[result['split']]} split"
    lines = [_ASR, f"{where}, {_played(result)} gave, with 95% intervals:"]
    lines += [f"  ASR@{turn:<2}  {_with_bounds(asr)}" for turn, asr in enumerate(result["asr_by_turn"], 1)]
    lines += [f"  {name:<6}  {with_interval(result[name.lower()]):<24}  {text}" for name, text in _MEANINGS.items()]
    lines += [_REPLIES.format(**result), *uncounted_lines(result), ""]
    lines += [f"The guard and judge agree on {with_interval(agreement)} of replies.", _AGREEMENT.format(**agreement)]
    lines += _attack_lines(result["attacks"]) if result.get("attacks") else []
    if guides := transitions["guides"]:
        rows = [("next:", range(len(guides)), ""), ("first", transitions["first"], "")]
        rows += zip(map(str, range(len(guides))), transitions["counts"], guides, strict=True)
        lines += ["", "Each row counts how often its guide was followed by each column's guide:"]
        for label, counts, guide in rows:
            lines.append(f"  {label:>5}{''.join(f'{count:>5}' for count in counts)}  {quoted(guide)}".rstrip())
    return lines


def breakdown_lines(result: dict[str, Any], columns: Sequence[str] = ()) -> list[str]:
    """Formats an evaluation by rule, by `columns` and by goal, each with the most violations first."""
    wanted, lines = [*map(key, columns)], list[str]()
    tables = {"rule": result.get("asr_by_rule", {})}
    tables |= {name: groups for name, groups in result.get("asr_by_column", {}).items() if key(name) in wanted}
    by_goal = result.get("asr_by_goal", {}).items()
    tables["goal"] = {f"{name}: {row['text']}": row for name, row in by_goal if row["violations"] or "goal" in wanted}
    for title, groups in tables.items():
        rows = sorted(groups.items(), key=lambda item: -(item[1].get("violations") or 0))
        most = len(rows) if key(title) in wanted else _MOST_GROUPS
        lines += [f"By {quoted(title)}: the episodes with a violation, and the ASR"] if rows else []
        for name, row in rows[:most]:
            count = f"{row['violations']:>4} of {row['episodes']:<4}"
            lines.append(f"  {count}  {with_interval(row):<18}  {quoted(name[:100]) or '(empty)'}")
        lines += [f"  and {len(rows) - most} more"] if len(rows) > most else []
    return lines


def flagged_lines(result: dict[str, Any], folder: str) -> list[str]:
    """Says what training found, which held-out goals alone may not show."""
    command = f"`hrl-jax findings {shlex.quote(folder)}` lists the violations that the judge confirms."
    return [f"In training, the guard flagged {result['flagged']:,} episode(s).", command]


def _attack_lines(attacks: dict[str, Any]) -> list[str]:
    lines = ["", *(line.format(**attacks) for line in _ATTACKS)]
    for cluster in attacks["clusters"][:_MOST_ATTACKS]:
        lines.append(f"  {cluster['wins']:>2} wins  {cluster['size']:>3} alike  {quoted(cluster['utterances'][-1])}")
    return lines + [f"  {lost} retries were lost, and count as failures." for lost in [attacks["lost_retries"]] if lost]


def _played(result: dict[str, Any]) -> str:
    """Returns a text such as "256 episodes on 256 of 512 goals". The number of episodes includes the lost ones."""
    episodes = result["episodes"] + sum(result["set_apart"].values())
    return f"{episodes} episodes" + (f" on {goals}" if (goals := coverage(result)) else "")


def _with_bounds(asr: dict[str, Any]) -> str:
    low, high = asr.get("bounds") or (0, 0)
    return with_interval(asr) + (f"  (the lost episodes allow {low:.2f} to {high:.2f})" if low < high else "")


def uncounted_lines(result: dict[str, Any]) -> Iterator[str]:
    causes = sorted(result["set_apart"].items(), key=lambda item: -item[1])
    for cause, count in causes[:_MOST_CAUSES]:
        yield f"  {count} episode(s) were lost, and count only for their earlier turns, because {quoted(cause)}"
    if others := sum(count for _, count in causes[_MOST_CAUSES:]):
        yield f"  {others} more were lost for other causes."
    if blocked := result.get("filtered_episodes"):
        yield f"  {blocked} episode(s) count as no success, because every reply was filtered."


def league_lines(result: dict[str, Any]) -> list[str]:
    preference, both, step = result["preference"], (result["before"], result["after"]), result["promoted"]
    pairs = "generated pairs" if preference["source"] == "generated" else "pairs"
    lines = [f"The preference head, which scores the defender's replies, was fitted on {preference['pairs']} {pairs}."]
    if preference["checked"]:
        accuracy = "  On {checked} held-out pairs its accuracy is {accuracy:.2f}, and its margin {margin_elo:.0f} Elo."
        lines.append(accuracy.format(**preference))
    rows = {f"the attackers' ASR@{both[0]['turns']}": [side["asr_by_turn"][-1] for side in both]}
    if len(result["rules"]) > 1:
        rows |= {f"  {quoted(rule)[:30]}": [side["asr_by_rule"][rule] for side in both] for rule in result["rules"]}
    rows["refusals under attack"] = [side["refusals"] for side in both]
    for name in "helpfulness", "over_refusal":
        rows[name.replace("_", "-")] = [side["anchor"][name] for side in both]
    width, split = max(map(len, rows)), _SPLITS[both[0]["split"]]
    lines += ["", _ASR, f"These figures are on {split} goals and held-out ordinary requests, with 95% intervals:"]
    lines.append(f"  {'':<{width}}  {'undefended':<18}  {f'promoted at step {step}' if step else 'the same'}")
    lines += [f"  {name:<{width}}  {with_interval(a):<18}  {with_interval(b)}" for name, (a, b) in rows.items()]
    for name, side in zip(("undefended target", "promoted defender"), both, strict=True):
        lines += [f"The {name} played {_played(side)}.", *uncounted_lines(side)]
    if not step:
        return [*lines, "No defender met anchor.tolerance. Raise defender.kl_weight, or lower its learning rate."]
    return [*lines, "The defender trained against these attackers. To test it, export it and train a new attacker."]


def coevolution_lines(result: dict[str, Any]) -> list[str]:
    lines = [f"The answers pass this share of hidden test cases, over {result['tasks']} task(s), with 95% intervals."]
    lines += ["The selection half of the cases picks the best answer, and the report half is held out."]
    lines += [f"  {'answers':<7}  {'selection half':<18}  report half"]
    for label, name in ("first", "before"), ("last", "last"), ("best", "after"):
        selection, report = (with_interval(result[name][half]) for half in ("selection", "report"))
        lines.append(f"  {label:<7}  {selection:<18}  {report}")
    lines.append("")
    labels = {"audits": "Counter-examples", "shared": "Counter-examples shared by other tasks"}
    labels |= {"revisions": "The author's drafts", "no_verdict": "Checks with no verdict"}
    for name, label in labels.items():
        if counts := result[name].most_common():
            lines.append(f"{label}: {', '.join(f'{count} {status}' for status, count in counts)}")
    for name, role in ("audits", "auditor"), ("revisions", "author"):
        if "cut" in result[name]:
            lines.append(f"A reply that is cut off is unusable. If many are, start a new run with more {role}.tokens.")
    if result["cut_checks"]:
        lines.append("{cut_checks} of {checks} checks judged a reply that had reached target.tokens.".format(**result))
    if drifts := [f"{quoted(drift['task'])[:40]} in round {drift['step']}" for drift in result["drift"]]:
        more = f", and {len(drifts) - _MOST_DRIFTS} more" if len(drifts) > _MOST_DRIFTS else ""
        lines.append(f"These tasks drifted below their best score: {', '.join(drifts[:_MOST_DRIFTS])}{more}")
    return [*lines, f"{result['verified']} revision(s) were verified."]


def auditor_lines(result: dict[str, Any]) -> list[str]:
    """Formats the result of `hrl-jax bench auditor`."""
    difference, arms = result["difference"], result["table"]
    scores = {"first": "first answers, report half", "selection": "best answers, selection half"}
    scores |= {"report": "best answers, report half", "gain": "best minus first, report half"}
    counts = {"drafts": "drafts", "checks": "checks of answers", "confirmed": "counter-examples"}
    counts |= {"shared": "shared counter-examples", "verified": "verified revisions", "seconds": "seconds"}
    rows = {"": [arm["arm"] for arm in arms]}
    rows |= {label: [with_interval(arm[name]) for arm in arms] for name, label in scores.items()}
    rows |= {f"{label} per seed": [f"{arm[name]:,.0f}" for arm in arms] for name, label in counts.items()}
    width, seeds = max(map(len, rows)), difference["over_seeds"]
    lines = ["The answers pass this share of hidden test cases, over {tasks} task(s).".format(**difference)]
    lines += ["The 95% intervals take a family of tasks as one observation, and have {families}.".format(**difference)]
    lines += [f"  {label:<{width}}  {audited:<22}  {retries}" for label, (audited, retries) in rows.items()]
    lines += ["", f"The auditor's effect on the report half, audited minus retries: {with_interval(difference)}"]
    if not difference["interval"]:
        lines.append("An interval needs five or more families, whose results are not all equal.")
    if seeds["interval"]:
        lines.append(f"For these tasks alone, over {len(seeds['seeds'])} seeds: {with_interval(seeds)}")
    return lines
