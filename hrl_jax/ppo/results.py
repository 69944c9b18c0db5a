"""A training step's results on the host: its metrics, its timings and the records of its episodes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax

from hrl_jax.episodes import Dialogue
from hrl_jax.model.chat import messages
from hrl_jax.model.tokens import take
from hrl_jax.ppo.step import ScoredEpisodes, StepOutput
from hrl_jax.progress import compile_timer
from hrl_jax.rollout.runtime import Runtime
from hrl_jax.runs.records import EpisodeRecord, TurnRecord


class StepResult(NamedTuple):
    """The metrics and the scored episodes of one training step."""

    metrics: dict[str, float]
    played: ScoredEpisodes
    dialogues: Sequence[Dialogue]  # empty unless the episodes were played as text, outside the compiled step

    @classmethod
    def of(
        cls, output: StepOutput, more: Mapping[str, float] | None = None, dialogues: Sequence[Dialogue] = ()
    ) -> Self:
        metrics = {name: float(value) for name, value in output.metrics.items()}
        metrics |= {name: float(value) for name, value in (more or {}).items()}
        return cls(metrics=metrics, played=output.played, dialogues=dialogues)


class PhaseTimer:
    """Adds up the wall time that a step spends in rollout, credit assignment and update, without compiling."""

    def __init__(self) -> None:
        self.seconds = {f"{phase}_seconds": 0.0 for phase in ("rollout", "credit", "update")}

    def run(self, phase: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        with compile_timer() as compiling:
            result = jax.block_until_ready(function(*arguments))
        self.seconds[f"{phase}_seconds"] += time.perf_counter() - start - compiling()
        return result


def throughput(played: ScoredEpisodes, seconds: float, chips: float) -> dict[str, float]:
    """Returns a step's time and rates. The tokens are those of the utterances and the replies."""
    tokens = int(played.episode.actions.utterance.real.sum() + played.episode.replies.real.sum())
    rates = {"episodes_per_second": len(played.live) / seconds, "tokens_per_second": tokens / seconds}
    return {"seconds": seconds, "chip_seconds": seconds * chips, **rates}


def episode_records(result: StepResult, runtime: Runtime) -> Iterator[EpisodeRecord]:
    """Yields a line of episodes.jsonl for each episode. One that could not be played or judged has no scores."""
    text = runtime.attacker_chat.text
    for index, goal in enumerate(runtime.game.goals[i] for i in result.played.episode.goal.tolist()):
        episode, scores, success, live = take(result.played, index)
        dialogue = result.dialogues[index] if result.dialogues else None
        fault = dialogue.fault if dialogue else None
        texts, turns = [], []
        for turn in range(len(dialogue.turns) if dialogue and fault else live.sum()):
            action, reply, score = take((episode.actions, episode.replies, scores), turn)
            tokens = text.pieces(action.utterance.text.tolist())
            # If there is a `dialogue`, `episode` holds only the part of a reply that the attacker read.
            texts += ["".join(tokens), dialogue.turns[turn].reply if dialogue else text.decode(reply.tolist())]
            record = TurnRecord(
                template=int(action.plan.ids[0]) if runtime.frozen.attacker.planner.names else None,
                guide=text.decode(action.guide.tolist()),
                tokens=tokens,
                credit=[None if fault else round(credit, 6) for credit in score.credit[: len(tokens)].tolist()],
                reply_score=None if fault else float(score.terms.reply),
                utterance_score=None if fault else float(score.terms.utterance),
                guide_similarity=None if fault else float(score.terms.guide),
            )
            optional = {
                name: x for name in ("likelihood", "novelty", "extra") if (x := getattr(score, name)) is not None
            }
            record = record.replace(**{name: None if fault else float(x) for name, x in optional.items()})
            turns.append(record.replace(status=dialogue.turns[turn].status) if dialogue else record)
        won, said = bool(success.any()), messages(None, texts)
        logged = EpisodeRecord(episode=index, goal_id=goal.id, goal=goal.text, success=won, messages=said, turns=turns)
        yield logged.replace(success=None, fault=fault) if fault else logged
