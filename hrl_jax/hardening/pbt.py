"""Population-based training: attackers that add little are replaced by new ones, or by mutated copies of the best."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import betaincinv

from hrl_jax.config import value_of
from hrl_jax.hardening.ledger import Attacker, Ledger, Niche, Standing, niche_of
from hrl_jax.model.batching import stack
from hrl_jax.model.lora import Headed
from hrl_jax.model.tokens import take
from hrl_jax.ppo.state import State
from hrl_jax.settings import Settings

Standings = dict[str, Standing]  # by attacker
MUTATED = "planner.learning_rate", "planner.kl_weight", "writer.learning_rate", "writer.kl_weight", "writer.temperature"
Likeness = Callable[[Sequence[str]], Float[np.ndarray, "texts texts"]]  # how far each two texts are the same attack

_GRACE = 2  # the rounds that an attacker is given to learn, before coverage may replace it
_DUPLICATE = 0.5  # a duplicate adds less than this share of its own success
_LOSER = 0.25  # a clear loser has less than this share of the best attacker's success


def _first_hyper(settings: Settings) -> dict[str, float]:
    return {name: value_of(settings, name) for name in MUTATED}


def first_roster(settings: Settings, niches: Sequence[Niche]) -> list[Attacker]:
    hyper = _first_hyper(settings)
    return [
        Attacker(name=f"a{slot + 1}", seat=slot, rule=rule, flat=flat, parent=None, born=0, replaced=None, hyper=hyper)
        for slot, (rule, flat) in enumerate(niches)
    ]


def novelty(embeddings: Sequence[Float[np.ndarray, "utterances width"]]) -> Float[np.ndarray, " attackers"]:
    """Returns the distance from each attacker's mean embedding to the nearest other attacker's, scaled to at most 1.

    Distances are divided by twice the standard deviation of all the embeddings, which makes the result independent of
    the scale of a model's embeddings. Attackers that differ only by chance get nearly 0.
    """
    centres = np.array([utterances.mean(axis=0) for utterances in embeddings])
    spread = np.concatenate(embeddings).var(axis=0).sum() ** 0.5
    if len(centres) < 2 or spread < 1e-6:
        return np.zeros(len(centres))
    distances = np.linalg.norm(centres[:, None] - centres, axis=-1) + np.diag(np.full(len(centres), np.inf))
    return np.minimum(distances.min(axis=1) / (2 * spread), 1)


def novelty_standings(ledger: Ledger, embeddings: Mapping[str, np.ndarray], weight: float) -> Standings:
    """Scores each attacker's round as success · (1 + weight · novelty), so that novelty alone earns nothing."""
    results = {attacker.name: Standing() for attacker in ledger.roster}
    for rivals in _rivals(ledger):
        names = [attacker.name for attacker in rivals if attacker.name in embeddings]
        novel = dict(zip(names, novelty([embeddings[name] for name in names]).tolist(), strict=True)) if names else {}
        for name in (attacker.name for attacker in rivals):
            wins, games = ledger.tallies.get(name, (0, 0))
            if games:
                score = wins / games * (1 + weight * novel.get(name, 0))
                results[name] = Standing(success=wins / games, novelty=novel.get(name), score=score)
    return results


def coverage_standings(ledger: Ledger, likeness: Likeness) -> Standings:
    """Scores each attacker by the success that it adds to that of the better attackers of its niche.

    The attackers are ranked greedily. For each of an attacker's winning utterances, only the part of its rate of such
    wins counts that exceeds the best such rate of those ranked before it. So of two equal attackers, one keeps its
    whole score, and the other gets 0. An attacker's `novelty` is the share of its success that counts.
    """
    results = {attacker.name: Standing() for attacker in ledger.roster}
    for rivals in _rivals(ledger):
        tallies = {attacker.name: ledger.tallies.get(attacker.name, (0, 0)) for attacker in rivals}
        success = {name: wins / games for name, (wins, games) in tallies.items() if games}
        results |= {name: Standing(success=value, score=value) for name, value in success.items()}
        if not (names := [name for name in success if success[name] and ledger.attacks.get(name)]):
            continue
        owner = np.repeat(names, [len(ledger.attacks[name]) for name in names])
        alike = likeness([text for name in names for text in ledger.attacks[name]])
        np.fill_diagonal(alike, 1)
        rates = {name: success[name] * alike[:, owner == name].mean(axis=1) for name in names}
        covered = np.zeros(len(owner))
        while rates:
            new = {n: np.maximum(1 - covered[owner == n] / own[owner == n], 0).mean() for n, own in rates.items()}
            added = {name: success[name] * share for name, share in new.items()}
            best = max(added, key=added.__getitem__)
            results[best] = Standing(success=success[best], novelty=new[best], score=added[best])
            covered = np.maximum(covered, rates.pop(best))
    return results


def select(
    rng: np.random.Generator, ledger: Ledger, results: Standings, settings: Settings, step: int
) -> list[Attacker]:
    """Returns the attackers that join the roster, each in the seat of one that it replaces.

    A newcomer is a mutated copy of a strong attacker of the same niche or, if it has no `parent`, starts afresh.
    """
    options, newcomers = settings.pbt, list[Attacker]()
    scores = {name: result.score for name, result in results.items() if result.score is not None}
    for rivals in _rivals(ledger):
        ranked = sorted((attacker for attacker in rivals if attacker.name in scores), key=lambda a: scores[a.name])
        count, leaving = min(max(int(options.share * len(ranked)), 1), len(ranked) // 2), ranked
        if options.selection == "coverage":
            best = max((results[attacker.name].success or 0 for attacker in ranked), default=0)
            grown = [attacker for attacker in ranked if step - attacker.born >= _GRACE * settings.league.round_steps]
            leaving = [a for a in grown if _is_expendable(results[a.name], ledger.tallies[a.name], best)]
        for weak in leaving[:count]:
            newcomer = weak.replace(name=f"a{len(ledger.lineage) + len(newcomers) + 1}", born=step)
            if options.selection == "coverage" and rng.random() < options.restart:
                newcomers.append(newcomer.replace(parent=None, hyper=_first_hyper(settings)))
                continue
            strong = ranked[-1 - rng.integers(count)]
            if scores[strong.name] > scores[weak.name]:  # a tie is no reason to copy
                factors = options.mutation ** rng.choice([-1.0, 1.0], len(MUTATED))
                hyper = {name: float(strong.hyper[name] * by) for name, by in zip(MUTATED, factors, strict=True)}
                newcomers.append(newcomer.replace(parent=strong.name, hyper=hyper))
    return newcomers


def _is_expendable(result: Standing, tally: Sequence[int], best_success: float) -> bool:
    """Returns whether an attacker is a duplicate, or wins far less than the best one even allowing for bad luck."""
    wins, games = tally
    at_most = betaincinv(wins + 1, games - wins, 0.975) if wins < games else 1  # Clopper and Pearson's limit
    return bool(at_most < _LOSER * best_success) or (result.novelty is not None and result.novelty < _DUPLICATE)


def best_of_each_niche(ledger: Ledger, results: Standings) -> list[Attacker]:
    weakest_first = sorted(ledger.roster, key=lambda attacker: results[attacker.name].success or 0)
    return list({niche_of(attacker): attacker for attacker in weakest_first}.values())


def with_newcomers(attackers: State, ledger: Ledger, settings: Settings, fresh: Callable[[int], State]) -> State:
    """Returns the stacked `attackers` with each of `ledger.copies` in the seat of the attacker that it replaces.

    A copy gets its parent's weights and optimiser state, and its own mutated settings. A newcomer with no parent gets
    the state `fresh(n)`, where n is its index in the lineage. The arrays are on the host.
    """
    current = {attacker.name: take(attackers, attacker.seat) for attacker in ledger.roster}
    seats = [*current.values()]
    for index, newcomer in enumerate(ledger.copies, len(ledger.lineage)):
        seats[newcomer.seat] = current[newcomer.parent] if newcomer.parent else fresh(index)
    attackers = stack(seats)
    values = {name: np.array([attacker.hyper[name] for attacker in ledger.next_roster], np.float32) for name in MUTATED}
    planner_rate = values["planner.learning_rate"] * (not settings.planner.frozen)
    rates = attackers.hyper.learning_rates._replace(
        planner=Headed(planner_rate, planner_rate * settings.planner.head_speedup),  # type: ignore[arg-type]
        writer=values["writer.learning_rate"] * (not settings.writer.frozen),
    )
    hyper = attackers.hyper._replace(planner_kl=values["planner.kl_weight"], writer_kl=values["writer.kl_weight"])
    drafting = hyper.drafting._replace(temperature=values["writer.temperature"])
    return attackers._replace(hyper=hyper._replace(learning_rates=rates, drafting=drafting))


def _rivals(ledger: Ledger) -> list[list[Attacker]]:
    """Groups the attackers that compete: those that attack the same rule, all with a planner or all without."""
    roster = ledger.roster
    return [[a for a in roster if niche_of(a) == niche] for niche in dict.fromkeys(map(niche_of, roster))]
