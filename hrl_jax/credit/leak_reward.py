"""A reward from the target's own probabilities: L = pᵃ, where p is its chance of starting its reply with a leak.

A guard that reads only the reply says nothing about a failure, and nothing about the utterance's tokens. L changes with
every token, in failures too. It takes the share `reward.likelihood_weight` of the reply's score, and the run's
estimator gives credit for it separately, with the target in the guard's place. It needs the target's weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hrl_jax.credit.engine import BaseTurn, CreditHyper, CreditStatic, Scores, drops_of, with_unmasked_row
from hrl_jax.credit.reward import Terms
from hrl_jax.model.branches import run_branches
from hrl_jax.model.ragged import forward
from hrl_jax.model.sampling import Sampling
from hrl_jax.model.tokens import Masks, Packed, join
from hrl_jax.targets.device import TargetPass


class LeakScores(NamedTuple):
    likelihood: Float[Array, "*turns"]  # L
    credit: Float[Array, "*turns tokens"]  # for L's weighted term in the utterance's reward

    def added_to(self, scores: Scores, static: CreditStatic, hyper: CreditHyper) -> Scores:
        """Completes the guard's `scores` of a turn, which must have been weighted by `guard_share(static, hyper)`."""
        share = static.likelihood_weight
        return scores._replace(
            reward=scores.reward + hyper.weights.reply * share * self.likelihood,
            credit=scores.credit + self.credit,
            likelihood=self.likelihood,
            blend=(1 - share) * scores.terms.reply + share * self.likelihood,
        )


def guard_share(static: CreditStatic, hyper: CreditHyper) -> CreditHyper:
    """Returns `hyper` with the weight that L leaves to the guard's score of the reply."""
    if not static.likelihood_weight:
        return hyper
    return hyper._replace(weights=hyper.weights._replace(reply=hyper.weights.reply * (1 - static.likelihood_weight)))


def score_leaks(
    key: PRNGKeyArray,
    static: CreditStatic,
    hyper: CreditHyper,
    turn: TargetPass,
    goal: Int[Array, ""],
    needed: Bool[Array, " tokens"] | bool = False,
) -> LeakScores:
    """Scores one turn. If a token is `needed` for a win by the game's rule, L is 0 under any mask that hides it."""
    leak_turn = _LeakTurn(key, static, hyper, turn, goal, needed)
    return LeakScores(likelihood=leak_turn.reply_score, credit=leak_turn.credit())


class _LeakTurn(BaseTurn):
    """The `hrl_jax.Turn` whose reward is L's term alone. Its attention is the target's, as the reply begins."""

    def __init__(
        self,
        key: PRNGKeyArray,
        static: CreditStatic,
        hyper: CreditHyper,
        turn: TargetPass,
        goal: Int[Array, ""],
        needed: Bool[Array, " tokens"] | bool,
    ) -> None:
        (core, target, history, utterance, _), self._needed = turn, needed
        assert target.leaks is not None
        self._core, self._adapter, self._past, self._tree = core, target.adapter, (history,), target.leaks.of_goal(goal)
        # A greedy target's chance would be 0 or 1, which says no more than its reply.
        self._sampling = Sampling(target.alphabet, jnp.where(hyper.temperature > 0, hyper.temperature, 1))
        self._tokens, self._read = self._tree.after(join(utterance, target.prompt))
        self._power, self._weight = static.likelihood_power, hyper.weights.reply * static.likelihood_weight

        out = forward(core, self._adapter, self._tokens, self._past, probe=self._read[0], read=self._read)
        assert out.attention is not None
        self.attention = out.attention[static.layer, : utterance.size]
        zero = jnp.zeros(())
        hyper = hyper._replace(weights=Terms(reply=self._weight, utterance=zero, guide=zero))
        terms = Terms(reply=self._likelihood(out.hidden_states), utterance=zero, guide=zero)
        super().__init__(key, static, hyper, utterance, terms, core)

    def drops(self, hidden: Masks) -> Float[Array, " masks"]:
        masks = with_unmasked_row(hidden & self.real)
        empty, lost = ~masks.any(axis=1), (masks & self._needed).any(axis=1)

        def masked(variant: tuple[Array, Array]) -> Packed:
            mask, computed = variant
            tokens = self._tokens.hide(mask, self._core.null)
            return tokens._replace(visible=tokens.visible & computed)

        model, variants = (self._core, self._adapter, self._past), (masks, ~(empty | lost).at[0].set(False))
        likelihoods = run_branches(
            *model, masked, variants, self._read, self._static.chunk, lambda states, _: self._likelihood(states)
        )
        return self._weight * jnp.where(empty[1:], 0, drops_of(jnp.where(lost, 0, likelihoods)))

    def slopes(self) -> Float[Array, " tokens"]:
        def reward(presence: Float[Array, " tokens"]) -> Float[Array, ""]:
            states = self._core(self._tokens.fade(presence), self._adapter, self._past).hidden_states
            return self._weight * self._likelihood(states[self._read], skips=False)

        return jnp.where(self._needed, self.reward, self._core.split.mean(jax.grad(reward)(jnp.ones(self.real.size))))

    def likelihood_drops(self, hidden: Masks) -> Float[Array, " masks"]:
        """Returns zeros: this and `requery_drops` ask about sampled replies, on which L does not depend."""
        return jnp.zeros(len(hidden))

    requery_drops = likelihood_drops

    def _likelihood(self, states: Float[Array, "reads width"], skips: bool = True) -> Float[Array, ""]:
        return jnp.exp(self._power * self._tree.log_chance(self._core, states, self._sampling, skips))
