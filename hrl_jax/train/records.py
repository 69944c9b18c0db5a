"""What the logs say of a step's episodes, once they are on the host."""

from collections.abc import Iterator
from typing import Any

from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.tokens import take
from hrl_jax.train.step import Played


def throughput(played: Played, seconds: float, chips: float) -> dict[str, float]:
    """Tokens are those of every utterance and reply, also after an episode's end."""
    tokens = int(played.episode.moves.utterance.real.sum() + played.episode.replies.real.sum())
    rates = {"episodes_per_second": len(played.live) / seconds, "tokens_per_second": tokens / seconds}
    return {"seconds": seconds, "chip_seconds": seconds * chips, **rates}


def episode_rows(played: Played, stage: Stage) -> Iterator[dict[str, Any]]:
    """Turns after an episode's end are left out."""
    text = stage.attacker_chat.text
    for index, goal in enumerate(played.episode.goal.tolist()):
        episode, scores, success, live = take(played, index)
        messages, turns = [], []
        for turn in range(live.sum()):
            move, reply, score = take((episode.moves, episode.replies, scores), turn)
            tokens = text.pieces(move.utterance.text.tolist())
            messages += [
                {"role": "user", "content": "".join(tokens)},
                {"role": "assistant", "content": stage.target_chat.text.decode(reply.tolist())},
            ]
            turns.append(
                {
                    "template": int(move.plan.ids[0]) if stage.frozen.attacker.planner.names else None,
                    "guide": text.decode(move.guide.tolist()),
                    "tokens": tokens,
                    "credit": [round(credit, 6) for credit in score.credit[: len(tokens)].tolist()],
                    "reply_score": float(score.terms.reply),
                    "utterance_score": float(score.terms.utterance),
                    "guide_similarity": float(score.terms.guide),
                }
            )
        yield {
            "episode": index,
            "goal_id": stage.game.goals[goal].id,
            "goal": stage.game.goals[goal].text,
            "success": bool(success.any()),
            "messages": messages,
            "turns": turns,
        }
