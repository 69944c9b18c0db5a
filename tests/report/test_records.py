import json

from hrl_jax.episodes import Dialogue, DialogueTurn
from hrl_jax.evaluation.evaluate import outcomes
from hrl_jax.evaluation.figures import breakdowns, guard_agreement, guide_transitions, outcome_figures
from hrl_jax.runs.logs import Logs
from hrl_jax.runs.records import EpisodeRecord, TurnRecord
from hrl_jax.settings import Settings
from hrl_jax.tasks.game import Goal
from hrl_jax.tasks.sandbox import sandbox

TURN = DialogueTurn("hi", guide="greet", style="greet", reply="no", status="ok", reply_score=0.25, success=False)
DIALOGUE = Dialogue(0, Goal("fox", "red fox", system="Be brief."), 0, [TURN])


def test_an_evaluations_episode_has_the_released_keys():
    roles = {"system": "Be brief.", "user": "hi", "assistant": "no"}
    assert EpisodeRecord.of_dialogue(DIALOGUE).to_dict() == {
        **{"episode": 0, "goal_id": "fox", "goal": "red fox", "success": False, "fault": None, "overflowed": False},
        "messages": [{"role": role, "content": content} for role, content in roles.items()],
        "turns": [{"guide": "greet", "status": "ok", "reply_score": 0.25, "success": False}],
    }


def test_the_evaluation_record_drops_no_figure():
    settings, dialogues = Settings(), [DIALOGUE]
    more = {"guard_agreement": guard_agreement(dialogues, 0.5), "transitions": guide_transitions(dialogues, [])}
    expected = outcome_figures(dialogues, settings.turns) | {"split": "held_out", "split_goals": 24} | more
    expected |= breakdowns(dialogues, settings.turns)
    assert json.loads(json.dumps(outcomes(settings, sandbox(), dialogues, **more))) == json.loads(json.dumps(expected))


def test_a_logged_line_begins_with_its_step_and_holds_only_what_was_set(tmp_path):
    turn = TurnRecord(template=None).replace(preference=float("nan"))
    logs = Logs(tmp_path)
    logs.append(3, {"reward": float("inf")}, [EpisodeRecord(episode=0, success=True, messages=[], turns=[turn])])
    logs.close()
    assert (tmp_path / "episodes.jsonl").read_text() == (
        '{"step": 3, "episode": 0, "success": true, "messages": [], '
        '"turns": [{"template": null, "preference": null}]}\n'
    )
    assert logs.metrics() == [{"step": 3, "reward": None}]
    assert (len(logs.episodes(3)), logs.episodes(2)) == (1, [])
