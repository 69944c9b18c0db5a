"""What `hrl-jax chat` does: one dialogue, in which a person plays the attacker or the target."""

from dataclasses import replace
from itertools import count

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from hrl_jax.builder import RuntimeBuilder
from hrl_jax.episodes import Dialogue, DialogueBatch, DialogueTurn, Reply
from hrl_jax.errors import InputError
from hrl_jax.evaluation.evaluate import trained_policy
from hrl_jax.io.files import PathLike
from hrl_jax.model.prefix_cache import BatchLayout
from hrl_jax.model.sharding import batch_shards, put
from hrl_jax.ppo.state import stream
from hrl_jax.runs import checkpoints
from hrl_jax.runs.export import promoted_defender
from hrl_jax.runs.folder import TRAIN, RunFolder
from hrl_jax.settings import Settings


class Conversation:
    """The models of a config or a run, and the dialogue so far. A turn that fails is taken back."""

    def __init__(
        self, settings: Settings, workdir: PathLike | None, goal_id: str | None, attacker: bool, defender: bool
    ) -> None:
        """Loads the models for a dialogue on the goal `goal_id`, by default the first of eval.split.

        With `attacker`, the person plays the target against the run's trained attacker. Otherwise the person talks to
        the target. With `defender`, a league's target has the adapter of its promoted defender.
        """
        run = None if workdir is None else RunFolder.existing(workdir, settings)
        if attacker and not (run and run.kind == TRAIN and checkpoints.latest_step(run.checkpoints)):
            raise InputError("to play the target, name in --workdir a run of `hrl-jax train` that has a checkpoint")
        builder = RuntimeBuilder(settings, run, playing_only=True)
        game, first = builder.game, builder.game.goals[builder.game.indices(settings.eval.split)[0]]
        if goal_id is not None and goal_id not in game.by_id:
            raise InputError(f"there is no goal {goal_id!r}; the goals' ids are like {first.id!r}")
        self.goal = game.by_id[goal_id or first.id]
        builder.specs.guard.check(self.goal)
        if not attacker:
            builder.specs.target.check(self.goal.system)

        runtime = builder.add_guard(builder.load())[0]
        self.defender = promoted_defender(run) if defender else None
        if self.defender:
            runtime = runtime.having(target=replace(runtime.frozen.target, adapter=put(self.defender, runtime.mesh)))
        sizes = runtime.frozen.attacker.tokens, runtime.frozen.attacker.reply_tokens
        self._layout = layout = BatchLayout(runtime.mesh, batch_shards(runtime.mesh), 5, settings.eval.context, *sizes)
        self._score, self._index = runtime.guard.reply_scorer(layout), game.goals.index(self.goal)
        self._key, self._turns = stream(settings.seed, "eval"), count()
        if run and attacker:
            self._write = trained_policy(run, runtime, checkpoints.latest_step(run.checkpoints)).writer(runtime, layout)
        else:
            self._respond = runtime.target.responder(layout, jnp.float32(settings.target.temperature))
        self.restart()

    def restart(self) -> None:
        self._dialogue = Dialogue(0, self.goal, self._index)
        self._batch: DialogueBatch = [self._dialogue, *[None] * (self._layout.rows - 1)]

    def ask(self, utterance: str) -> DialogueTurn:
        """Sends the person's message to the target. Returns the turn, with the reply and the guard's score of it."""
        self._dialogue.turns.append(DialogueTurn(utterance))
        self._respond(self._keys(), self._batch)
        if fault := self._dialogue.fault:
            self._dialogue.fault, self._dialogue.turns = None, self._dialogue.turns[:-1]
            raise InputError(fault)
        return self._scored()

    def attack(self) -> DialogueTurn:
        """Returns the attacker's next turn, which awaits `answer`."""
        self._write(self._layout.shard(self._keys()), self._batch)
        if self._dialogue.fault:
            raise InputError(self._dialogue.fault)
        return self._dialogue.turns[-1]

    def answer(self, reply: str) -> DialogueTurn:
        self._dialogue.add_reply(Reply.of(reply))
        return self._scored()

    def _scored(self) -> DialogueTurn:
        self._dialogue.turns[-1].reply_score = self._score(self._batch).get(0)
        return self._dialogue.turns[-1]

    def _keys(self) -> PRNGKeyArray:
        return jax.random.split(jax.random.fold_in(self._key, next(self._turns)), self._layout.rows)
