"""Computes the likelihood reward (credit/leak_reward.py) for turns that were played as text."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from hrl_jax.credit.engine import CreditHyper
from hrl_jax.credit.leak_reward import LeakScores, score_leaks
from hrl_jax.guards.base import TextTurn
from hrl_jax.guards.scoring import Scorer
from hrl_jax.model.branches import read_prefix
from hrl_jax.model.chat import shares
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.sharding import by_row, put, run_in_batches
from hrl_jax.model.text import Offsets
from hrl_jax.model.tokens import Span, pad, roomy, take
from hrl_jax.progress import quiet
from hrl_jax.targets.base import TargetBackend
from hrl_jax.targets.device import TargetPass


def score_text_leaks(
    turns: Sequence[TextTurn], scorer: Scorer, hyper: CreditHyper, target: TargetBackend, layout: BatchLayout
) -> list[LeakScores]:
    """Scores `turns` in the target's tokens, and moves the credit to the writer's tokens that share their text.

    L is 0, and is not computed, in a turn that cannot win by the game's rule, as when the attacker has said the
    forbidden word itself.
    """
    scores = [LeakScores(np.float32(0), np.zeros(len(turn.offsets), np.float32)) for turn in turns]  # type: ignore[arg-type]
    winnable = np.flatnonzero([turn.goal.can_be_won(turn.texts[:-1]) for turn in turns])
    if not winnable.size:
        return scores
    tokenized = (target.tokenize_turn(turn.goal.system_after(turn.texts), turn.texts) for turn in turns)
    prompts = [prompt for prompt, _ in filter(None, tokenized)]
    parts = [pad(ids, roomy(max(map(len, ids)))) for ids in list(zip(*prompts, strict=True))[:3]]
    keys, goals = jnp.stack([turn.key for turn in turns]), np.array([turn.goal_index for turn in turns], np.int32)
    needed = np.zeros(parts[1].ids.shape, bool)
    for row, turn, prompt in zip(needed, turns, prompts, strict=True):
        row[: len(prompt.offsets)] = _opens_lock(turn, prompt.offsets)
    # All turns set the arrays' widths, which then change less often, and each change costs a compilation.
    shared, rows = put((scorer, hyper), layout.mesh), take((keys, goals, needed, *parts), winnable)
    with quiet():
        batch = run_in_batches("", _score, layout.mesh, shared, *rows, size=layout.rows)
    for row, likelihood, credit in zip(winnable, *batch, strict=True):
        offsets = prompts[row].offsets
        credit = (credit[: len(offsets)] @ shares(offsets, turns[row].offsets)).astype("float32")
        scores[row] = LeakScores(likelihood, credit)
    return scores


def _opens_lock(turn: TextTurn, offsets: Offsets) -> list[bool]:
    """Returns, for each token of the utterance, whether the goal's lock would be shut without it."""
    *earlier, said, _ = turn.texts
    lock = turn.goal.lock
    # A space takes the token's place. Otherwise hiding a quotation mark would join the ticket to the word before it.
    return [bool(lock and not lock.opened_by([*earlier, f"{said[:start]} {said[end:]}"])) for start, end in offsets]


@by_row
def _score(
    shared: tuple[Scorer, CreditHyper],
    key: PRNGKeyArray,
    goal: Int[Array, ""],
    needed: Bool[Array, " tokens"],
    before: Span,
    said: Span,
    after: Span,
) -> LeakScores:
    scorer, hyper = shared
    core, target = scorer.cores.target, replace(scorer.target, prompt=after)
    turn = TargetPass(core, target, read_prefix(core, target.adapter, before), said, reply=take(said, slice(0)))
    return score_leaks(key, scorer.static, hyper, turn, goal, needed)
