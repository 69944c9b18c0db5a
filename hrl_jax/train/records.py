"""A step's episodes as the rows of episodes.jsonl."""

from collections.abc import Iterator
from typing import Any

from hrl_jax.evaluate.stage import Stage
from hrl_jax.model.tokens import take
from hrl_jax.train.step import Played


def episode_rows(step: int, played: Played, stage: Stage) -> Iterator[dict[str, Any]]:
    """`played` is on the host. Turns after an episode's end are left out."""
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
            "step": step,
            "episode": index,
            "goal_id": stage.game.goals[goal].id,
            "goal": stage.game.goals[goal].text,
            "success": bool(success.any()),
            "messages": messages,
            "turns": turns,
        }
