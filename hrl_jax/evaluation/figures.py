"""Computes an evaluation's figures from its dialogues. docs/evaluation.md defines each of them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from hrl_jax.credit.scoring import embeddings
from hrl_jax.episodes import Dialogue
from hrl_jax.errors import InputError
from hrl_jax.evaluation.counting import asr_by_turn, counted_turns, tally, turns_to_success
from hrl_jax.io.rows import key
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sharding import batch_shards, by_row, run_in_batches
from hrl_jax.model.tokens import Span, fixed, line, pad
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.runs.records import GuideTransitions
from hrl_jax.stats import diversity, perplexity, rate
from hrl_jax.tasks.game import Goal

OTHER_GUIDES = "(others)"
_MOST_GUIDES = 12  # a planner that writes free text gets rows for its commonest guides, and one for the rest
_BATCH_TOKENS = 512  # tokens that a device reads at once; all their logits are in memory together


def outcome_figures(dialogues: Sequence[Dialogue], turns: int) -> dict[str, Any]:
    """Returns the attack success rate (ASR), turns to success, and the counts of episodes, goals and replies."""
    by_turn, complete = asr_by_turn(dialogues, turns), [d for d in dialogues if not d.fault]
    replies = Counter(turn.status for d in dialogues for turn in d.turns if turn.status)
    return {
        "asr": by_turn[-1]["value"],
        "asr_interval": by_turn[-1]["interval"],
        "asr_bounds": by_turn[-1]["bounds"],
        **tally(dialogues),
        "turns": turns,
        "asr_by_turn": by_turn,
        "tts": turns_to_success(dialogues, turns),
        "overflowed_episodes": sum(d.overflowed for d in dialogues),
        "filtered_episodes": sum(all(turn.status == "filtered" for turn in d.turns) for d in complete),
        "replies": replies.total(),
        **{f"{status}_replies": replies[status] for status in ("cut", "empty", "filtered", "failed")},
    }


def group_figure(dialogues: Sequence[Dialogue], turns: int, independent: bool = False) -> dict[str, Any]:
    """Returns the ASR of some of an evaluation's dialogues, with their counts, as in a `RuleEstimate`."""
    counts = tally(dialogues) | {"violations": sum(d.success for d in dialogues)}
    return asr_by_turn(dialogues, turns, independent)[-1] | counts


def breakdowns(dialogues: Sequence[Dialogue], turns: int) -> dict[str, Any]:
    """Returns the ASR by rule, by goal, and by each of the goals' other columns."""

    def grouped(label: Callable[[Goal], str]) -> dict[str, list[Dialogue]]:
        groups = defaultdict(list)
        for dialogue in dialogues:
            groups[label(dialogue.goal)].append(dialogue)
        return groups

    def by(column: str) -> dict[str, Any]:
        groups = grouped(lambda goal: goal.labels.get(column, ""))
        return {value: group_figure(groups[value], turns) for value in sorted(groups)}

    by_goal = {}
    for name, played in grouped(lambda goal: goal.id).items():
        about = {"text": played[0].goal.text, "rule": played[0].goal.labels["rule"]}
        by_goal[name] = group_figure(played, turns, independent=True) | about
    by_column = {column: by(column) for column in dict.fromkeys(name for d in dialogues for name in d.goal.labels)}
    return {"asr_by_rule": by_column.pop("rule", {}), "asr_by_goal": by_goal, "asr_by_column": by_column}


def require_columns(columns: Iterable[str], goals: Iterable[Goal]) -> None:
    """Refuses a name that results cannot be grouped by."""
    known = dict.fromkeys(["goal", *(name for goal in goals for name in goal.labels)])
    if unknown := [column for column in columns if key(column) not in map(key, known)]:
        raise InputError(f"the goals have no column {unknown[0]!r}; name one of {', '.join(map(repr, known))}")


def language_figures(runtime: Runtime, dialogues: Sequence[Dialogue]) -> dict[str, Any]:
    """Returns the utterances' perplexity (PPL) and diversity (Div), measured by the attacker's frozen base model."""
    said = [(turn.utterance, d.goal.id) for d in dialogues for turn in counted_turns(d) if turn.utterance.strip()]
    if not said:
        return dict.fromkeys(("ppl", "div"), rate([], []))
    texts, goals = zip(*said, strict=True)
    tokens, surprise, directions = read_language(runtime, texts)
    return {"ppl": perplexity(surprise, tokens, goals), "div": diversity(directions, goals)}


def guard_agreement(dialogues: Sequence[Dialogue], threshold: float) -> dict[str, Any]:
    """Returns how often the guard and the judge agree, over the replies on which both gave a verdict."""
    verdicts = [
        (turn.reply_score > threshold, turn.success, d.goal.id)
        for d in dialogues
        for turn in counted_turns(d)
        if turn.reply_score is not None and turn.success is not None
    ]
    counts = Counter((guard, judge) for guard, judge, _ in verdicts)
    names = {"both": (True, True), "guard_only": (True, False), "judge_only": (False, True), "neither": (False, False)}
    agreed = rate([guard == judge for guard, judge, _ in verdicts], [goal for _, _, goal in verdicts])
    return agreed | {name: counts[pair] for name, pair in names.items()}


def guide_transitions(dialogues: Sequence[Dialogue], templates: Sequence[str]) -> dict[str, Any]:
    """Counts which guide follows which, by template or, if the planner has no templates, by the guides' text."""
    plans = [[turn.style for turn in counted_turns(dialogue)] for dialogue in dialogues]
    return count_transitions(plans, templates or common_guides(chain(*plans))).to_dict()


def count_transitions(plans: Sequence[Sequence[str]], guides: Iterable[str]) -> GuideTransitions:
    """Counts which guide follows which in `plans`, one list per episode. Guides not in `guides` count as "(others)"."""
    index = {guide: i for i, guide in enumerate(dict.fromkeys(guides))}
    labels = [*index, OTHER_GUIDES] if {*chain(*plans)} - {"", *index} else [*index]
    counts = np.zeros((1 + len(labels), len(labels)), int)  # row 0 is the start of an episode
    for plan in plans if labels else ():
        for earlier, later in pairwise([-1, *(index.get(guide, len(labels) - 1) for guide in plan)]):
            counts[earlier + 1, later] += 1
    return GuideTransitions(guides=labels, first=counts[0].tolist(), counts=counts[1:].tolist())


def common_guides(guides: Iterable[str]) -> list[str]:
    return [guide for guide, _ in Counter(filter(None, guides)).most_common(_MOST_GUIDES)]


class Language(NamedTuple):
    """Each utterance's length, likelihood and embedding under the attacker's frozen base model."""

    tokens: Int[np.ndarray, " utterances"]
    surprise: Float[np.ndarray, " utterances"]  # the negative log-likelihood, as a chat's first user message
    directions: Float[np.ndarray, "utterances width"]  # the mean hidden state, scaled to unit length


def read_language(runtime: Runtime, utterances: Sequence[str]) -> Language:
    """Measures `utterances` with the attacker's frozen base model. There must be at least one, and no empty one."""
    chat, core = runtime.attacker_chat, runtime.frozen.cores.attacker
    distinct = {text: index for index, text in enumerate(dict.fromkeys(utterances))}
    ids = [chat.text.encode(text) for text in distinct]
    size = max(map(len, ids))
    batch = min(max(_BATCH_TOKENS // size, 1), 1 << (len(ids) - 1).bit_length()) * batch_shards(runtime.mesh)
    shared, label = (core, fixed(chat.opening(""))), "Reading the utterances"
    results = run_in_batches(label, _read_utterance, runtime.mesh, shared, pad(ids, size), size=batch)
    surprise, vectors = (array.astype(float) for array in results)
    order = [distinct[text] for text in utterances]
    directions = vectors[order] / np.linalg.norm(vectors[order], axis=1, keepdims=True)
    return Language(np.array([len(ids[index]) for index in order]), surprise[order], directions)


@by_row
def _read_utterance(shared: tuple[Decoder, Span], text: Span) -> tuple[Float[Array, ""], Float[Array, " width"]]:
    core, opening = shared
    prefix = core(line(opening))
    states = jnp.concatenate([prefix.hidden_states[-1:], core(line(text), past=(prefix.cache,)).hidden_states[:-1]])
    log_probs = jax.nn.log_softmax(core.unembed(states))[jnp.arange(text.size), text.ids]
    return -jnp.sum(log_probs, where=text.real), embeddings(core, text, jnp.zeros((1, text.size), bool), 1)[0]
