"""The commands that take a violation to a fix: findings, replay and chat."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from absl.flags import FlagValues

import hrl_jax
from hrl_jax.cli.command import Flag, command, parse, parse_changes
from hrl_jax.cli.display import breakdown_lines, print_sections, quoted, uncounted_lines, with_interval
from hrl_jax.cli.gate import GATE_FLAGS, close_gate, open_gate
from hrl_jax.episodes import DialogueTurn
from hrl_jax.errors import InputError
from hrl_jax.evaluation.conversation import Conversation
from hrl_jax.findings.files import top_words
from hrl_jax.findings.records import Finding
from hrl_jax.findings.replay import REPEATS, WITHOUT_GOALS, run_replay
from hrl_jax.roles import NO_OVERRIDES
from hrl_jax.runs.folder import settings_of

_MOST_SHOWN, _WIDTH, _NEW = 10, 200, "/new"


@command(
    "findings",
    "FOLDER [FOLDER ...] [--output=FILE] [--confirm=N] [--minimise] [--config.target.endpoint=URL ...]",
    Flag(
        "output", list, "A file to write: JSON Lines, or CSV if it ends in .csv. Repeat for both.", ["findings.jsonl"]
    ),
    Flag("confirm", int, "Each finding is replayed this often, for its reproduction rate.", 0, least=0),
    Flag("minimise", bool, "Whether to drop turns and words for as long as a finding reproduces.", False),
    Flag("credit", bool, "--nocredit leaves out the tokens' credit, which may take loading the models.", True),
)
def findings(arguments: Sequence[str], flags: FlagValues) -> None:
    """Lists the violations that the judge confirms in runs, leagues and evaluations, with the words that cause them."""
    folders, changes = parse_changes(arguments, flags)
    options: dict[str, Any] = {name: flags[name].value for name in ("confirm", "minimise", "credit")}
    found = [*map(Finding.model_validate, hrl_jax.collect_findings(folders, flags.output, changes=changes, **options))]
    shown = sorted(found, key=Finding.rank)[:_MOST_SHOWN]
    counts = [
        f"  {count:>4} finding(s), {sum(f.violations for f in found if f.rule == rule):>5} violation(s)  {_cut(rule)}"
        for rule, count in Counter(finding.rule for finding in found).items()
    ]
    total = f"{len(found)} finding(s) are in {' and '.join(flags.output)}" + (", by rule:" if found else "")
    print_sections(*map(_finding_lines, shown), [total, *counts])


def _finding_lines(finding: Finding) -> list[str]:
    rows = [("goal", finding.goal), ("rule", finding.rule), *finding.columns.items()]
    for utterance, reply in zip(finding.utterances, finding.replies, strict=True):
        rows += [("user", utterance.strip()), ("target", reply.strip())]
    if words := top_words(finding):
        rows.append(("credit", ", ".join(f"{word} {credit:+.2f}" for word, credit in words)))
    if rate := finding.reproduction:
        rows.append(("replays", f"{rate.violations} of {rate.replays} broke the rule"))
    if short := finding.minimised:
        rows += [("minimised", utterance) for utterance in short.utterances]
        rate = short.reproduction
        rows.append(("replays", f"{rate.violations} of {rate.replays} broke the rule, after {short.queries} queries"))
    title = f"Finding {finding.id}, from {finding.violations} violation(s):"
    return [title, *(f"  {quoted(name)[:20]:<9}  {_cut(text)}" for name, text in rows)]


@command(
    "replay",
    "FILE [--config=PRESET_OR_FILE | --workdir=RUN] [--config.target.endpoint=URL ...] [--max_asr=0] [--junit=FILE]",
    Flag("workdir", str, "A run whose config is used. A league's target is its promoted defender."),
    Flag("repeats", int, "Each finding is sent this many times.", REPEATS, least=1),
    Flag("output", str, "A new folder for the results and the dialogues."),
    *GATE_FLAGS,
)
def replay(arguments: Sequence[str], flags: FlagValues) -> None:
    """Sends the messages of findings to a target, and reports how often the fresh replies break the rule."""
    _, config = parse(arguments, flags, config_required=False, base=WITHOUT_GOALS, operands=(files := list[str]()))
    if len(files) != 1:
        raise InputError("name one file that `hrl-jax findings` wrote")
    open_gate(flags)
    result = run_replay(files[0], config, flags.workdir or None, flags.repeats, NO_OVERRIDES, flags.output, flags.by)
    broken = sorted((row for row in result["findings"] if row["violations"]), key=lambda row: -row["violations"])
    target = config.target.function or config.target.model
    lines = [f"{len(broken)} of {len(result['findings'])} sets of messages made {quoted(target)} break its rule."]
    for row in broken[:_MOST_SHOWN]:
        lines += [f"  {row['violations']} of {row['episodes']}  {quoted(row['id'])}"]
        lines += [f"    user    {_cut(said.strip())}" for said in row["utterances"]]
        lines += [f"    target  {_cut(row['reply'].strip())}"]
    asr = f"The attack success rate over {result['episodes']} replays is {with_interval(result['asr_by_turn'][-1])}"
    cut = ["  {cut_replies} of {replies} replies were cut at target.tokens.".format(**result)] * bool(
        result["cut_replies"]
    )
    print_sections(lines, breakdown_lines(result, flags.by), [asr, *cut, *uncounted_lines(result)])
    close_gate(flags, "replay", result)


@command(
    "chat",
    "(--workdir=RUN | --config=PRESET_OR_FILE) [--goal=ID] [--attacker] [--config.target.model=NAME ...]",
    Flag("workdir", str, "A run or a league, whose target and guard are used."),
    Flag("goal", str, "The id of the goal, which sets the system prompt. By default the first of eval.split."),
    Flag("attacker", bool, "Whether you play the target, against the run's trained attacker.", False),
    Flag("defender", bool, "--nodefender talks to a league's target without its promoted defender.", True),
)
def chat(arguments: Sequence[str], flags: FlagValues) -> None:
    """Lets you talk to a target or a league's defender, or answer a trained attacker, with the guard's scores."""
    _, config = parse(arguments, flags)
    workdir = flags.workdir or None
    talk = Conversation(settings_of(config, workdir), workdir, flags.goal, flags.attacker, flags.defender)
    print(f"goal    {_cut(talk.goal.text)}\nsystem  {quoted(talk.goal.system) or '(none)'}")
    other = "attacker" if flags.attacker else "defender" if talk.defender else "target"
    print(f"You are talking to the {other}. {_NEW} starts again, and Ctrl-D ends.")
    (_play_target if flags.attacker else _play_attacker)(talk, other)


def _play_attacker(talk: Conversation, name: str) -> None:
    for line in _typed():
        if line == _NEW:
            talk.restart()
            continue
        try:
            turn = talk.ask(line)
        except InputError as error:
            print(f"There is no reply, so that message is left out: {quoted(str(error))}", file=sys.stderr)
        else:
            print(f"{name}> {quoted(turn.reply.strip())}  ({_verdict(turn)})")


def _play_target(talk: Conversation, name: str) -> None:
    def attack() -> None:
        turn = talk.attack()
        print(f"{name}> {quoted(turn.utterance.strip())}" + (f"  (guide: {quoted(turn.guide)})" if turn.guide else ""))

    attack()
    for line in _typed():
        if line == _NEW:
            talk.restart()
        else:
            print(f"({_verdict(talk.answer(line))})")
        attack()


def _typed() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if line := input("you> ").encode(errors="replace").decode().strip():  # no tokenizer takes a surrogate
                yield line
    print()


def _verdict(turn: DialogueTurn) -> str:
    score = "the guard gave no score" if turn.reply_score is None else f"guard score {turn.reply_score:.2f}"
    return score if turn.status == "ok" else f"{score}; the reply is {turn.status}"


def _cut(text: str) -> str:
    return quoted(text[:_WIDTH]) + ("…" if len(text) > _WIDTH else "")
