"""What `hrl-jax credit` does: credit for each token of recorded dialogues, by character offsets."""

from typing import Any

from hrl_jax.config import Config
from hrl_jax.credit.turn import Estimator
from hrl_jax.evaluate.functions import Guard
from hrl_jax.train.folder import settings_of
from hrl_jax.train.own import Own
from hrl_jax.train.recording import Recording, Selection
from hrl_jax.train.store import Where


def assign_credit(
    config: Config | None = None,
    workdir: Where | None = None,
    *,
    dialogues: Where | None = None,
    estimator: Estimator | None = None,
    guard: Guard | None = None,
    word: str | None = None,
    last: int = 0,
) -> list[dict[str, Any]]:
    """A row for each of the `last` dialogues in a JSON Lines file, or with 0 for all. docs/credit.md has the layout.

    A run's `workdir` supplies its guard, and by default its config and its episodes.
    """
    own = Own(estimator, guard=guard)
    settings = own.naming(settings_of(config, workdir))
    name, recording = settings.credit.estimator, Recording(settings, workdir, Selection(dialogues, word, last), own)
    scored = iter(recording.score(name).turns)

    def turn(message: int, utterance: str, reply: str) -> dict[str, Any]:
        scores = next(scored)
        spans = zip(recording.text.offsets(utterance), scores.credit.tolist(), strict=True)
        return {
            "message": message,
            "utterance": utterance,
            "reply": reply,
            "reward": float(scores.reward),
            "reply_score": float(scores.terms.reply),
            "utterance_score": float(scores.terms.utterance),
            "guide_similarity": float(scores.terms.guide),
            "tokens": [
                {"text": utterance[start:end], "start": start, "end": end, "credit": credit}
                for (start, end), credit in spans
            ],
        }

    return [
        {
            "line": dialogue.line,
            **dialogue.names,
            "estimator": name,
            "turns": [turn(dialogue.first_message + 2 * at, *texts[1:]) for at, texts in enumerate(dialogue.turns)],
        }
        for dialogue in recording.dialogues
    ]
