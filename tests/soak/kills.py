"""The soak of the disk tier: the server is killed in the middle of its traffic, and starts again on the same files.

Each life first answers the requests of the last one again, and a server without a prefix cache must give the same
replies. Between two lives some files are damaged, and the adapter `SWAPPED` gets other weights under its old name.
"""

import asyncio
import random
from contextlib import suppress

import aiohttp

from soak.client import send
from soak.mix import FIXED, FLEETING, SWAPPED, make_round, make_witness
from soak.rounds import DISK_GB, NUM_CLIENTS, Soak

NUM_WORDS = (20, 50)  # of an opening, so that most prompts are worth looking up on disk
DAMAGED_SHARE = 0.05
EVENTS = (
    "tokens from disk",
    "tokens from the last life",
    "damaged files",
    "requests cut off by a kill",
    "compared after a kill",
)


def soak_with_kills(settings, start, disk_flags, folder, adapters, report, log):
    rng, asks = random.Random(f"{settings.seed}/kills"), []
    with start("--disable-radix-cache") as cold_server:
        for number in range(settings.kills + 1):
            with start(*disk_flags) as server:
                life, cold = (Soak(settings, each, adapters, log, report) for each in (server, cold_server))
                asks = asyncio.run(live(life, cold, number, asks, rng))
            files = [path for path in folder.glob("radixlm-kv/*/*") if path.exists()]
            if (num_bytes := sum(path.stat().st_size for path in files)) > DISK_GB * 10**9:
                life.fail("storage", f"the disk tier takes {num_bytes} bytes")
            for path in rng.sample(files, int(DAMAGED_SHARE * len(files))) if number else ():  # spares one witness
                damage(path, rng.choice(files), rng)
                report.counts["damaged files"] += 1
            log(f"life {number + 1}: {report.counts['compared after a kill']} replies compared, {len(files)} files")
        cold.check_log()
    for name in EVENTS:
        if not report.counts[name]:
            life.fail("coverage", f"never happened: {name}")


async def live(life, cold, number, earlier, rng):
    """Returns the requests that it began before it was killed."""
    async with life.connect(), cold.connect():
        for name in *FIXED, *FLEETING, SWAPPED:
            await asyncio.gather(life.load(name, number), cold.load(name, number))
        life.counts["tokens from the last life"] += await life.count_cached(make_witness(f"Life {number}. " * 30))
        await life.send(make_witness(f"Life {number + 1}. " * 30))
        await ask_again(life, cold, earlier)
        await life.check_pool_is_whole()
        life.check_log()
        if number == life.settings.kills:
            return []
        return await die_in_traffic(life, rng)


async def ask_again(life, cold, asks):
    """The first few go alone to empty memory, where any hit is from disk. The rest go together."""
    replies, num_alone = [], len(asks) // 4
    for ask in asks[:num_alone]:
        await life.call("POST", "/flush_cache")
        replies.append(reply := await life.send(ask))
        if reply and len(reply.choices) == 1 and not reply.counts["retractions"]:
            life.counts["tokens from disk"] += reply.counts["cached tokens"]
    room = asyncio.Semaphore(NUM_CLIENTS)

    async def ask_in_turn(ask):
        async with room:
            return await life.send(ask)

    replies += await asyncio.gather(*map(ask_in_turn, asks[num_alone:]))
    for ask, reply in zip(asks, replies, strict=True):
        if reply and reply.status == 200:
            await cold.compare(ask, reply, ask.features & {"adapter", "picture"}, "compared after a kill")


async def die_in_traffic(life, rng):
    count = life.settings.round_requests * 2 // 3
    queue, begun = iter(make_round(rng, count, not life.settings.deterministic, NUM_WORDS)), []
    fatal, victim = rng.randrange(count * 3 // 4, count), rng.choice([life.server.process, life.server.worker])

    async def be_client():
        for ask in queue:
            if len(begun) > fatal:
                return
            if len(begun) == fatal:
                victim.kill()
                life.counts["kills"] += 1
            begun.append(ask)
            status = 500
            with suppress(aiohttp.ClientError):
                status = (await send(life.session, ask, next(life.rids))).status
            life.counts["requests cut off by a kill"] += status >= 500

    await asyncio.gather(*(be_client() for _ in range(NUM_CLIENTS)))
    return [ask for ask in begun if ask.conduct == "reads"]


def damage(path, other, rng):
    content = bytearray(path.read_bytes() or b"?")
    place = rng.randrange(len(content))
    flipped = content[:place] + bytes([content[place] ^ 64]) + content[place + 1 :]
    torn = content[:place]
    path.write_bytes(rng.choice([torn, torn.ljust(len(content), b"\0"), flipped, other.read_bytes()]))
