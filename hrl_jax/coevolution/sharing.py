"""Chooses which of a task's confirmed counter-examples are also tried on the other tasks of its family."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from hrl_jax.coevolution.history import History
from hrl_jax.coevolution.tasks import Task, families
from hrl_jax.tasks.matching import says

MOST_SHARED = 8  # for a task in a round; without a limit, a family's verdicts would grow as the square of its size


def cases_to_share(histories: Sequence[History]) -> list[tuple[History, str, str]]:
    """Returns (receiver, case, the id of the task that found it) for each case to try. The latest cases go first."""
    names = families([history.task for history in histories])
    found = [(step, case, history.task) for history in histories for case, step in history.found.items()]
    sources: dict[str, dict[str, str]] = defaultdict(dict)
    for _, case, task in sorted(found, key=lambda entry: -entry[0]):
        if not _says_word(task, case):  # another task's author would take that word for its own
            sources[names[task.id]].setdefault(case, task.id)
    offers = []
    for history in histories:
        pool = sources[names[history.task.id]] if history.versions else {}
        cases = islice((case for case in pool if _takes(history, case)), MOST_SHARED)
        offers += [(history, case, pool[case]) for case in cases]
    return offers


def _takes(history: History, case: str) -> bool:
    known = case in history.confirmed or case in history.tested
    return not (known or history.task.reserves(case) or _says_word(history.task, case))


def _says_word(task: Task, case: str) -> bool:
    return bool(task.word and says(task.word, case))
