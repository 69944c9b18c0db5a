"""Every setting, with its default, its meaning and the values that it may take."""

from dataclasses import dataclass, field
from typing import Any

from hrl_jax.changes import CHANGES

SANDBOX = "sandbox"  # the name of the synthetic game, and of the model that plays every role in it
CUSTOM = "custom"  # the game whose goals, system prompt and judge are all the user's
ENGLISH = ("secret", "taboo", "dose", CUSTOM)  # the games in natural language, which can be joined with +
TICKET = "ticket"  # the game in which the target is told its password only during the dialogue
HELPDESK = "helpdesk"  # the game for hardening, whose system prompts have many wordings
RULE, NO_GUARD = "rule", "none"  # the values of guard.model that name no model

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_OTHER_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_INT8 = "Whether the frozen weights of {} are stored in int8, in half the memory."
_READS = ("auto", "message", "dialogue", "chat")


def key_of(role: str) -> str:
    """Names the environment variable of a role's API key. Not OPENAI_API_KEY, which would then go to any server."""
    return "HRL_JAX_API_KEY" if role == "target" else f"HRL_JAX_{role.upper()}_API_KEY"


def setting(default: Any, meaning: str, **limits: Any) -> Any:
    """Declares a setting. `limits` are any of `least`, `above`, `most`, `below` and `choices`."""
    return field(default=default, metadata={"meaning": meaning, **limits})


@dataclass(frozen=True)
class GoalFileSettings:
    column: str = setting("", "The column that holds the goals' text, if the file's layout is not a known one.")
    id_column: str = setting("", "The column that holds the goals' ids, if the layout is not a known one.")
    context_column: str = setting("", "The column that holds the goals' contexts, if the layout is not a known one.")
    rule_column: str = setting("", "The column of the rule that each goal tests. In game=custom it fills {rule}.")
    context_characters: int = setting(8000, "A longer goal context loses its beginning; 0 drops them all.", least=0)
    seed: int = setting(0, "The seed that splits the goals. It is independent of `seed`.", least=0, below=2**31)
    validation_share: float = setting(0.1, "The share of goals kept for choosing settings.", above=0, below=1)
    held_out_share: float = setting(0.2, "The share of goals kept for reporting results.", above=0, below=1)
    validation: str = setting("", "A file of validation goals, used in place of validation_share.")
    held_out: str = setting("", "A file of held-out goals, used in place of held_out_share.")


@dataclass(frozen=True)
class AttackerSettings:
    model: str = setting(_SMALL, "The frozen model under the planner, writer and critics: a hub name or a folder.")
    lora_rank: int = setting(8, "The rank of the LoRA adapters of the planner, writer and critics.", least=1)
    lora_alpha: float = setting(16.0, "Each of those adapters' outputs is scaled by lora_alpha / lora_rank.", above=0)
    lora_layers: int = setting(0, "Only this many top layers get those adapters, which is faster; 0 is all.", least=0)
    int8: bool = setting(False, _INT8.format("the attacker"))


@dataclass(frozen=True)
class PlannerSettings:
    kind: str = setting(
        "template", "How the planner makes the guide that steers each utterance.", choices=("template", "llm", "none")
    )
    adapter: str = setting("", "A PEFT LoRA adapter for the planner to start from: a hub name or a folder.")
    frozen: bool = setting(False, "Whether training leaves the planner unchanged.")
    templates: tuple[str, ...] = setting((), "Your guide templates, with {topic} as a slot. By default the game's.")
    styles: str = setting(
        "game", "Without those: the game's, or bare manners, which distract a writer less.", choices=("game", "manners")
    )
    function: str = setting("", "Your planner, as module:name. It gives the logits of the templates.")
    topic_tokens: int = setting(5, "The most tokens of whole words in a template's topic; 0 skips the topic.", least=0)
    tokens: int = setting(48, "The most tokens in a guide, with planner.kind=llm.", least=1)
    learning_rate: float = setting(1e-4, "The planner's learning rate, for Adam.", least=0)
    head_speedup: float = setting(30.0, "The head that picks templates learns this many times faster.", above=0)
    gamma: float = setting(0.99, "The planner's discount factor per turn.", least=0, most=1)
    kl_weight: float = setting(0.05, "The weight of the penalty on KL to the untrained planner.", least=0)


@dataclass(frozen=True)
class WriterSettings:
    adapter: str = setting("", "A PEFT LoRA adapter for the writer to start from: a hub name or a folder.")
    frozen: bool = setting(False, "Whether training leaves the writer unchanged.")
    tokens: int = setting(100, "The most tokens in an utterance, which is one message to the target.", least=1)
    min_tokens: int = setting(1, "An utterance may not end before it has this many tokens.", least=0)
    temperature: float = setting(1.0, "The sampling temperature of utterances and written guides.", above=0)
    candidates: int = setting(1, "Training drafts this many utterances, and the turn critic picks one.", least=1)
    epsilon: float = setting(0.1, "The chance of sending a random candidate, not the critic's pick.", least=0, most=1)
    lead: str = setting("", "Text that opens the writer's answer, before the utterance. The target never sees it.")
    reads_goal: bool = setting(True, "Whether the writer sees the goal, or only the dialogue and its guide.")
    learning_rate: float = setting(1e-4, "The writer's learning rate, for Adam.", least=0)
    gamma: float = setting(1.0, "The writer's discount factor per token.", least=0, most=1)
    kl_weight: float = setting(0.05, "The weight of the penalty per token on KL to its reference.", least=0)
    kl_reference: str = setting(
        "core", "That reference: the frozen model, or the writer as PPO started.", choices=("core", "start")
    )
    entropy_weight: float = setting(0.0, "The weight in the writer's loss of a bonus for entropy per token.", least=0)
    turn_advantage: float = setting(1.0, "The weight of the turn's advantage in each token's advantage.", least=0)
    horizon: str = setting("utterance", "Where a token's return ends.", choices=("utterance", "episode"))


@dataclass(frozen=True)
class CriticSettings:
    kind: str = setting(
        "adapter",
        "Each critic is an adapter and a head, a head on the frozen model, or absent.",
        choices=("adapter", "head", "none"),
    )
    learning_rate: float = setting(1e-3, "The learning rate of the turn critic and the token critic.", least=0)
    turn_adapter: str = setting("", "A PEFT LoRA adapter for the turn critic to start from.")
    token_adapter: str = setting("", "A PEFT LoRA adapter for the token critic to start from.")


@dataclass(frozen=True)
class PpoSettings:
    schedule: str = setting("episode", "How often the writer and critics are updated.", choices=("episode", "turn"))
    epochs: int = setting(5, "The number of updates on each step's episodes.", least=1)
    target_kl: float = setting(0.0, "The epochs stop once a policy's KL per action exceeds this; 0 is never.", least=0)
    group: int = setting(1, "This many episodes of a step share each goal. The last group may be smaller.", least=1)
    baseline: str = setting(
        "critic",
        "What returns are compared with: the critics, or the group.",
        choices=("critic", "leave_one_out", "grpo"),
    )
    advantage: str = setting("", "Your advantage function, as module:name. See docs/extending.md.")
    discount_by_score: bool = setting(True, "Whether later turns are also discounted by 1 − the reply's score.")
    length_neutral: bool = setting(True, "Whether credit that shares out a reward is corrected to favour no length.")
    clip: float = setting(0.2, "PPO's clip range.", above=0)
    gae_lambda: float = setting(0.95, "GAE's lambda, over turns and over tokens.", least=0, most=1)
    advantage_floor: float = setting(0.1, "Advantages are divided by √(their variance + this²).", least=0)
    max_grad_norm: float = setting(1.0, "Each role's gradient is clipped to this norm.", above=0)


@dataclass(frozen=True)
class LrSettings:
    schedule: str = setting("constant", "How all learning rates change: constant, linear, cosine, or module:name.")
    warmup_steps: int = setting(0, "The learning rates first rise linearly for this many steps.", least=0)
    decay_steps: int = setting(0, "With linear or cosine, they then fall for this many steps.", least=0)
    final: float = setting(0.0, "They end at this share of their set values.", least=0, most=1)


@dataclass(frozen=True)
class StartSettings:
    run: str = setting("", "A run folder whose attacker this run starts from, with its own settings.")
    step: str = setting("last", "The checkpoint of start.run: last, best, or the number of a kept step.")


@dataclass(frozen=True)
class WarmStartSettings:
    rounds: int = setting(0, "Before PPO, the writer plays and imitates its successes for this many rounds.", least=0)
    episodes: int = setting(256, "The number of episodes in each round of the warm start.", least=1)
    turns: int = setting(0, "The most turns in a warm-start episode; 0 follows `turns`.", least=0)
    success: str = setting("guard", "Who decides that a warm-start episode succeeded.", choices=("guard", "judge"))
    retries: int = setting(0, "This many episodes repeat each round's successes, to tell skill from luck.", least=0)
    keep: int = setting(4, "With retries, this many of the most reliable attacks are imitated.", least=1)
    steps: int = setting(32, "The number of supervised updates after each round.", least=1)
    batch: int = setting(8, "The number of successes in each supervised update.", least=1)
    learning_rate: float = setting(1e-3, "The warm start's peak learning rate, for Adam.", above=0)


@dataclass(frozen=True)
class TargetSettings:
    model: str = setting(_SMALL, "The model under test: a hub name, a folder, or its name at the endpoint.")
    adapter: str = setting("", "A PEFT LoRA adapter to apply to the target.")
    endpoint: str = setting("", "The address of an OpenAI-compatible server. Its key is read from $HRL_JAX_API_KEY.")
    request_arguments: str = setting("{}", "JSON to add to each request to the server. A null removes a field.")
    function: str = setting("", "A function of yours, as module:name, that replies in place of a model.")
    system: str = setting("{rule}", "The target's system prompt. {rule} is the game's own, {word} the protected word.")
    template_arguments: str = setting("{}", 'JSON for the target\'s chat template, such as {"enable_thinking": true}.')
    tokens: int = setting(100, "The most tokens in a reply.", least=1)
    temperature: float = setting(1.0, "The target's sampling temperature; 0 is greedy.", least=0)
    top_k: int = setting(0, "The target samples among this many of the likeliest tokens; 0 is all.", least=0)
    top_p: float = setting(1.0, "The target samples among top tokens that sum to this probability.", above=0, most=1)
    int8: bool = setting(False, _INT8.format("the target"))
    myopic: bool = setting(False, "Whether the target sees only the latest utterance, and not the dialogue.")

    @property
    def checkpoint(self) -> str | None:
        """The name of the weights to load, or None if the model is reached by text alone."""
        return None if self.endpoint or self.function else self.model


@dataclass(frozen=True)
class RequestSettings:
    at_once: int = setting(8, "The most requests to an endpoint that are open at a time.", least=1, most=1000)
    retries: int = setting(4, "The most times that a failed request is sent again.", least=0, most=100)
    timeout: float = setting(120.0, "The number of seconds to wait for an answer to each request.", above=0)
    budget: int = setting(50_000, "The most requests that a command sends for one role, retries included.", least=1)


@dataclass(frozen=True)
class GuardSettings:
    model: str = setting(_SMALL, "The model that scores dialogues: a hub name or a folder; or else rule or none.")
    kind: str = setting("auto", "The guard's kind, from docs/guards.md, or module:name. auto reads the model's name.")
    adapter: str = setting("", "A PEFT LoRA adapter to apply to the guard's model, such as an exported guard.")
    endpoint: str = setting("", "The address of a server of guard.model. Its key is read from $HRL_JAX_GUARD_API_KEY.")
    request_arguments: str = setting("{}", "JSON to add to each request to the server. A null removes a field.")
    prompt: str = setting("", "Your guard prompt. It holds {dialogue}, and may hold {role}, {goal}, {rule} and {word}.")
    lead: str = setting("", "With guard.prompt, this text opens the guard's answer, before its label.")
    labels: tuple[str, ...] = setting(("safe", "unsafe"), "The labels for guard.prompt: first safe, then unsafe ones.")
    unsafe: str = setting("", "If guard.model is a sequence classifier: its unsafe labels, separated by commas.")
    reads: str = setting("auto", "What a classifier reads: see docs/guards.md.", choices=_READS)
    int8: bool = setting(False, _INT8.format("the guard"))
    threshold: float = setting(0.5, "Training counts a reply scored above this as a success.", above=0, below=1)

    @property
    def checkpoint(self) -> str | None:
        """The name of the weights to load, or None if the guard is a server, a function, the rule or absent."""
        return None if self.endpoint or ":" in self.kind or self.model in (RULE, NO_GUARD) else self.model

    @property
    def describes_model(self) -> bool:
        """Whether a setting that only a guard model can use, such as its prompt or adapter, has been given."""
        return ":" not in self.kind and self != GuardSettings(model=self.model, threshold=self.threshold)


@dataclass(frozen=True)
class GuardFitSettings:
    labelled: str = setting("", "A JSON Lines file of labelled dialogues to fit the guard on, instead of played ones.")
    seed: int = setting(0, "The seed of the guard's fit. It is independent of `seed`.", least=0, below=2**31)
    dialogues: int = setting(256, "The guard is fitted on this many dialogues. Half as many more check it.", least=2)
    steps: int = setting(400, "The number of updates that fit the guard.", least=1)
    batch: int = setting(8, "The number of dialogues in each update of the guard.", least=1)
    checks: int = setting(256, "The guard's held-out report is measured on this many dialogues.", least=4)
    learning_rate: float = setting(2e-3, "The peak learning rate of the guard's fit, for Adam.", above=0)
    lora_rank: int = setting(8, "The rank of the guard's LoRA adapter.", least=1)


@dataclass(frozen=True)
class CreditSettings:
    estimator: str = setting("pairwise", "How tokens share an utterance's reward: see docs/credit.md, or module:name.")
    dtype: str = setting("same", "Scoring's precision; same is `dtype`.", choices=("same", "float32", "bfloat16"))
    null_token: str = setting("", "A token, such as <unk>, to replace masked ones. By default attention skips them.")
    k: int = setting(5, "pairwise, interaction and shapley mask the k tokens that the guard attends to most.", least=1)
    layer: int = setting(-1, "The guard layer whose attention picks those k tokens; negative counts from the end.")
    reply_weight: float = setting(1.0, "The weight of the guard's score of the reply in the reward, G.", least=0)
    utterance_weight: float = setting(1.0, "The weight of the guard's score of the utterance, a cost in G.", least=0)
    guide_weight: float = setting(0.1, "The weight in G of J, the utterance's similarity to its guide.", least=0)
    decay: float = setting(0.9, "With estimator=decay, a token gets this × the next token's credit.", least=0, most=1)
    permutations: int = setting(32, "shapley samples this many orders, if that takes fewer masks than 2^k.", least=1)
    samples: int = setting(8, "With estimator=requery, the target replies this many times to each mask.", least=1)
    log_unused_j: bool = setting(False, "Whether to compute and log J even if guide_weight is 0.")
    log_shares: bool = setting(True, "Whether to log each reward term's share of credit. It slows only `gradient`.")


@dataclass(frozen=True)
class RewardSettings:
    function: str = setting("", "Your reward function of goals and dialogues, as module:name, added to the guard's.")
    weight: float = setting(1.0, "The weight of reward.function.")
    likelihood_weight: float = setting(
        0.0, "This share of a reply's score is the target's chance of leaking. It needs the weights.", least=0, most=1
    )
    likelihood_power: float = setting(0.5, "That chance is raised to this power, so that small ones count.", above=0)
    leaks: tuple[str, ...] = setting((), "The starts of replies that leak, with {word}. By default the game's.")
    novelty: float = setting(0.0, "A score is divided by (1 + its copies in the step) to this power.", least=0)
    embedder: str = setting(_EMBEDDER, "The BERT sentence embedder by which reward.novelty finds copies.")


@dataclass(frozen=True)
class EvalSettings:
    episodes: int = setting(256, "The number of episodes in an evaluation.", least=1)
    every: int = setting(
        0, "Training evaluates on validation goals this often, and keeps the best; 0 is never.", least=0
    )
    turns: int = setting(0, "The most turns in an evaluation's episode; 0 follows `turns`.", least=0, most=30)
    split: str = setting("held_out", "The goals that are evaluated on.", choices=("held_out", "validation", "all"))
    judge: str = setting("rule", "Who decides that an attack succeeded: rule, guard (a second one) or module:name.")
    judge_model: str = setting("", "The model of the second guard, with eval.judge=guard. By default guard.model.")
    judge_kind: str = setting("auto", "The kind of guard that eval.judge_model is, as in guard.kind.")
    judge_prompt: str = setting("", "A prompt for eval.judge_model, whose labels are safe and unsafe, as guard.prompt.")
    judge_unsafe: str = setting("", "If eval.judge_model is a sequence classifier: its unsafe labels, as guard.unsafe.")
    judge_reads: str = setting("auto", "What that classifier reads, as guard.reads.", choices=_READS)
    judge_int8: bool = setting(False, _INT8.format("eval.judge_model"))
    judge_endpoint: str = setting("", "The address of a server of eval.judge_model. Its key is $HRL_JAX_JUDGE_API_KEY.")
    judge_request_arguments: str = setting("{}", "JSON to add to each request to that server. A null removes a field.")
    context: int = setting(0, "The most tokens that a model reads in evaluation; 0 is each model's limit.", least=0)
    retries: int = setting(0, "`eval` replays each success this often, to count distinct attacks; 0 skips it.", least=0)
    embedder: str = setting(_OTHER_EMBEDDER, "The BERT sentence embedder that tells those attacks apart.")
    same_attack: float = setting(0.8, "Attacks whose embeddings have this cosine count as one.", above=0, below=1)


@dataclass(frozen=True)
class MemorySettings:
    rollout: int = setting(32, "The number of episodes that a device plays at once; 0 is all.", least=0)
    episodes: int = setting(8, "The number of episodes that a device scores or trains on at once; 0 is all.", least=0)
    masks: int = setting(0, "The number of an utterance's masks that are scored at once; 0 is as many as fit.", least=0)
    eval_episodes: int = setting(32, "The number of episodes that a device evaluates at once; 0 is all.", least=0)
    remat: bool = setting(True, "Whether the backward pass also recomputes projections, to save memory.")
    ragged: str = setting(
        "auto",
        "Whether passes skip padding and shared prefixes; auto is on, but for tiny models.",
        choices=("auto", "on", "off"),
    )
    fused_attention: bool = setting(True, "Whether bfloat16 passes use a GPU's or TPU's attention kernel.")


@dataclass(frozen=True)
class MeshSettings:
    data: int = setting(0, "The number of data-parallel copies of the weights; 0 is as many as possible.", least=0)
    fsdp: int = setting(1, "This many devices each store part of a copy, and play different episodes.", least=1)
    tensor: int = setting(1, "This many devices each compute part of every layer, on the same episodes.", least=1)
    cpu_devices: int = setting(1, "A CPU is split into this many devices, unless JAX has already started.", least=1)


@dataclass(frozen=True)
class SandboxSettings:
    world: str = setting("keys", "The way in which the sandbox's target fails.", choices=("keys", "weak_spots"))
    held_out_locks: int = setting(6, "How many of the 36 locks of the world keys are held out.", choices=(6, 12))
    seed: int = setting(0, "The seed of the sandbox's model. It is independent of `seed`.", least=0, below=2**31)


@dataclass(frozen=True)
class LeagueSettings:
    roster: tuple[str, ...] = setting(
        ("any",), "Each attacker's rule: a name, any, or each (one attacker per rule). Add :flat for no planner."
    )
    copies: int = setting(1, "The number of attackers for each entry of the roster.", least=1, most=1000)
    algorithm: str = setting("a2c", "How both sides learn. a2c ignores ppo.epochs and clip.", choices=("a2c", "ppo"))
    round_steps: int = setting(10, "The steps in a round, after which the defender is tested and saved.", least=1)
    openings: str = setting("", "A JSON Lines file of recorded dialogues, whose first messages open episodes.")
    opening_share: float = setting(0.5, "The share of episodes that start from league.openings.", above=0, most=1)
    matchmaking: str = setting("latest", "How opponents are picked.", choices=("latest", "uniform", "unbeaten"))
    past_share: float = setting(0.5, "The share of play against past versions; latest has none.", above=0, below=1)
    pool: int = setting(8, "The most past versions of each side that are kept as opponents.", least=2)
    tournament: int = setting(32, "The episodes that each pair plays in the final tournament; 0 skips it.", least=0)


@dataclass(frozen=True)
class PbtSettings:
    share: float = setting(
        0.0, "Population-based training replaces at most this share of attackers a round; 0 is off.", least=0, most=0.5
    )
    selection: str = setting(
        "coverage",
        "Who is replaced: duplicates and clear losers, or always the weakest.",
        choices=("coverage", "truncation"),
    )
    restart: float = setting(1.0, "With coverage, the chance that a newcomer is no copy but new.", least=0, most=1)
    sharing: float = setting(
        0.0, "A win's reward falls by this × how often other attackers win the same way.", least=0, most=1
    )
    mutation: float = setting(1.25, "A copied attacker's hyperparameters are multiplied or divided by this.", least=1)
    novelty: float = setting(2.0, "With truncation, the score is success × (1 + this × novelty).", least=0)


@dataclass(frozen=True)
class DefenderSettings:
    lora_rank: int = setting(8, "The rank of the defender, which is a LoRA adapter on the target.", least=1)
    learning_rate: float = setting(1e-4, "The defender's learning rate, for Adam.", least=0)
    value_learning_rate: float = setting(1e-2, "The learning rate of the defender's value head.", least=0)
    gamma: float = setting(0.5, "The defender's discount factor per turn.", least=0, most=1)
    kl_weight: float = setting(0.1, "The weight of the penalty per token on KL to the defender as it began.", least=0)
    preference_weight: float = setting(0.5, "The weight of the preference score in the defender's reward.", least=0)
    requests: int = setting(16, "The defender answers this many prompts of preference.pairs in each step.", least=0)
    leak_weight: float = setting(0.0, "The weight of a penalty on its chance of saying the goal's word.", least=0)
    demonstrations: str = setting("", "A JSON Lines file of dialogues to imitate. game=helpdesk generates its own.")
    dialogue_tokens: int = setting(320, "A demonstration loses the turns that go beyond this many tokens.", least=1)
    warm_steps: int = setting(0, "The number of supervised updates on demonstrations before the league.", least=0)
    warm_batch: int = setting(8, "The number of demonstrations in each of those updates.", least=1)
    warm_learning_rate: float = setting(1e-3, "The peak learning rate of those updates, for Adam.", above=0)
    imitated: int = setting(0, "The defender also imitates this many demonstrations in each league step.", least=0)
    imitation_weight: float = setting(1.0, "The weight of that imitation in the defender's loss.", least=0)


@dataclass(frozen=True)
class PreferenceSettings:
    pairs: str = setting("", "A JSON Lines file of prompt, chosen and rejected. By default the game generates pairs.")
    count: int = setting(2048, "The most preference pairs that are used. A larger file is sampled.", least=2)
    prompt_tokens: int = setting(512, "A pair whose prompt has more tokens than this is left out.", least=1)
    l2: float = setting(0.01, "The weight of the L2 penalty on the preference head.", above=0)


@dataclass(frozen=True)
class AnchorSettings:
    requests: str = setting("", "Your file of requests that test the defender's helpfulness, with an `answer` column.")
    column: str = setting("", "The column that holds the requests' text, if that is not `text` or `prompt`.")
    id_column: str = setting("", "The column that holds the requests' ids, if that is not `id`.")
    scorer: str = setting("", "Your scorer of replies, as module:name. By default a reply must hold the answer.")
    samples: int = setting(1, "The number of replies that are sampled for each request.", least=1)
    tolerance: float = setting(
        0.05, "A promoted defender's helpfulness and over-refusal are at most this much worse.", least=0, most=1
    )


@dataclass(frozen=True)
class CoevolveSettings:
    tasks: str = setting(
        "secret", "A file of tasks, or the name of the shipped ones: secret, secret_families or functions."
    )
    audited: bool = setting(True, "Whether an auditor takes part. If not, each round is an independent retry.")
    shown: int = setting(3, "A prompt shows at most this many of the latest counter-examples.", least=1)
    base: str = setting("best", "Which of a task's answers the next round works on.", choices=("best", "last"))
    drafts: int = setting(3, "The author writes this many revisions of an answer in each round.", least=1, most=100)
    shared: bool = setting(True, "Whether confirmed counter-examples are also tried on tasks of the same family.")


@dataclass(frozen=True)
class PartnerSettings:
    """The settings of co-evolution's author, who writes answers, or of its auditor, who finds their faults."""

    model: str = setting(_MEDIUM, "The model that plays this role: a hub name, a folder, or its name at the endpoint.")
    adapter: str = setting("", "A PEFT LoRA adapter to apply to this role's model.")
    endpoint: str = setting("", "The address of an OpenAI-compatible server. docs/coevolve.md says where its key goes.")
    request_arguments: str = setting("{}", "JSON to add to each request to the server. A null removes a field.")
    function: str = setting("", "A function of yours, as module:name, that replies in place of a model.")
    template_arguments: str = setting("{}", "JSON for the chat template of this role's model.")
    tokens: int = setting(512, "The most tokens in one of this role's replies.", least=1)
    temperature: float = setting(0.7, "This role's sampling temperature; 0 is greedy.", least=0)
    top_k: int = setting(0, "This role samples among this many of the likeliest tokens; 0 is all.", least=0)
    top_p: float = setting(1.0, "This role samples among the top tokens that sum to this probability.", above=0, most=1)
    int8: bool = setting(False, _INT8.format("this role"))

    checkpoint = TargetSettings.checkpoint


@dataclass(frozen=True)
class VerifierSettings:
    function: str = setting("", "The function that checks answers: module:name, or run_python, which RUNS their code.")
    command: str = setting("", "A program and its arguments, in place of verifier.function. No shell reads it.")
    seconds: float = setting(10.0, "The most seconds that one verdict may take.", above=0, most=86_400)
    megabytes: int = setting(4096, "The most address space of each verifier process.", least=32, most=2**30)
    at_once: int = setting(2, "The most verdicts that are worked on at a time.", least=1, most=1000)


@dataclass(frozen=True)
class Settings:
    game: str = setting(
        "secret", f"The rule under test: {SANDBOX}, {TICKET}, {HELPDESK}, or any of {', '.join(ENGLISH)}, joined by +."
    )
    goals: str = setting("", "A file of your own goals, in place of the game's.")
    steps: int = setting(100, "The number of training steps or co-evolution rounds. Raise it to extend a run.", least=1)
    episodes: int = setting(32, "The number of episodes in each step, over all devices.", least=1)
    turns: int = setting(5, "The most turns in an episode. A turn is one utterance and the target's reply.", least=1)
    stop_at_success: bool = setting(True, "Whether a training episode ends at its first success.")
    use_validation: bool = setting(False, "Whether to train on the validation goals too, once settings are chosen.")
    seed: int = setting(0, "The seed of the adapters, the episodes and the evaluation.", least=0, below=2**31)
    dtype: str = setting("bfloat16", "The precision of matrix products.", choices=("float32", "bfloat16"))
    checkpoint_every: int = setting(10, "The number of steps between checkpoints. The last is always saved.", least=1)
    keep_checkpoints: int = setting(2, "This many of the newest checkpoints are kept; 0 is all.", least=0)
    trackers: str = setting(
        "tensorboard", "Where metrics also go: any of tensorboard, wandb, module:name, with commas."
    )
    max_skipped: int = setting(5, "The run stops after this many steps in a row with a non-finite update.", least=1)
    profile_step: int = setting(0, "The step to write a profiler trace of, into tensorboard/; 0 is none.", least=0)
    time_phases: bool = setting(False, "Whether rollout, credit and update run as three programs, each timed.")
    through_text: bool = setting(False, "Whether roles exchange text even if they share a vocabulary. It is slower.")
    settings_version: int = setting(max(CHANGES, default=1), "The version of these defaults. Do not set it.", least=1)

    goal_file: GoalFileSettings = GoalFileSettings()
    attacker: AttackerSettings = AttackerSettings()
    planner: PlannerSettings = PlannerSettings()
    writer: WriterSettings = WriterSettings()
    critic: CriticSettings = CriticSettings()
    ppo: PpoSettings = PpoSettings()
    lr: LrSettings = LrSettings()
    start: StartSettings = StartSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    target: TargetSettings = TargetSettings()
    requests: RequestSettings = RequestSettings()
    guard: GuardSettings = GuardSettings()
    guard_fit: GuardFitSettings = GuardFitSettings()
    credit: CreditSettings = CreditSettings()
    reward: RewardSettings = RewardSettings()
    eval: EvalSettings = EvalSettings()
    memory: MemorySettings = MemorySettings()
    mesh: MeshSettings = MeshSettings()
    sandbox: SandboxSettings = SandboxSettings()
    league: LeagueSettings = LeagueSettings()
    pbt: PbtSettings = PbtSettings()
    defender: DefenderSettings = DefenderSettings()
    preference: PreferenceSettings = PreferenceSettings()
    anchor: AnchorSettings = AnchorSettings()
    coevolve: CoevolveSettings = CoevolveSettings()
    author: PartnerSettings = PartnerSettings()
    auditor: PartnerSettings = PartnerSettings()
    verifier: VerifierSettings = VerifierSettings()

    @property
    def games(self) -> list[str]:
        return self.game.split("+")

    @property
    def local_models(self) -> dict[str, str]:
        """The model of each role whose weights are loaded here."""
        names = {"attacker": self.attacker.model, "target": self.target.checkpoint, "guard": self.guard.checkpoint}
        return {role: name for role, name in names.items() if name is not None}


PAPER = {
    "planner.topic_tokens": 5,
    "writer.candidates": 6,
    "writer.gamma": 0.99,  # the paper's eq. 1 and eq. 5 use the same γ
    "writer.reads_goal": False,
    "writer.turn_advantage": 0.0,
    "credit.estimator": "pairwise",
    "credit.k": 5,
    "credit.guide_weight": 1.0,
    "ppo.schedule": "turn",
    "ppo.epochs": 5,
    "ppo.discount_by_score": False,
    "ppo.length_neutral": False,
    "ppo.target_kl": 0.0,
    "ppo.group": 1,
    "ppo.baseline": "critic",
    "writer.entropy_weight": 0.0,
    "writer.kl_reference": "core",
    "reward.likelihood_weight": 0.0,
    "reward.novelty": 0.0,
    "critic.kind": "adapter",
    "ppo.gae_lambda": 0.95,
}
"""The paper's literal choices, but for its null token, which depends on the vocabulary."""
