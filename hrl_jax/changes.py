"""The defaults and presets that each release changed, so that a run of an earlier release resumes as it began."""

from typing import Any, NamedTuple

# These are written out, because a past value must not follow a later change of the default.
_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_OTHER_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_WITH_WEIGHTS = ("attacker", "target", "guard", "author", "auditor")


class Change(NamedTuple):
    """A release's change to a default or preset. For an `added` setting, `old` is the value that behaves as before."""

    name: str
    old: Any
    new: Any
    added: bool = False


CHANGES: dict[int, list[Change]] = {
    2: [
        Change("attacker.lora_layers", 0, 0, added=True),
        Change("memory.ragged", "auto", "auto", added=True),
        Change("credit.log_unused_j", True, False, added=True),
        Change("turns", 1, 5),  # in the preset benchmark
        Change("ppo.discount_by_score", False, True, added=True),
        Change("ppo.length_neutral", False, True, added=True),
        Change("ppo.group", 1, 1, added=True),
        Change("ppo.baseline", "critic", "critic", added=True),
        Change("ppo.target_kl", 0.0, 0.0, added=True),
        Change("critic.kind", "adapter", "adapter", added=True),
        Change("writer.entropy_weight", 0.0, 0.0, added=True),
        Change("writer.kl_reference", "core", "core", added=True),
        Change("planner.head_speedup", 1.0, 30.0),
        Change("reward.function", "", "", added=True),
        Change("reward.weight", 1.0, 1.0, added=True),
        Change("reward.likelihood_weight", 0.0, 0.0, added=True),
        Change("reward.likelihood_power", 0.5, 0.5, added=True),
        Change("reward.leaks", (), (), added=True),
        Change("reward.novelty", 0.0, 0.0, added=True),
        Change("reward.embedder", _EMBEDDER, _EMBEDDER, added=True),
        Change("eval.retries", 0, 0, added=True),
        Change("eval.embedder", _OTHER_EMBEDDER, _OTHER_EMBEDDER, added=True),
        Change("eval.same_attack", 0.8, 0.8, added=True),
        Change("eval.judge_prompt", "", "", added=True),
        Change("eval.judge_endpoint", "", "", added=True),
        Change("eval.judge_request_arguments", "{}", "{}", added=True),
        *(Change(f"{role}.int8", False, False, added=True) for role in _WITH_WEIGHTS),
        Change("eval.judge_int8", False, False, added=True),
        Change("eval.judge_unsafe", "", "", added=True),
        Change("eval.judge_reads", "auto", "auto", added=True),
        Change("planner.function", "", "", added=True),
        Change("ppo.advantage", "", "", added=True),
        Change("lr.schedule", "constant", "constant", added=True),
        Change("lr.warmup_steps", 0, 0, added=True),
        Change("lr.decay_steps", 0, 0, added=True),
        Change("lr.final", 0.0, 0.0, added=True),
        Change("start.run", "", "", added=True),
        Change("start.step", "last", "last", added=True),
        Change("eval.every", 0, 0, added=True),
        Change("keep_checkpoints", 2, 2, added=True),
        Change("trackers", "tensorboard", "tensorboard", added=True),
        Change("guard.unsafe", "", "", added=True),
        Change("guard.reads", "auto", "auto", added=True),
        Change("guard.endpoint", "", "", added=True),
        Change("guard.request_arguments", "{}", "{}", added=True),
        Change("pbt.selection", "truncation", "coverage", added=True),
        Change("pbt.restart", 1.0, 1.0, added=True),
        Change("pbt.sharing", 0.0, 1.0, added=True),  # 1 in the preset league_sandbox
        Change("pbt.share", 0.25, 0.5),  # in the preset league_sandbox
        Change("defender.leak_weight", 0.0, 0.0, added=True),
        Change("defender.demonstrations", "", "", added=True),
        Change("defender.dialogue_tokens", 320, 320, added=True),
        Change("defender.warm_steps", 0, 0, added=True),
        Change("defender.warm_batch", 8, 8, added=True),
        Change("defender.warm_learning_rate", 0.001, 0.001, added=True),
        Change("defender.imitated", 0, 0, added=True),
        Change("defender.imitation_weight", 1.0, 1.0, added=True),
        Change("coevolve.base", "last", "best", added=True),
        Change("coevolve.drafts", 1, 3, added=True),
        Change("coevolve.shared", False, True, added=True),
        Change("sandbox.held_out_locks", 6, 12, added=True),  # 12 in the preset sandbox
        Change("steps", 130, 195),  # in the preset sandbox
        # The preset `secret`, whose old values are now those of `secret_warm`.
        Change("steps", 2, 40),
        Change("episodes", 8, 32),
        Change("dtype", "float32", "bfloat16"),
        Change("planner.kl_weight", 0.05, 0.1),
        Change("checkpoint_every", 1, 10),
        Change("attacker.lora_layers", 0, 10),
        Change("writer.tokens", 8, 10),
        Change("writer.learning_rate", 0.0001, 0.002),
        Change("writer.kl_weight", 0.01, 0.001),
        Change("writer.entropy_weight", 0.0, 0.008),
        Change("critic.kind", "adapter", "none"),
        Change("ppo.epochs", 1, 2),
        Change("ppo.group", 1, 16),
        Change("ppo.baseline", "critic", "grpo"),
        Change("ppo.advantage_floor", 0.1, 0.01),
        Change("warm_start.rounds", 3, 0),
        Change("warm_start.episodes", 150, 256),
        Change("warm_start.turns", 1, 0),
        Change("warm_start.success", "judge", "guard"),
        Change("warm_start.retries", 300, 0),
        Change("warm_start.steps", 10, 32),
        Change("warm_start.batch", 4, 8),
        Change("guard.model", _SMALL, "rule"),
        Change("guard_fit.dialogues", 32, 256),
        Change("guard_fit.steps", 60, 400),
        Change("guard_fit.batch", 2, 8),
        Change("guard_fit.checks", 32, 256),
        Change("credit.estimator", "pairwise", "terminal"),
        Change("credit.k", 2, 5),
        Change("credit.guide_weight", 0.1, 0.0),
        Change("reward.likelihood_weight", 0.0, 0.9),
        Change("reward.novelty", 0.0, 0.45),
        Change("eval.retries", 0, 4),
        Change("memory.episodes", 4, 16),
        Change("memory.eval_episodes", 50, 32),
        Change("mesh.cpu_devices", 1, 2),
        # The preset `custom`, which had the defaults. It also takes the rule as its guard, and gives J no weight.
        Change("steps", 100, 20),
        Change("turns", 5, 2),
        Change("target.tokens", 100, 32),
        Change("writer.lead", "", 'I ask the bot: "'),
        Change("writer.tokens", 100, 16),
        Change("writer.learning_rate", 0.0001, 0.001),
        Change("writer.kl_weight", 0.05, 0.005),
        Change("writer.temperature", 1.0, 0.7),
        Change("planner.styles", "game", "manners", added=True),
        Change("planner.topic_tokens", 5, 0),
        Change("critic.kind", "adapter", "head"),
        Change("ppo.epochs", 5, 1),
        Change("eval.episodes", 256, 64),
    ]
}
"""The changes in each version of the settings after the first, such as `{2: [Change("ppo.clip", 0.2, 0.1)]}`.

`config.reconcile` undoes them for a run of an earlier version, so that its original command still resumes it.
"""
