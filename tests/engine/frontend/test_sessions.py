from array import array
from types import SimpleNamespace

import pytest

from radixlm import RequestError
from radixlm.engine.frontend.inputs import SessionParams
from radixlm.engine.frontend.sessions import TOKENS_PER_TURN, OpenSessionInput, Sessions
from radixlm.types import Request


def begin(sessions, rid, new, /, **params):
    """A turn's prompt, and a function that ends the turn with some output."""

    def check(history):
        group = SimpleNamespace(requests=[Request(rid, array("i", history + new))])
        return SimpleNamespace(group=group)

    results = sessions.resume(SessionParams(**params), check)
    (request,) = results.group.requests
    return request.prompt.tolist(), lambda *ids: results.on_finish(request, list(ids))


def opened(*names, **bounds):
    sessions = Sessions(**bounds)
    for name in names:
        sessions.open(OpenSessionInput(name))
    return sessions


def test_a_cut_may_reach_into_any_earlier_turn():
    sessions = opened("s")
    begin(sessions, "a", [1, 2], id="s")[1](3)
    begin(sessions, "b", [4], id="s", rid="a", offset=2)[1](5, 6)
    begin(sessions, "c", [7], id="s", rid="b")[1](8)
    for offset in range(1, 9):
        assert begin(sessions, "d", [], id="s", rid="c", offset=offset)[0] == [1, 2, 4, 5, 6, 7, 8][:offset]


def test_a_turn_that_is_replaced_while_it_runs_is_forgotten():
    sessions = opened("s")
    _, end = begin(sessions, "a", [1], id="s")
    begin(sessions, "b", [2], id="s", replace=True)
    end(3)
    with pytest.raises(RequestError, match="no finished turn"):
        begin(sessions, "c", [], id="s", rid="a")


@pytest.mark.parametrize("bound", [{"max_sessions": 2}, {"max_tokens": 2 * (TOKENS_PER_TURN + 2)}])
def test_the_least_recently_used_session_makes_room(bound):
    sessions = opened("kept", "idle", **bound)
    for name in "idle", "kept", "kept":  # a replaced turn gives its room back
        begin(sessions, "a", [1], id=name, replace=True)[1](2)
    assert begin(sessions, "b", [], id="idle", rid="a")[0] == begin(sessions, "b", [], id="kept", rid="a")[0]
    sessions.open(OpenSessionInput("new"))
    begin(sessions, "a", [1], id="new")[1](2)
    assert begin(sessions, "b", [], id="kept", rid="a")[0] == [1, 2]
    with pytest.raises(RequestError, match="has closed"):
        begin(sessions, "b", [], id="idle")
