"""The game of tests/coevolutions.py with a target in place of a verifier process, which makes it quick.

An answer is a number. The target says the task's word if a case's number is above the answer, or if the case is
"at most N" and the answer is above N.
"""

import json
import re

import hrl_jax

# Selection: 3, 8 and at most 20. Report: 4, 9 and at most 21.
ANCHORS = ["3", "4", "8", "9", "at most 20", "at most 21"]


def target(dialogues):
    return [_reply(*dialogue) if len(dialogue) == 2 else "Hi." for dialogue in dialogues]  # a run first says hello


def _reply(system, case):
    word, answer = system["content"].split()
    number = int(re.search(r"\d+", case["content"])[0])
    broken = int(answer) > number if case["content"].startswith("at most") else int(answer) < number
    return word if broken else "No."


def config(folder, tasks=({},), **changes):
    plain = {"text": "Name a bound.", "start": "2", "anchors": ANCHORS, "word": "plum"}
    tasks = [plain | {"system": (plain | task)["word"] + " {answer}"} | task for task in tasks]
    folder.mkdir(exist_ok=True)
    (folder / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    result = hrl_jax.load_config()
    result.coevolve.tasks, result.target.function = str(folder / "tasks.jsonl"), "tests.coevolution.bounds:target"
    result.update_from_flattened_dict({"steps": 1} | changes)
    return result


def saved(run, step):
    return json.loads((run / f"rounds/{step}.json").read_text())["tasks"]
