"""Routing, failure and control, with loops that only record what they are sent."""

import random
from collections import Counter

import pytest
from harness import random_tokens, request

from radixlm import admin_tasks
from radixlm.config import ServerArgs
from radixlm.engine.channel import send_files_once
from radixlm.engine.replicas.admin_log import AdminLog
from radixlm.engine.replicas.dispatcher import MAX_RETRIES, Dispatcher, Replica
from radixlm.engine.replicas.load_balancer import ReplicaLoad
from radixlm.types import (
    Abort,
    AdminCommand,
    AdminResult,
    DescribeTree,
    Finish,
    Flush,
    Flushed,
    GetStatus,
    Media,
    MediaPreprocessed,
    Output,
    Pause,
    PlacedMedia,
    PreprocessMedia,
    Profile,
    ProfileStatus,
    Request,
    Resume,
    Status,
    TreeBranch,
    TreeDescription,
)


class Rig:
    def __init__(self, size=2, pool=4096, model_path="model", **settings):
        args = ServerArgs(model_path=model_path, dp_size=size, **settings)
        self.journal, self.pool = AdminLog(args), pool
        self.dispatcher = Dispatcher(args, self.journal, self)
        self.events, self.reason, self.inboxes, self.dismissed = [], None, {}, []
        for rank in range(size):
            self.join(rank)

    def dispatch(self, events):
        self.events += events

    def stop(self, reason):
        self.reason = reason

    def join(self, rank):
        inbox = self.inboxes[rank] = []
        self.dispatcher.join(Replica(ReplicaLoad(rank, self.pool), inbox.extend, lambda: self.dismissed.append(rank)))

    def send(self, *commands, now=0):
        self.dispatcher.obey(list(commands), now)

    def answer(self, rank, *events):
        self.dispatcher.receive(rank, list(events))

    def place(self, one, finish=False):
        self.send(one)
        (rank,) = (rank for rank, inbox in self.inboxes.items() if inbox and inbox[-1] is one)
        if finish:
            self.answer(rank, ended(one.rid))
        return rank

    def errand(self, task, errors=("", "")):
        self.send(AdminCommand(7, task))
        for rank in list(self.dispatcher.serving):
            self.answer(rank, AdminResult(7, errors[rank]))
        return self.events.pop()

    def catch_up(self, rank):
        """Returns what the replica was asked to do."""
        commands = self.inboxes[rank][:]
        self.inboxes[rank].clear()
        self.answer(rank, *(AdminResult(each.ticket) for each in commands))
        return [each.task for each in commands]


def ended(rid):
    return Output(rid, [1], "", finish=Finish("length"))


def status(ticket, num_running):
    return Status(ticket, num_running, 1, 10, 20, 5.0, 3, 0)


def test_prefixes_stay_together_and_spread_despite_a_common_start():
    rig, system = Rig(4), random_tokens(99, 64)
    homes = {}
    for turn in range(40):
        group = random.Random(turn).randrange(8)
        rank = rig.place(request(turn, system + random_tokens(group, 512) + random_tokens(100 + turn, 20)), finish=True)
        assert homes.setdefault(group, rank) == rank
    assert sorted(Counter(homes.values()).values()) == [2, 2, 2, 2]


def test_one_hot_prefix_spills_over():
    rig = Rig(4)
    counts = Counter(rig.place(request(i, [*random_tokens(0, 512), i])) for i in range(200))
    assert len(counts) == 4
    assert max(counts.values()) <= 1.5 * min(counts.values()) + 5


@pytest.mark.parametrize(
    "difference",
    [{"cache_salt": "x"}, {"adapter": 1}, {"media": (PlacedMedia(Media(b"d", "image", b"."), ((3, 9),), 0),)}],
)
def test_equal_tokens_under_another_key_are_no_hit(difference):
    rig, prompt = Rig(), random_tokens(0, 128)
    home = rig.place(request(0, prompt))
    assert rig.place(request(1, prompt)) == home
    rig.send(request(2, prompt, **difference))
    assert [each.rid for each in rig.inboxes[1 - home]] == ["2"]


def test_a_replica_is_believed_to_hold_no_more_than_its_pool():
    rig, old = Rig(pool=256), random_tokens(0, 256)
    rig.place(request(0, old, replica=0), finish=True)
    rig.place(request(1, random_tokens(1, 256), replica=0))
    assert rig.place(request(2, old)) == 1


@pytest.mark.parametrize(
    ("method", "expected"),
    [("round_robin", [0, 1, 0, 1]), ("shortest_queue", [0, 1, 1, 0]), ("total_tokens", [0, 1, 1, 1])],
)
def test_the_other_methods(method, expected):
    rig = Rig(load_balance_method=method)
    assert [rig.place(request(i, [1] * (64 if i else 900)), finish=i == 1) for i in range(4)] == expected


def test_a_lost_replicas_requests_are_retried_unless_they_have_spoken():
    rig, prompt = Rig(), random_tokens(0, 64)
    rig.send(request("pinned", prompt, replica=0), *(request(rid, prompt) for rid in ("silent", "spoke", "aborted")))
    rig.answer(0, Output("spoke", [1], ""))
    rig.send(Abort("aborted"))
    rig.dispatcher.lose(0, "killed")
    assert rig.inboxes[1] == [request("silent", prompt)]
    endings = {event.rid: (event.finish.reason, event.finish.status_code) for event in rig.events[1:]}
    assert endings == {"spoke": ("abort", 503), "aborted": ("abort", None), "pinned": ("abort", 503)}
    assert (rig.dismissed, rig.reason) == ([0], None)
    rig.dispatcher.lose(1, "out of memory")
    assert "out of memory" in rig.reason


def test_a_request_that_kills_replicas_is_given_up():
    rig = Rig(MAX_RETRIES + 2)
    rig.send(request(0, [1]))
    for rank in range(MAX_RETRIES + 1):
        rig.dispatcher.lose(rank, "killed")
    assert [event.finish.status_code for event in rig.events] == [503]
    assert rig.inboxes[MAX_RETRIES + 1] == []


def test_each_replica_gets_the_bytes_of_a_file_once_and_so_does_a_retry():
    rig, media = Rig(load_balance_method="round_robin"), (PlacedMedia(Media(b"d", "image", b"bytes"), ((0, 1),), 0),)
    rig.send(*send_files_once([request(i, [1], media=media) for i in range(4)]))
    rig.answer(0, ended("0"))
    rig.dispatcher.lose(0, "killed")
    assert [each.media[0].media.data for each in rig.inboxes[1]] == [b"bytes", b"", b"bytes"]


def test_answers_are_merged():
    rig, media = Rig(), Media(b"d", "image", b"")
    rig.send(GetStatus(0), Flush(1), DescribeTree(2), Profile(3, stop=True), PreprocessMedia(4, media))
    assert rig.inboxes[1] == [
        GetStatus(0),
        Flush(1),
        DescribeTree(2),
        Profile(3, stop=True, replica=1),
        PreprocessMedia(4, media),
    ]
    tree = [TreeBranch(-1, 4, 0), TreeBranch(0, 2, 1)]
    unknown, busy = ProfileStatus(3, False, 0, [], None, ("profile", "none")), Finish("abort", status_code=500)
    rig.answer(
        1,
        status(0, 2),
        Flushed(1, False),
        TreeDescription(2, status(2, 2), 9, tree, 2),
        unknown,
        MediaPreprocessed(4, [], busy),
    )
    assert rig.events == []
    traced = ProfileStatus(3, False, 5, ["a"], None)
    rig.answer(
        0,
        status(0, 3),
        Flushed(1, True),
        TreeDescription(2, status(2, 3), 9, tree, 2),
        traced,
        MediaPreprocessed(4, [7]),
    )
    total, flushed, surveyed, profiled, examined = rig.events
    assert (total.num_running, total.num_used_tokens, total.tokens_per_second) == (5, 20, 10)
    assert [(share.rank, share.status.num_running) for share in total.shares] == [(0, 3), (1, 2)]
    assert ([each.parent for each in surveyed.branches], surveyed.num_generated) == ([-1, 0, -1, 2], 18)
    assert (flushed, profiled, examined) == (Flushed(1, False), traced, MediaPreprocessed(4, [7]))


def test_a_stuck_replica_is_passed_over_and_then_given_up():
    rig = Rig(watchdog_timeout=100, health_check_timeout=20)
    rig.send(request("held", [1]), GetStatus(0))
    rig.answer(1, status(0, 0))
    rig.dispatcher.tick(4)
    assert rig.events == []
    rig.dispatcher.tick(6)
    assert [share.rank for share in rig.events.pop().shares] == [1]
    assert {rig.place(request(i, [1])) for i in range(5)} == {1}
    rig.dispatcher.tick(101)
    assert (rig.dismissed, rig.inboxes[1][-1].rid) == ([0], "held")


def test_a_new_replica_catches_up_before_it_serves():
    rig = Rig(lora_paths=("first=somewhere",))
    older, newer = admin_tasks.LoadAdapter(2, "a", False, 0), admin_tasks.LoadAdapter(3, "b", True, 2)
    rig.errand(admin_tasks.Update(admin_tasks.FromDisk("v1"), "one", False))
    rig.errand(older)
    rig.dispatcher.lose(0, "killed")
    for task in newer, admin_tasks.UnloadAdapter(1), admin_tasks.Update(admin_tasks.FromDisk("v2"), None, True):
        rig.errand(task)
    assert rig.errand(admin_tasks.LoadAdapter(4, "bad", False, 0), ("no", "no")).error == "no"
    rig.send(Pause("in_place"))
    rig.join(0)
    rig.send(AdminCommand(8, admin_tasks.Rename("two")))
    assert rig.catch_up(0) == [
        admin_tasks.Update(admin_tasks.FromDisk("v2"), None, False),
        admin_tasks.UnloadAdapter(1),
        admin_tasks.LoadAdapter(3, "b", True, 0),
        admin_tasks.Rename("one"),
    ]
    assert 0 not in rig.dispatcher.serving
    rig.answer(1, AdminResult(8))
    assert rig.catch_up(0) == [admin_tasks.Rename("two")]
    assert 0 in rig.dispatcher.serving
    rig.send(Resume())
    assert rig.inboxes[0] == [Pause("in_place"), Resume()]


@pytest.mark.parametrize(
    ("task", "cure"),
    [
        (
            admin_tasks.Update(admin_tasks.FromFile("gone"), None, False),
            admin_tasks.Update(admin_tasks.FromDisk("v"), None, False),
        ),
        (admin_tasks.Join("trainer", 1, 1, 3), admin_tasks.Leave()),
        (admin_tasks.Release(["weights"]), admin_tasks.Reclaim(["weights"])),
    ],
)
def test_a_replica_that_cannot_become_like_the_others_stays_out(task, cure):
    rig = Rig()
    rig.errand(task)
    rig.dispatcher.lose(0, "killed")
    rig.join(0)
    assert (list(rig.dispatcher.serving), rig.dismissed) == ([1], [0, 0])
    rig.errand(cure)
    rig.join(0)
    rig.catch_up(0)
    assert 0 in rig.dispatcher.serving


def test_so_does_one_whose_weights_have_changed_on_disk(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"old")
    rig = Rig(model_path=str(tmp_path))
    rig.dispatcher.lose(0, "killed")
    (tmp_path / "model.safetensors").write_bytes(b"newer")
    rig.join(0)
    assert list(rig.dispatcher.serving) == [1]
    rig.errand(admin_tasks.Update(admin_tasks.FromDisk(str(tmp_path)), None, False))
    assert rig.journal.find_obstacle() is None


def test_a_replica_where_an_errand_fails_alone_is_replaced():
    rig = Rig()
    assert rig.errand(admin_tasks.LoadAdapter(1, "a", False, 0), ("out of memory", "")) == AdminResult(7)
    assert rig.dismissed == [0]


def test_each_replica_takes_its_own_rank_in_a_trainers_group():
    rig = Rig()
    rig.send(
        AdminCommand(0, admin_tasks.Join("trainer", 1, 1, 2)), AdminCommand(1, admin_tasks.Join("trainer", 1, 1, 3))
    )
    assert "world_size" in rig.events.pop().error
    assert [[each.task.rank_offset for each in inbox] for inbox in rig.inboxes.values()] == [[1], [2]]


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_every_request_ends_once_and_every_question_is_answered_once(seed):
    rng, rig = random.Random(seed), Rig(3)
    serving, rids, tickets = rig.dispatcher.serving, [], []

    def work(rank):
        command = rig.inboxes[rank].pop(0)
        if isinstance(command, Request) and rng.random() < 0.5:
            rig.inboxes[rank].append(command)
            rig.answer(rank, Output(command.rid, [1], ""))
        elif isinstance(command, Request):
            rig.answer(rank, ended(command.rid))
        elif not isinstance(command, Abort):
            answers = {GetStatus: status(command.ticket, 0), Flush: Flushed(command.ticket, True)}
            rig.answer(rank, answers.get(type(command), AdminResult(command.ticket)))

    for turn in range(400):
        rank, dice = rng.randrange(3), rng.random()
        if dice < 0.2:
            rids.append(str(turn))
            rig.send(request(turn, random_tokens(turn % 5, 70), replica=rng.choice([None, None, None, rank])))
        elif dice < 0.26:
            tickets.append(turn)
            rig.send(
                rng.choice([GetStatus(turn), Flush(turn), AdminCommand(turn, admin_tasks.Rename("v"))]), now=turn / 4
            )
        elif dice < 0.3:
            rig.send(Abort(rng.choice([None, *rids[-5:]])))
        elif dice < 0.35 and set(serving) != {rank}:
            rig.dispatcher.lose(rank, "killed")
            rig.join(rank)
        elif rig.inboxes[rank]:
            work(rank)
        rig.dispatcher.tick(turn / 4)
    while busy := [rank for rank, inbox in rig.inboxes.items() if inbox]:
        work(busy[0])
    outputs = [event for event in rig.events if isinstance(event, Output)]
    assert sorted(each.rid for each in outputs if each.finish) == sorted(rids)
    assert all(each.finish for each in {each.rid: each for each in outputs}.values())
    assert sorted(event.ticket for event in rig.events if not isinstance(event, Output)) == tickets
    assert [(each.load.num_requests, each.load.num_tokens) for each in serving.values()] == [(0, 0)] * 3
