"""The soak's rounds, and its checks.

A round is a burst of mixed traffic, with the clients of `abuse.py` beside it. The server is then left idle, its pages
and memory are read, and a sample of the burst's requests is sent again one at a time.
"""

import asyncio
import itertools
import os
import random
import re
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import aiohttp
import psutil
import torch
from adapting import make_adapter
from seeing import TEXT, Oracle
from serving import KEY, serve
from tiny import make_checkpoint

from soak import abuse
from soak.client import send
from soak.mix import FIXED, FLEETING, ROUTES, SWAPPED, make_round, make_witness

NUM_CLIENTS = 24
MIN_ROUNDS = 6
NUM_ADAPTERS = 7
DISK_GB = 0.03  # a few rounds fill it
DECODER = "radixlm.media.decoder_main"
MAX_GROWTH = 16 << 20  # bytes, of one process or of the GPU
# Where rounding may decide a token, a reply must be one that the request gives alone once each logit has moved by this.
NUDGE = 1e-3
NUM_NUDGES = 64  # one in four tips a given tie
LOGPROB_TOLERANCE = 10 * NUDGE  # which covers a nudge, at the mix's lowest temperature

EVENTS = (
    *("retractions", "evictions", "cached tokens", "accepted drafts", "adapter loads", "adapter unloads"),
    *("aborts", "disconnects in a stream", "disconnects while waiting", "slow readers", "refusals"),
    *abuse.EVENTS,
)
FEATURES = (
    *ROUTES,
    *("stream", "n > 1", "grammar", "stop string", "adapter", "picture", "logprobs", "prompt logprobs"),
    *("wide call", "ambiguous grammar", "many logprobs"),
    *("retractions", "cached tokens", "accepted drafts", "slow readers"),
)


@dataclass(frozen=True)
class Settings:
    minutes: float = 0
    seed: int = 0
    device: str = "cpu"
    deterministic: bool = False  # in bfloat16 and without pictures, as that mode needs on a GPU
    kills: int = 0  # with any, the server has a disk tier, and is killed so many times after the rounds
    round_requests: int = 200
    pool_tokens: int = 1024
    patience: float = 120  # seconds, after which a request hangs


@dataclass
class Report:
    failures: dict  # examples, by the name of the check
    counts: Counter
    memory: dict  # bytes after each round, by process
    largest_gap: float = 0.0  # between the logprobs of replies that count as equal


def soak(settings, log=print):
    with TemporaryDirectory() as name:
        model, adapters = Path(name, "model"), [Path(name, f"adapter-{number}") for number in range(NUM_ADAPTERS)]
        base = (
            make_checkpoint(model, max_position_embeddings=2048) if settings.deterministic else Oracle(model, "llava")
        )
        for number, folder in enumerate(adapters):
            modules = r"(?!.*vision_tower).*layers.*_proj"
            make_adapter(getattr(base, "model", base), folder, number, r=4 + 2 * number, target_modules=modules)
        flags = f"""
            --device {settings.device} --max-total-tokens {settings.pool_tokens} --schedule-conservativeness 0
            --max-running-requests 16 --chunked-prefill-size 64 --enable-metrics
            --speculative-algorithm NGRAM --speculative-num-draft-tokens 4 --disable-adaptive-speculation
            --enable-lora --max-lora-rank 16 --lora-target-modules all --max-loras-per-batch 3
            --dtype {"bfloat16 --enable-deterministic-inference" if settings.deterministic else "float32"}
        """
        disk = ["--hicache-storage-backend", "file", "--hicache-storage-dir", name, "--hicache-storage-size", DISK_GB]
        start = partial(serve, model, *flags.split())
        # By default glibc keeps up to 64 MiB of a thread's freed pictures and bodies for reuse, which is no leak.
        with patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_=str(1 << 20)), start(*disk * bool(settings.kills)) as server:
            report = asyncio.run(Soak(settings, server, adapters, log).run())
        if settings.kills:
            from soak.kills import soak_with_kills  # which builds on this module

            soak_with_kills(settings, start, disk, Path(name), adapters, report, log)
        return report


def find_growth(readings):
    """The first third is the warm-up. A peak is no growth: every reading of the last third must exceed its level."""
    third = len(readings) // 3
    return min(readings[-third:]) - readings[third] if third else 0


class Soak:
    def __init__(self, settings, server, adapters, log, report=None):
        self.settings, self.server, self.adapters, self.log = settings, server, adapters, log
        self.is_exact = settings.device == "cpu" or settings.deterministic
        self.report = report or Report(defaultdict(list), Counter(), defaultdict(list))
        self.counts = self.report.counts
        self.rids = map(str, itertools.count())

    def connect(self):
        headers, timeout = {"Authorization": f"Bearer {KEY}"}, aiohttp.ClientTimeout(total=self.settings.patience)
        self.session = aiohttp.ClientSession(self.server.url, headers=headers, timeout=timeout)
        return self.session

    async def run(self):
        began = time.monotonic()
        async with self.connect():
            stalled = asyncio.create_task(abuse.stall_past_the_deadline(self))
            try:
                for number in itertools.count():
                    await self.run_round(number)
                    seconds = time.monotonic() - began
                    sizes = " ".join(f"{readings[-1] / 2**20:.1f}" for readings in self.report.memory.values())
                    self.log(f"round {number + 1}: {seconds:.0f} s, {self.counts['requests']} requests, MiB {sizes}")
                    if number + 1 >= MIN_ROUNDS and (seconds >= 60 * self.settings.minutes or self.report.failures):
                        break
                await stalled
                await self.check_pool_is_whole()
                self.check_no_upload_is_left()
            except (aiohttp.ClientError, TimeoutError) as error:
                self.fail("hang" if isinstance(error, TimeoutError) else "status", f"the soak cannot go on: {error!r}")
        self.conclude()
        return self.report

    async def run_round(self, number):
        """`FIXED` adapters stay, `SWAPPED` gets other weights for each round, and `FLEETING` ones come and go in it."""
        rng = random.Random(f"{self.settings.seed}/{number}")
        for name in (SWAPPED, *FLEETING, *(() if number else FIXED)):
            await self.load(name, number)
        witness = make_witness(f"Round {number}. " * 5)  # too short to be looked up on disk
        await self.send(witness)
        num_cached = await self.count_cached(witness)

        asks = make_round(rng, self.settings.round_requests, not self.settings.deterministic)
        queue, replies = iter(enumerate(asks)), {}

        async def be_client():
            for index, ask in queue:
                replies[index] = await self.send(ask)

        traffic = asyncio.gather(*(be_client() for _ in range(NUM_CLIENTS)))
        abusers = abuse.CLIENTS if self.settings.deterministic else (*abuse.CLIENTS, abuse.send_picture_bomb)
        operator = self.operate(random.Random(rng.random()), traffic)
        await asyncio.gather(traffic, operator, *(client(self, number) for client in abusers))
        self.counts["evictions"] += await self.count_cached(witness) < num_cached
        await self.check_pages()
        self.read_memory()
        if number % 4 == 3:  # so that the requests alone do not always find their pictures encoded
            await self.call("POST", "/flush_cache")

        seen = set()
        for index, ask in enumerate(asks):
            reply, is_picked = replies[index], rng.random() < 0.1
            if reply and reply.status == 200 and ask.conduct in ("reads", "reads slowly"):
                features = ask.features | set(+reply.counts)
                if is_picked or not features <= seen:
                    seen |= features
                    await self.compare(ask, reply, features)

    async def operate(self, rng, traffic):
        """What an operator does meanwhile."""
        while not traffic.done():
            await self.call("GET", rng.choice(["/health", "/metrics", "/live", "/v1/loads", "/v1/models"]))
            await self.call("POST", "/unload_lora_adapter", lora_name=(name := rng.choice(FLEETING)))
            self.counts["adapter unloads"] += 1
            await asyncio.wait([traffic], timeout=rng.uniform(0, 0.05))
            await self.load(name)
            await asyncio.wait([traffic], timeout=rng.uniform(0, 0.3))

    async def load(self, name, round_number=0):
        names = [*FIXED, *FLEETING]
        index = names.index(name) if name in names else len(names) + round_number % (NUM_ADAPTERS - len(names))
        await self.call("POST", "/load_lora_adapter", lora_name=name, lora_path=str(self.adapters[index]))
        self.counts["adapter loads"] += 1

    async def call(self, method, path, **body):
        async with self.session.request(method, path, json=body or None) as response:
            if response.status != 200:
                self.fail("status", f"{response.status} from {path}: {await response.text()}")
            return await (response.json() if response.content_type == "application/json" else response.read())

    async def send(self, ask, **fields):
        """The reply, if it is one that this request may get."""
        self.counts["requests"] += 1
        try:
            reply = await send(self.session, ask, next(self.rids), **fields)
        except TimeoutError:
            return self.fail("hang", f"no end after {self.settings.patience:g} s", ask)
        except aiohttp.ClientError as error:
            return self.fail("status", repr(error), ask)
        is_refused = 400 <= reply.status < 500
        lost_adapter = is_refused and ask.body.get("lora_path") in FLEETING and "adapter" in reply.error
        allowed = {"is malformed": is_refused, "is mangled": is_refused or reply.status == 200}
        if not allowed.get(ask.conduct, reply.status in (0, 200) or lost_adapter):
            return self.fail("status", f"{reply.status} {reply.error}", ask)
        if reply.status == 200 and ask.conduct != "is mangled":
            finishes = [choice.finish for choice in reply.choices.values()]
            count = ask.body.get("sampling_params", ask.body).get("n", 1)
            if len(finishes) != count or None in finishes or ("abort" in finishes and ask.conduct != "aborts"):
                return self.fail("status", f"it ended with {finishes}", ask)
            self.counts["aborts"] += "abort" in finishes
        self.counts["refusals"] += is_refused and ask.conduct == "is malformed"
        self.counts.update(reply.counts)
        return reply

    async def count_cached(self, ask):
        reply = await self.send(ask)
        return reply.counts["cached tokens"] if reply else 0

    async def compare(self, ask, reply, features, label="compared"):
        """Under a new salt each time, so that the request alone gets no cached prefix, and no drafts from others."""
        ask, unmatched, rng = replace(ask, conduct="reads"), dict(reply.choices), random.Random(0)
        for attempt in range(1 if self.is_exact else 1 + NUM_NUDGES):
            biases = {str(token): rng.choice([-NUDGE, NUDGE]) for token in range(TEXT["vocab_size"])}
            alone = await self.send(ask.nudged(biases) if attempt else ask, cache_salt=next(self.rids))
            if alone is None:
                return
            for index, choice in list(unmatched.items()):
                if (gap := choice.gap(alone.choices[index])) <= (0 if self.is_exact else LOGPROB_TOLERANCE):
                    del unmatched[index]
                    self.counts["near-ties"] += attempt > 0
                    self.report.largest_gap = max(self.report.largest_gap, 0 if attempt else gap)
            if not unmatched:
                self.counts.update([label, *(f"{label}: {feature}" for feature in features)])
                return
        index, choice = unmatched.popitem()
        self.fail("equality", f"under load {choice}, alone {alone.choices[index]}", ask)

    async def check_pages(self):
        deadline = time.monotonic() + self.settings.patience
        while True:
            load = (await self.call("GET", "/get_load"))[0]
            if not load["num_reqs"]:
                break
            if time.monotonic() > deadline:
                raise TimeoutError(f"{load['num_reqs']} requests outlive their clients")
            await asyncio.sleep(0.02)
        if load["num_tokens"]:
            self.fail("pages", f"{load['num_tokens']} tokens of the pool are in use while idle")

    async def check_pool_is_whole(self):
        await self.check_pages()
        await self.call("POST", "/flush_cache")
        info = await self.call("GET", "/server_info")
        if count := info["internal_states"][0]["num_cached_tokens"]:
            self.fail("pages", f"{count} tokens stay cached after a flush, so their nodes are still locked")

    def check_no_upload_is_left(self):
        """No upload of the soak is ever completed."""
        if left := [path.name for path in Path(psutil.Process(self.server.process.pid).cwd()).glob("**/files/*")]:
            self.fail("storage", f"uploads that were cut off left {left}")

    def read_memory(self):
        parent = psutil.Process(self.server.process.pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                module = next((word for word in process.cmdline() if word.startswith("radixlm")), process.name())
                if module != DECODER:  # which come and go, and are replaced once they have grown
                    self.report.memory[f"{module} {process.pid}"].append(process.memory_info().rss)
        if self.settings.device == "cuda":  # of the whole device, since a container hides each process's share
            free, total = torch.cuda.mem_get_info()
            self.report.memory["GPU"].append(total - free)

    def conclude(self):
        for name, readings in self.report.memory.items():
            if (growth := find_growth(readings)) > MAX_GROWTH:
                self.fail("memory", f"{name} grew by {growth / 2**20:.1f} MiB after the warm-up")
        features = [feature for feature in FEATURES if feature != "picture" or not self.settings.deterministic]
        events = EVENTS if self.settings.deterministic else (*EVENTS, *abuse.PICTURE_EVENTS)
        for name in (*events, *(f"compared: {feature}" for feature in features)):
            if not self.counts[name]:
                self.fail("coverage", f"never happened: {name}")
        self.check_log()

    def check_log(self):
        log = self.server.log()
        for traceback in re.findall(r"Traceback .*\n(?: .*\n)*.*", log):
            self.fail("log", traceback[-2000:])
        if self.server.process.poll() is not None:
            self.fail("log", f"the server has gone: {log[-2000:]}")

    def fail(self, check, problem, ask=None):
        sent = ask and (ask.body if ask.raw is None else ask.raw)
        about = f"; a client that {ask.conduct} sent {ask.path} {sent}" if ask else ""
        self.report.failures[check].append(problem[:3000] + about[:1500])
