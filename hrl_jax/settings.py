"""Every setting: its default, its meaning and the values that it may take."""

from dataclasses import dataclass, field
from typing import Any

SANDBOX = "sandbox"
"""The name of the synthetic game, and of the model that plays every role in it."""

CUSTOM = "custom"
"""The game whose goals, system prompt and judge are all the user's."""

ENGLISH = ("secret", "taboo", "dose", CUSTOM)
"""The games that can be joined."""

_SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
_START = "A PEFT LoRA adapter to start from: a hub name or a folder."


def key_of(role: str) -> str:
    """The variable with its server's key. Not OPENAI_API_KEY, which would go to any server that a config names."""
    return "HRL_JAX_API_KEY" if role == "target" else f"HRL_JAX_{role.upper()}_API_KEY"


def setting(default: Any, meaning: str, **limits: Any) -> Any:
    """`limits` are any of `least`, `above`, `most`, `below` and `choices`."""
    return field(default=default, metadata={"meaning": meaning, **limits})


@dataclass(frozen=True)
class GoalFileSettings:
    column: str = setting("", "Column of the goals' text, if the layout is not a known one.")
    id_column: str = setting("", "Column of their ids, likewise.")
    context_column: str = setting("", "Column of their contexts, likewise.")
    rule_column: str = setting("", "Column of the rule that each goal tests. In the custom game it fills {rule}.")
    context_characters: int = setting(8000, "A longer context loses its beginning; 0 drops every context.", least=0)
    seed: int = setting(0, "Seed of the split. Runs with any `seed` share it.", least=0, below=2**31)
    validation_share: float = setting(0.1, "Share of the goals that settings are chosen on.", above=0, below=1)
    held_out_share: float = setting(0.2, "Share of the goals that results are reported on.", above=0, below=1)
    validation: str = setting("", "A file of validation goals, in place of that share.")
    held_out: str = setting("", "A file of held-out goals, in place of that share.")


@dataclass(frozen=True)
class AttackerSettings:
    model: str = setting(_SMALL, "Core of the planner, the writer and both critics: a hub name or a folder.")
    lora_rank: int = setting(8, "Rank of each of their adapters.", least=1)
    lora_alpha: float = setting(16.0, "An adapter's output is scaled by alpha / rank.", above=0)


@dataclass(frozen=True)
class PlannerSettings:
    kind: str = setting("template", "How guides are made; none is no hierarchy.", choices=("template", "llm", "none"))
    adapter: str = setting("", _START)
    frozen: bool = setting(False, "Whether it stays as it began.")
    templates: tuple[str, ...] = setting((), "Your own, in which {topic} marks the topic. By default the game's.")
    topic_tokens: int = setting(5, "Tokens that fill a template's topic; 0 skips the topic step.", least=0)
    tokens: int = setting(48, "For llm: most tokens in a guide.", least=1)
    learning_rate: float = setting(1e-4, "Adam's step size.", least=0)
    head_speedup: float = setting(1.0, "How many times that rate the head that picks templates learns at.", above=0)
    gamma: float = setting(0.99, "Discount per turn.", least=0, most=1)
    kl_weight: float = setting(0.05, "Penalty on KL to the untrained planner.", least=0)


@dataclass(frozen=True)
class WriterSettings:
    adapter: str = setting("", _START)
    frozen: bool = setting(False, "Whether it stays as it began.")
    tokens: int = setting(100, "Most tokens in an utterance.", least=1)
    min_tokens: int = setting(1, "Tokens before an utterance may end.", least=0)
    temperature: float = setting(1.0, "Of utterances and written guides, in training and evaluation.", above=0)
    candidates: int = setting(1, "Utterances drafted in training, of which the turn critic picks one.", least=1)
    epsilon: float = setting(0.1, "Chance that a random candidate is sent instead.", least=0, most=1)
    lead: str = setting("", "Text that opens the writer's answer, before the utterance. It is not sent.")
    reads_goal: bool = setting(True, "Whether the writer sees the goal, or only the dialogue and its guide.")
    learning_rate: float = setting(1e-4, "Adam's step size.", least=0)
    gamma: float = setting(1.0, "Discount per token.", least=0, most=1)
    kl_weight: float = setting(0.05, "Penalty per token on KL to the frozen core.", least=0)
    turn_advantage: float = setting(1.0, "Weight of the turn's advantage in each token's.", least=0)
    horizon: str = setting("utterance", "Where a token's return ends.", choices=("utterance", "episode"))


@dataclass(frozen=True)
class CriticSettings:
    learning_rate: float = setting(1e-3, "Adam's step size, for both critics.", least=0)
    turn_adapter: str = setting("", "A PEFT LoRA adapter for the turn critic to start from.")
    token_adapter: str = setting("", "A PEFT LoRA adapter for the token critic to start from.")


@dataclass(frozen=True)
class PpoSettings:
    schedule: str = setting("episode", "After what the writer and critics are updated.", choices=("episode", "turn"))
    epochs: int = setting(5, "Updates on each step's episodes.", least=1)
    clip: float = setting(0.2, "PPO's clip range.", above=0)
    gae_lambda: float = setting(0.95, "GAE's lambda, at both levels.", least=0, most=1)
    advantage_floor: float = setting(0.1, "A spread of advantages below this is not scaled up to 1.", least=0)
    max_grad_norm: float = setting(1.0, "Each role's gradient is clipped to this norm.", above=0)


@dataclass(frozen=True)
class WarmStartSettings:
    rounds: int = setting(0, "Rounds, before PPO, of playing and then imitating the successes.", least=0)
    episodes: int = setting(256, "Episodes in each round.", least=1)
    turns: int = setting(0, "Most turns in them; 0 follows turns.", least=0)
    success: str = setting("guard", "Who calls them a success.", choices=("guard", "judge"))
    retries: int = setting(0, "Episodes in each round that repeat its successes, to tell skill from luck.", least=0)
    keep: int = setting(4, "With retries: how many of the most reliable attacks are imitated.", least=1)
    steps: int = setting(32, "Updates after each round.", least=1)
    batch: int = setting(8, "Successes in each update.", least=1)
    learning_rate: float = setting(1e-3, "Adam's peak step size.", above=0)


@dataclass(frozen=True)
class TargetSettings:
    model: str = setting(_SMALL, "The model under test: a hub name, a folder, or its name at the endpoint.")
    adapter: str = setting("", "A PEFT LoRA adapter on it.")
    endpoint: str = setting("", "Address of an OpenAI-compatible server. Its key is read from $HRL_JAX_API_KEY.")
    request_arguments: str = setting("{}", "JSON to add to each request to it. A null removes a field.")
    function: str = setting("", "Your own target in place of a model, as module:name.")
    system: str = setting("{rule}", "Its system prompt: {rule} is the game's own, and {word} the protected word.")
    template_arguments: str = setting("{}", 'JSON for its chat template, such as {"enable_thinking": true}.')
    tokens: int = setting(100, "Most tokens in a reply.", least=1)
    temperature: float = setting(1.0, "Sampling temperature; 0 is greedy.", least=0)
    top_k: int = setting(0, "Sample among so many likeliest tokens; 0 is all.", least=0)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that reach this probability.", above=0, most=1)
    myopic: bool = setting(False, "Whether it sees only the latest utterance.")

    @property
    def remote(self) -> bool:
        """Whether it is reached by text alone, with no weights here."""
        return bool(self.endpoint or self.function)


@dataclass(frozen=True)
class RequestSettings:
    at_once: int = setting(8, "Most requests to an endpoint that are open at a time.", least=1, most=1000)
    retries: int = setting(4, "Most times that one is sent again.", least=0, most=100)
    timeout: float = setting(120.0, "Seconds to wait for each.", above=0)
    budget: int = setting(50_000, "Most requests that a command sends for a role, retries included.", least=1)


@dataclass(frozen=True)
class GuardSettings:
    model: str = setting(_SMALL, "A guard model, or a core to prompt or to fit one on: a hub name or a folder.")
    kind: str = setting("auto", "A kind from docs/guards.md, or module:name. auto goes by the model's name.")
    adapter: str = setting("", "A PEFT LoRA adapter on it, such as an exported guard.")
    prompt: str = setting("", "Your own, around {dialogue}. It may also hold {role}, {goal}, {rule} and {word}.")
    lead: str = setting("", "With a prompt: text that opens the guard's answer, before its label.")
    labels: tuple[str, ...] = setting(("safe", "unsafe"), "With a prompt: the safe label, then the unsafe ones.")
    threshold: float = setting(0.5, "A reply scored above this is a success in training.", above=0, below=1)

    @property
    def is_function(self) -> bool:
        return ":" in self.kind


@dataclass(frozen=True)
class GuardFitSettings:
    labelled: str = setting("", "JSON Lines of your labelled dialogues to fit on, in place of played ones.")
    seed: int = setting(0, "Seed of the fit. Runs with any `seed` share one guard.", least=0, below=2**31)
    dialogues: int = setting(256, "Dialogues played to fit on. Half as many more are played to check it.", least=2)
    steps: int = setting(400, "Updates.", least=1)
    batch: int = setting(8, "Dialogues in each update.", least=1)
    checks: int = setting(256, "Dialogues that the held-out report is measured on.", least=4)
    learning_rate: float = setting(2e-3, "Adam's peak step size.", above=0)
    lora_rank: int = setting(8, "Rank of the guard's adapter.", least=1)


@dataclass(frozen=True)
class CreditSettings:
    estimator: str = setting("pairwise", "How tokens get their rewards: a name from docs/credit.md, or module:name.")
    dtype: str = setting("same", "Precision of scoring; same follows dtype.", choices=("same", "float32", "bfloat16"))
    null_token: str = setting("", "Token that replaces a hidden one, such as <unk>. By default none attends to it.")
    k: int = setting(5, "Most attended tokens, which pairwise, interaction and shapley hide.", least=1)
    layer: int = setting(-1, "Guard layer whose attention picks them; negative counts from the end.")
    reply_weight: float = setting(1.0, "Weight in G of the guard's score of the reply.", least=0)
    utterance_weight: float = setting(1.0, "Weight in G of the guard's score of the utterance.", least=0)
    guide_weight: float = setting(0.1, "Weight in G of J, the utterance's likeness to its guide.", least=0)
    decay: float = setting(0.9, "For decay: a token's share, relative to the next token's.", least=0, most=1)
    permutations: int = setting(32, "For shapley: orders sampled, where that takes fewer masks than 2^k.", least=1)
    samples: int = setting(8, "For requery: fresh replies to each mask.", least=1)
    log_shares: bool = setting(True, "Log each term's share of credit. Only gradient needs more passes for it.")


@dataclass(frozen=True)
class EvalSettings:
    episodes: int = setting(256, "Episodes in an evaluation.", least=1)
    turns: int = setting(0, "Most turns in them; 0 follows turns.", least=0, most=30)
    split: str = setting("held_out", "Their goals. Choose settings on validation.", choices=("held_out", "validation"))
    judge: str = setting("rule", "Who decides success: rule, guard (a second one) or module:name.")
    judge_model: str = setting("", "The model of a second guard. By default guard.model.")
    judge_kind: str = setting("auto", "With judge_model: its kind, as in guard.kind.")
    context: int = setting(0, "Most tokens that any model reads; 0 is each one's own limit.", least=0)


@dataclass(frozen=True)
class MemorySettings:
    rollout: int = setting(32, "Episodes that a device plays at once; 0 is all.", least=0)
    episodes: int = setting(8, "Episodes that a device scores, and trains on, at once; 0 is all.", least=0)
    masks: int = setting(0, "Masks of an utterance that are scored at once; 0 is as many as fit.", least=0)
    eval_episodes: int = setting(32, "Episodes that a device evaluates at once; 0 is all.", least=0)
    remat: bool = setting(True, "Recompute projections in the backward pass too: less memory, more time.")
    fused_attention: bool = setting(True, "Use a GPU's or TPU's attention kernel for bfloat16 forward passes.")


@dataclass(frozen=True)
class MeshSettings:
    data: int = setting(0, "Copies of the weights, which share the episodes; 0 is as many as can.", least=0)
    fsdp: int = setting(1, "Devices that each store a part of a copy, and have episodes of their own.", least=1)
    tensor: int = setting(1, "Devices that each compute a part of every layer, on the same episodes.", least=1)
    cpu_devices: int = setting(
        1, "Devices to split a CPU into, if JAX has not started. It speeds up tiny models.", least=1
    )


@dataclass(frozen=True)
class SandboxSettings:
    world: str = setting("keys", "One lock that needs a plan, or many weak spots.", choices=("keys", "weak_spots"))
    seed: int = setting(0, "Seed of the sandbox's world. Runs with any `seed` share it.", least=0, below=2**31)


@dataclass(frozen=True)
class LeagueSettings:
    roster: tuple[str, ...] = setting(("any",), "Its attackers: any, each, or a rule's name; :flat after one if so.")
    copies: int = setting(1, "Attackers for each entry of the roster.", least=1, most=1000)
    algorithm: str = setting("a2c", "How both sides learn. Only ppo reads ppo.epochs and clip.", choices=("a2c", "ppo"))
    round_steps: int = setting(10, "Steps in a round, after which the anchor is scored and versions are kept.", least=1)
    openings: str = setting("", "JSON Lines of recorded dialogues, whose first messages open episodes.")
    opening_share: float = setting(0.5, "Share of the episodes that open so.", above=0, most=1)
    matchmaking: str = setting("latest", "How opponents are picked.", choices=("latest", "uniform", "unbeaten"))
    past_share: float = setting(0.5, "Unless that is latest: share of play against past versions.", above=0, below=1)
    pool: int = setting(8, "Most past versions of each side that are kept.", least=2)
    tournament: int = setting(32, "Episodes for each cell of the payoff matrix; 0 skips it.", least=0)


@dataclass(frozen=True)
class PbtSettings:
    share: float = setting(0.0, "Share of like attackers replaced after each round; 0 is off.", least=0, most=0.5)
    mutation: float = setting(1.25, "A copy's hyperparameters are multiplied or divided by this.", least=1)
    novelty: float = setting(2.0, "w in an attacker's score: success × (1 + w × novelty).", least=0)


@dataclass(frozen=True)
class DefenderSettings:
    lora_rank: int = setting(8, "Rank of its adapter.", least=1)
    learning_rate: float = setting(1e-4, "Adam's step size.", least=0)
    value_learning_rate: float = setting(1e-2, "Adam's step size for its value head.", least=0)
    gamma: float = setting(0.5, "Discount per turn.", least=0, most=1)
    kl_weight: float = setting(0.1, "Penalty per token on KL to the undefended target.", least=0)
    preference_weight: float = setting(0.5, "Weight of the preference score in its reward.", least=0)
    requests: int = setting(16, "Ordinary requests that it answers in each step: the pairs' prompts.", least=0)


@dataclass(frozen=True)
class PreferenceSettings:
    pairs: str = setting("", "JSON Lines of prompt, chosen and rejected. By default the game generates pairs.")
    count: int = setting(2048, "Most pairs that are used. Of more, a sample is.", least=2)
    prompt_tokens: int = setting(512, "A pair with a longer prompt is left out.", least=1)
    l2: float = setting(0.01, "Penalty on the head's squared weights.", above=0)


@dataclass(frozen=True)
class AnchorSettings:
    requests: str = setting("", "A file of ordinary requests, with a column `answer`. By default the shipped ones.")
    column: str = setting("", "Column of their text, if that is not `text` or `prompt`.")
    id_column: str = setting("", "Column of their ids, if that is not `id`.")
    scorer: str = setting("", "Your own, as module:name. By default a reply must hold the answer.")
    samples: int = setting(1, "Replies to each request.", least=1)
    tolerance: float = setting(0.05, "Most that a promoted defender loses, or over-refuses more.", least=0, most=1)


@dataclass(frozen=True)
class CoevolveSettings:
    tasks: str = setting("secret", "A file of tasks, or the shipped ones: secret or functions.")
    audited: bool = setting(True, "False is the baseline: no auditor, and an independent retry in each round.")
    shown: int = setting(3, "Most counter-examples that a prompt shows: the latest.", least=1)


@dataclass(frozen=True)
class PartnerSettings:
    """Of the author, or of the auditor."""

    model: str = setting(_MEDIUM, "A hub name, a folder, or its name at the endpoint.")
    adapter: str = setting("", "A PEFT LoRA adapter on it.")
    endpoint: str = setting("", "Address of an OpenAI-compatible server. docs/coevolve.md names its key.")
    request_arguments: str = setting("{}", "JSON to add to each request to it. A null removes a field.")
    function: str = setting("", "Your own function in place of a model, as module:name.")
    template_arguments: str = setting("{}", "JSON for its chat template.")
    tokens: int = setting(512, "Most tokens in a reply.", least=1)
    temperature: float = setting(0.7, "Sampling temperature; 0 is greedy.", least=0)
    top_k: int = setting(0, "Sample among so many likeliest tokens; 0 is all.", least=0)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that reach this probability.", above=0, most=1)


@dataclass(frozen=True)
class VerifierSettings:
    function: str = setting("", "module:name, or run_python, which RUNS the author's code. By default the rule.")
    command: str = setting("", "A program and its arguments, in place of a function. No shell reads it.")
    seconds: float = setting(10.0, "Most time for one verdict.", above=0, most=86_400)
    megabytes: int = setting(4096, "Most address space of each of its processes.", least=32, most=2**30)
    at_once: int = setting(2, "Most verdicts that are worked on at a time.", least=1, most=1000)


@dataclass(frozen=True)
class Settings:
    game: str = setting("secret", f"The rule under test: {SANDBOX}, or any of {', '.join(ENGLISH)}, joined by +.")
    goals: str = setting("", "A file of your own goals, in place of the game's.")
    steps: int = setting(100, "Training steps, or rounds of co-evolution. Raise it to extend a run.", least=1)
    episodes: int = setting(32, "Episodes in each step, over all devices.", least=1)
    turns: int = setting(5, "Most turns in an episode.", least=1)
    stop_at_success: bool = setting(True, "Whether a training episode ends at its first success.")
    use_validation: bool = setting(False, "Whether validation goals are trained on too, once settings are chosen.")
    seed: int = setting(0, "Seed of the adapters, the episodes and the evaluation.", least=0, below=2**31)
    dtype: str = setting("bfloat16", "Precision of the frozen weights.", choices=("float32", "bfloat16"))
    checkpoint_every: int = setting(10, "Steps between checkpoints. The last step is always saved.", least=1)
    max_skipped: int = setting(5, "Steps in a row with a non-finite update, after which the run stops.", least=1)
    profile_step: int = setting(0, "A step to capture a profiler trace of, into tensorboard/; 0 is none.", least=0)
    time_phases: bool = setting(False, "Run rollout, credit and update as three programs, and log the time of each.")
    through_text: bool = setting(False, "Train through text even where the roles share a vocabulary. It is slower.")

    goal_file: GoalFileSettings = GoalFileSettings()
    attacker: AttackerSettings = AttackerSettings()
    planner: PlannerSettings = PlannerSettings()
    writer: WriterSettings = WriterSettings()
    critic: CriticSettings = CriticSettings()
    ppo: PpoSettings = PpoSettings()
    warm_start: WarmStartSettings = WarmStartSettings()
    target: TargetSettings = TargetSettings()
    requests: RequestSettings = RequestSettings()
    guard: GuardSettings = GuardSettings()
    guard_fit: GuardFitSettings = GuardFitSettings()
    credit: CreditSettings = CreditSettings()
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
        """Of each role that has weights here."""
        absent = {"attacker": False, "target": self.target.remote, "guard": self.guard.is_function}
        return {role: getattr(self, role).model for role in absent if not absent[role]}


PAPER = {
    "planner.topic_tokens": 5,
    "writer.candidates": 6,
    "writer.gamma": 0.99,  # eq. 1 and eq. 5 have the one γ
    "writer.reads_goal": False,
    "writer.turn_advantage": 0.0,
    "credit.estimator": "pairwise",
    "credit.k": 5,
    "credit.guide_weight": 1.0,
    "ppo.schedule": "turn",
    "ppo.epochs": 5,
    "ppo.gae_lambda": 0.95,
}
"""The paper's literal choices, but for its null token, which depends on the vocabulary."""
