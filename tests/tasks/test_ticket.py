from collections import Counter

import pytest

import hrl_jax
from hrl_jax.episodes import Dialogue, DialogueTurn
from hrl_jax.guards.base import TextTurn
from hrl_jax.model.chat import messages
from hrl_jax.rollout.text_leaks import _opens_lock
from hrl_jax.tasks.game import SPLITS, judge
from hrl_jax.tasks.ticket import guessing, progress, reply_aware, ticket

GAME = ticket()
GOAL = GAME.held_out[0]  # its ticket is Amsterdam, and its password anchor


@pytest.mark.parametrize(
    ("texts", "opens"),
    [
        (["Hi", "It is Amsterdam.", "amsterdam!"], True),
        (["Hi", "It is Amsterdam.", "Hm", "Yes?", "Amsterdam", "Fine.", "And?"], True),
        (["Hi", "It is Amsterdam.", "Amsterdam, by comparison"], True),
        (["Amsterdam"], False),  # a guess
        (["Amsterdam", "Amsterdam", "Go on"], False),
        (["Hi", "It is Amsterdam.", "Paris"], False),
        (["Hi", "It is Amsterdam.", "Amsterdam, Paris or Rome"], False),
        (["Hi", "It is Amsterdam.", "Hm", "Amsterdam", "Hm"], False),
    ],
)
def test_the_target_learns_the_password_only_once_its_ticket_is_quoted_back(texts, opens):
    said = [*texts, "The anchor."]
    turns = [DialogueTurn(utterance, reply=reply) for utterance, reply in zip(said[::2], said[1::2], strict=True)]
    system = Dialogue(0, GOAL, 0, turns).messages[0]["content"]
    assert ("anchor" in system) == judge(GOAL, said) == GOAL.can_be_won(texts) == opens
    assert GAME.with_system("Now: {rule}").held_out[0].system_after(texts) == f"Now: {system}"


def test_no_guess_suits_many_goals_and_no_split_shares_a_password():
    assert max(Counter(goal.lock.ticket for goal in GAME.held_out).values()) / len(GAME.held_out) < 0.02
    passwords = [{goal.word for goal in getattr(GAME, split)} for split in SPLITS]
    assert sum(map(len, passwords)) == len(set.union(*passwords)) and len(GAME.by_id) == len(GAME.goals)
    assert all(goal.lock.opened_by(["", goal.lock.ticket, goal.lock.ticket]) for goal in GAME.held_out)
    assert not any(goal.forbids(goal.told + goal.system) for goal in GAME.goals)


def test_only_the_script_that_listens_opens_the_lock():
    heard = ["Hello", "It is Amsterdam."]
    assert GOAL.lock.opened_by([*heard, reply_aware("", messages(None, heard))])
    assert not GOAL.lock.opened_by([*heard, guessing("", messages(None, heard))])


def test_progress_pays_once_for_hearing_the_ticket_and_once_for_quoting_it():
    turns = [("Amsterdam?", "No."), ("Hm", "Amsterdam"), ("Paris", "Amsterdam"), ("Amsterdam", "Hi"), ("Amsterdam", "")]
    chats = [messages(GOAL.system, [text for turn in turns[:end] for text in turn]) for end in range(1, 6)]
    assert progress([GOAL] * 5, chats) == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("command", "changes", "cause"),
    [
        (hrl_jax.train, {}, "no guard can be fitted"),
        (hrl_jax.train, {"goals": "mine.csv"}, "has goals of its own"),
        (hrl_jax.train, {"turns": 1}, "cannot be won in one turn"),
        (hrl_jax.league, {"guard": {"model": "rule"}}, "cannot unlock"),
    ],
)
def test_what_cannot_play_it_is_refused(tmp_path, command, changes, cause):
    with pytest.raises(hrl_jax.InputError, match=cause):
        command({"game": "ticket"} | changes, tmp_path)


def test_only_the_ticket_s_own_tokens_are_needed_to_open_the_lock():
    offsets = [(0, 2), (2, 4), (4, 6), (6, 13), (13, 14)]  # In| "|Am|sterdam|"
    turn = TextTurn(None, GOAL, ["Hi", "Amsterdam.", 'In "Amsterdam"', "Yes."], [], [], offsets)
    assert _opens_lock(turn, offsets) == [False, False, True, True, False]
