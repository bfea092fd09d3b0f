import asyncio

from radixlm.server import failure_pacing
from radixlm.server.failure_pacing import MAX_IN_A_ROW, FailurePacing


def list_statuses(requests):
    """Each request is its status and the seconds that it takes. They start together."""
    sent = []

    async def app(scope, receive, send):
        await asyncio.sleep(scope["seconds"])
        await send({"status": scope["status"]})

    async def send(message):
        sent.append(message["status"])

    async def run():
        paced = FailurePacing(app, 60)
        scopes = [{"method": "POST", "status": status, "seconds": seconds} for status, seconds in requests]
        await asyncio.wait_for(asyncio.gather(*(paced(scope, None, send) for scope in scopes)), 30)

    asyncio.run(run())
    return sent


def test_failures_wait_for_a_success_but_only_while_one_may_come(monkeypatch):
    monkeypatch.setattr(failure_pacing, "RETRY_SECONDS", 0)
    failures = [502] * MAX_IN_A_ROW
    assert list_statuses([(502, 0)] * 4 * MAX_IN_A_ROW + [(200, 0.2)]) == [*failures, 200, *failures * 3]
