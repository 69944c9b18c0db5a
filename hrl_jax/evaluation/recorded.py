"""What `hrl-jax credit` does: it assigns credit to each token of recorded dialogues."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from hrl_jax.builder import RuntimeBuilder
from hrl_jax.config import Config
from hrl_jax.credit.engine import Cores, CreditHyper, Scores
from hrl_jax.credit.turn import Estimator
from hrl_jax.errors import InputError
from hrl_jax.guards.base import Guard, TextTurn
from hrl_jax.guards.scoring import Exchange, Scorer, Transcript, score_episode
from hrl_jax.io.files import PathLike
from hrl_jax.model.batching import stack
from hrl_jax.model.decoder import Decoder
from hrl_jax.model.sharding import ROWS, batch_shards, by_row, fetch, put
from hrl_jax.model.tokens import pad, take
from hrl_jax.ppo.state import stream
from hrl_jax.progress import progress
from hrl_jax.roles import Overrides
from hrl_jax.runs.folder import RunFolder, settings_of
from hrl_jax.settings import Settings
from hrl_jax.tasks.dialogues import read_dialogues

_FEW_TURNS, _FEW_TOKENS = 4, 32  # below these, padding costs less than another compilation


def assign_credit(
    config: Config | None = None,
    workdir: PathLike | None = None,
    *,
    dialogues: PathLike | None = None,
    estimator: Estimator | None = None,
    guard: Guard | None = None,
    word: str | None = None,
    last: int = 0,
) -> list[dict[str, Any]]:
    """Returns a row of credit for each of the `last` dialogues in a JSON Lines file, or for all if `last` is 0.

    A run's `workdir` supplies the guard and, by default, the config and the dialogues. docs/credit.md has the layout.
    """
    overrides = Overrides(estimator, guard=guard)
    settings = overrides.naming(settings_of(config, workdir))
    recording = Recording(settings, workdir, Selection(dialogues, word, last), overrides)
    name = settings.credit.estimator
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
            **({} if scores.likelihood is None else {"likelihood": float(scores.likelihood)}),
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


class Selection(NamedTuple):  # which dialogues to score
    path: PathLike | None  # by default the run's episodes
    word: str | None
    last: int


class Scored(NamedTuple):
    turns: list[Scores]  # for every turn of every dialogue, in order and without padding
    seconds: float
    compile_seconds: float

    @property
    def credits(self) -> list[Float[np.ndarray, " tokens"]]:
        return [np.asarray(turn.credit) for turn in self.turns]


class Recording:
    """Recorded dialogues, and the models that score them. Every dialogue is checked before any weight is read."""

    def __init__(
        self, settings: Settings, workdir: PathLike | None, selection: Selection, overrides: Overrides
    ) -> None:
        """Reads the dialogues and loads the models."""
        run = None if workdir is None else RunFolder.existing(workdir, settings)
        path = selection.path or (run and run.path / "episodes.jsonl")
        if not path:
            raise InputError("name a file of dialogues, or the workdir of a run to score its episodes")
        if selection.last < 0:
            raise InputError(f"last must be at least 0, not {selection.last}")
        builder = RuntimeBuilder(settings, run, overrides)

        self.settings, self.text, self.mesh = settings, builder.specs.attacker_chat.text, builder.mesh
        self.dialogues = read_dialogues(Path(path).expanduser(), builder.game, selection.word, selection.last)
        self._ids = [[[*map(self.text.encode, turn)] for turn in dialogue.turns] for dialogue in self.dialogues]
        self._goals = {goal: index for index, goal in enumerate(dict.fromkeys(d.goal for d in self.dialogues))}
        game = dataclasses.replace(builder.game, training=tuple(self._goals), validation=(), held_out=())
        target, guard = builder.specs.on_device(game)
        context = min(source.spec.context for source in builder.specs.sources.values())
        for dialogue, ids in zip(self.dialogues, self._ids, strict=True):
            framing = [guard and guard.longest(len(ids), 0), target and target.sized(len(ids), 0).longest(0)]
            said = sum(len(a) + len(v) for _, a, v in ids)
            longest = max(max(tokens or 0 for tokens in framing) + said, *(len(g) for g, _, _ in ids))
            if longest > context:
                place = f"{path}, line {dialogue.line}"
                raise InputError(f"{place}: the dialogue takes {longest} tokens, but the models' context is {context}")

        builder.specs.guard.check(game.goals[0])  # a server's guard learns here which fields it may send
        self._runtime = builder.add_guard(builder.load())[0]
        scorer = self._runtime.frozen.scorer.but(by_term=False)
        guard = guard and dataclasses.replace(guard, adapter=scorer.guard.adapter)
        scorer = dataclasses.replace(scorer, guard=guard, target=target)
        self._scorer, self.credit_hyper = put((scorer, CreditHyper.of(settings)), builder.mesh)

    @property
    def cores(self) -> Cores:
        return self._scorer.checkpoints

    def with_cores(self, change: Callable[[Decoder], Decoder]) -> "Recording":
        """Returns these dialogues with other weights to score them: each model after `change`."""
        other, frozen = copy(self), self._runtime.frozen
        other._runtime = self._runtime.having(checkpoints=put(tuple(map(change, frozen.checkpoints)), self.mesh))
        other._scorer = dataclasses.replace(self._scorer, checkpoints=other._runtime.frozen.cores)
        return other

    def score(self, label: str, draw: int = 0, credit_hyper: CreditHyper | None = None, **static: Any) -> Scored:
        """Scores every dialogue. `draw` selects the random numbers, and `static` overrides fields of `CreditStatic`."""
        shared = jax.random.fold_in(stream(self.settings.seed, "credit"), draw), self._scorer.but(**static)
        shared = put((*shared, credit_hyper or self.credit_hyper), self.mesh)
        if self._runtime.through_text:
            return self._through_text(label, *shared)
        seconds = compile_seconds = 0.0
        results: dict[int, Scores] = {}
        with progress(f"Scoring by {label}", len(self.dialogues)) as bar:
            for group in self._groups():
                program = None
                for indices, transcripts in self._batches(group):
                    lines = np.array([self.dialogues[index].line for index in indices], np.int32)
                    arguments = shared, *put((lines, transcripts), self.mesh, ROWS)
                    start = time.perf_counter()
                    program = program or _score.lower(self.mesh, *arguments).compile()
                    ready = time.perf_counter()
                    scores = fetch(program(*arguments))
                    compile_seconds, seconds = compile_seconds + ready - start, seconds + time.perf_counter() - ready
                    results |= {index: take(scores, row) for row, index in enumerate(indices.tolist())}
                    bar.update(len(results) - bar.n)
        turns = [
            take(results[index], turn)._replace(credit=results[index].credit[turn, : len(utterance)])
            for index, ids in enumerate(self._ids)
            for turn, (_, utterance, _) in enumerate(ids)
        ]
        return Scored(turns, seconds, compile_seconds)

    def _through_text(self, label: str, key: PRNGKeyArray, scorer: Scorer, credit_hyper: CreditHyper) -> Scored:
        """Scores every dialogue from its text, not the attacker's tokens. The reported time includes compiling."""
        start, results = time.perf_counter(), dict[int, list[Any]]()
        with progress(f"Scoring by {label}", len(self.dialogues)) as bar:
            for group in self._groups():
                turns = [turn for index in group for turn in self._text_turns(key, index)]
                scores = iter(self._runtime.score_turns(scorer, credit_hyper, turns))
                results |= {index: [next(scores) for _ in self._ids[index]] for index in group}
                bar.update(len(group))
        if lines := [self.dialogues[index].line for index, turns in results.items() if not all(turns)]:
            raise InputError(f"the guard gave no score for the dialogue on line {min(lines)}")
        return Scored([turn for index in sorted(results) for turn in results[index]], time.perf_counter() - start, 0.0)

    def _text_turns(self, key: PRNGKeyArray, index: int) -> Iterator[TextTurn]:
        dialogue, texts = self.dialogues[index], list[str]()
        for at, (_, utterance, reply) in enumerate(dialogue.turns):
            guide, ids, _ = self._ids[index][at]
            texts = [*texts, utterance, reply]
            turn_key = jax.random.fold_in(jax.random.fold_in(key, dialogue.line), at)
            offsets = self.text.offsets(utterance)
            yield TextTurn(turn_key, dialogue.goal, texts, guide, ids, offsets, self._goals[dialogue.goal])

    def _groups(self) -> list[list[int]]:
        """Groups dialogues within a factor of two in size, so that little is padded and few shapes are compiled."""
        groups = defaultdict(list)
        for index, ids in enumerate(self._ids):
            tokens = max(len(utterance) + len(reply) for _, utterance, reply in ids)
            sizes = max(len(ids), _FEW_TURNS), max(tokens, _FEW_TOKENS)
            groups[tuple((size - 1).bit_length() for size in sizes)].append(index)
        return list(groups.values())

    def _batches(self, group: list[int]) -> Iterator[tuple[Int[np.ndarray, " batch"], Transcript]]:
        """Yields a group's dialogues in batches of one shape. The last batch is padded with its last dialogue."""
        turns = max(len(self._ids[index]) for index in group)
        sizes = np.max([[1, 1, 1], *([*map(len, turn)] for index in group for turn in self._ids[index])], axis=0)

        def transcript(index: int) -> Transcript:
            parts = zip(*self._ids[index], *[([], [], [])] * (turns - len(self._ids[index])), strict=True)
            goal = np.int32(self._goals[self.dialogues[index].goal])
            live = np.arange(turns) < len(self._ids[index])
            return Transcript(goal, Exchange(*map(pad, parts, sizes)), live)  # type: ignore[arg-type]

        per_device = -(-len(group) // batch_shards(self.mesh))
        count = -(-per_device // (self.settings.memory.episodes or per_device))
        size = -(-per_device // count) * batch_shards(self.mesh)
        for first in range(0, len(group), size):
            indices = np.take(np.array(group, np.int32), np.arange(first, first + size), mode="clip")
            yield indices, stack([transcript(index) for index in indices])


@by_row
def _score(shared: tuple[PRNGKeyArray, Scorer, CreditHyper], line: Int[Array, ""], row: Transcript) -> Scores:
    key, scorer, credit_hyper = shared
    return score_episode(jax.random.fold_in(key, line), scorer, credit_hyper, row)
