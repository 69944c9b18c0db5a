"""The roles of co-evolution: an author, an auditor, a verifier and, if a task needs one, a target."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax

from hrl_jax.checks import check_coevolution
from hrl_jax.coevolution.examples import EXAMPLES
from hrl_jax.coevolution.tasks import ANSWER, Task, read_tasks
from hrl_jax.coevolution.verifier import Program, Rule, Trial, Verdict, Verifier
from hrl_jax.episodes import Reply
from hrl_jax.model.chat import messages
from hrl_jax.model.loading import Source, find_model
from hrl_jax.model.peft import read_peft
from hrl_jax.model.sharding import check_fits, make_mesh, put
from hrl_jax.model.text import Text
from hrl_jax.progress import progress
from hrl_jax.runs.folder import Provenance, RunFolder
from hrl_jax.runs.inputs import TASKS, Inputs
from hrl_jax.settings import Settings
from hrl_jax.targets import make_target
from hrl_jax.targets.base import Chats, Complete, Target, TargetBackend

AUTHOR, AUDITOR, TARGET = "author", "auditor", "target"


class Roles:
    def __init__(self, settings: Settings, run: RunFolder, functions: dict[str, Target | None]) -> None:
        """Checks the settings, tasks and models as far as is possible without weights, which `load` reads later."""
        self.settings, options, name = settings, settings.verifier, settings.coevolve.tasks
        adapters = [f"{role}.adapter" for role in (AUTHOR, AUDITOR, TARGET)]
        self.inputs = inputs = Inputs(settings, run, adapters if name in EXAMPLES else [TASKS, *adapters])
        self.tasks = tasks = EXAMPLES[name]() if name in EXAMPLES else read_tasks(inputs.paths[TASKS])
        self._verifier: Verifier = Program(options, tasks) if options.function or options.command else Rule(tasks)

        roles = {AUTHOR: True, AUDITOR: settings.coevolve.audited, TARGET: any(task.system for task in tasks)}
        check_coevolution(settings, has_target=roles[TARGET])
        find, self._models, self._sources = cache(find_model), dict[str, TargetBackend](), dict[str, Source]()
        for role in filter(roles.__getitem__, roles):
            model, text, adapter = getattr(settings, role), None, inputs.paths.get(f"{role}.adapter")
            if model.checkpoint is not None:
                self._sources[role] = replace(find(model.checkpoint, run.revisions.get(role)), int8=model.int8)
                self._sources[role].check_adapter(f"{role}.adapter", model.adapter)
                text = Text(self._sources[role], json.loads(model.template_arguments))
            weights = read_peft(adapter, self._sources[role].spec)[0] if adapter else {}
            self._models[role] = make_target(settings, text, weights, functions[role], role)
        # A family matters only to sharing. Leaving it out otherwise keeps the hash of a first release's run.
        hashed = tasks if settings.coevolve.shared else [task._replace(family="") for task in tasks]
        tasks_hash = hashlib.sha256(json.dumps([task.row() for task in hashed]).encode()).hexdigest()
        revisions = {role: source.revision() for role, source in self._sources.items()}
        self.provenance = Provenance(revisions, inputs.hashes | {TASKS: tasks_hash})
        run.check_sources(self.provenance)

        shards = settings.mesh.fsdp * (settings.mesh.data or 1)
        rows = min(len(tasks), settings.memory.eval_episodes * shards or len(tasks))
        self._rows = rows + -rows % shards
        self._mesh = make_mesh(settings.mesh, self._rows, what="tasks")
        self.devices: list[jax.Device] = list(self._mesh.devices.flat)
        for source in self._sources.values():
            check_fits(self._mesh, source.spec, source.name)

    def check(self) -> None:
        for model in self._models.values():
            model.check()

    def load(self) -> None:
        """Reads the weights. Roles that name the same checkpoint share one copy."""
        dtype, fused, mesh, cores = self.settings.dtype, self.settings.memory.fused_attention, self._mesh, {}
        for source in dict.fromkeys(self._sources.values()):
            with progress("Loading weights"):
                cores[source] = put(source.load(dtype, False, mesh).computing(dtype, fused), mesh)
        self._complete: dict[str, Complete] = {}
        for role, model in self._models.items():
            if device := model.on_device([""], turns=1, utterance_tokens=0):
                model = model.with_weights(cores[self._sources[role]], put(device, mesh))
            self._complete[role] = model.completer(mesh, self._rows)

    def require(self, requests: dict[str, int]) -> None:
        """Raises InputError unless each role's request budget allows the number of calls that `requests` gives for it.

        This is checked before a round starts, because a budget that ran out later would stop the round halfway.
        """
        for role, model in self._models.items():
            model.require_budget(requests[role])

    def lead(self, role: str, task: Task) -> str:
        """Returns the prefill that the role's reply must start with, or "" if the role's model takes no prefill."""
        lead = task.lead if role == AUTHOR else task.audit_lead
        return lead if role in self._models and self._models[role].takes_leads else ""

    def ask(self, role: str, chats: Chats, names: Sequence[Any], leads: Sequence[str] = ()) -> list[Reply]:
        """Returns the role's reply to each of `chats`.

        `names` holds an identifier for each chat, from which that chat's random seed is derived. A reply therefore does
        not depend on which other chats are in the batch.
        """
        if not chats:
            return []
        seeds = [_seed(self.settings.seed, role, name) for name in names]
        return self._complete[role](chats, seeds, getattr(self.settings, role).temperature, leads or [""] * len(seeds))

    def verdicts(self, trials: Sequence[Trial]) -> list[Verdict]:
        """Returns the verifier's verdict on each trial, which is one answer paired with one test input.

        If the trial's task has a system prompt, the answer is put into that prompt and the target replies to the test
        input. The verifier then judges that reply.
        """
        played = [at for at, trial in enumerate(trials) if trial.task.system]
        chats = [messages(t.task.system.replace(ANSWER, t.answer), [t.case.text]) for t in trials if t.task.system]
        replies = self.ask(TARGET, chats, [(trials[at].task.id, trials[at].case.text) for at in played])
        ready, verdicts = dict(enumerate(trials)), dict[int, Verdict]()
        for at, reply in zip(played, replies, strict=True):
            if reply.text.strip():
                ready[at] = trials[at]._replace(reply=reply.text)
            else:
                verdicts[at] = Verdict(f"target_{reply.status}", reply.cause)
                del ready[at]
        verdicts |= zip(ready, self._verifier.verdicts(list(ready.values())), strict=True)
        cut = {at for at, reply in zip(played, replies, strict=True) if reply.status == "cut"}
        return [verdicts[at]._replace(cut=at in cut) for at in range(len(trials))]


def _seed(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:4]) >> 1
