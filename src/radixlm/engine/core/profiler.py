"""Records steps with PyTorch's profiler, as traces that Perfetto opens.

A step is EXTEND if it computes any of a prompt, else DECODE. A profile by stage makes one trace of each. Whatever goes
wrong here ends the profile, and never a request.
"""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from radixlm.errors import RequestError, one_line
from radixlm.plan import Plan
from radixlm.types import Profile, ProfileOptions, ProfileStatus

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "SGLANG_TORCH_PROFILER_DIR"
STAGES = ("EXTEND", "DECODE")
MAX_STEPS = 1000  # of a trace, which is held in memory until it is written
MAX_STEPS_WITH_STACK = 100


@dataclass
class ProfileSession:
    tracing: ProfileOptions
    stem: Path
    num_steps_per_trace: int
    stages: list[str]  # that have yet to begin; "" stands for both


@dataclass
class OpenTrace:
    stage: str
    path: str
    recorder: profile
    num_steps: int = 0
    phase: ExitStack = field(default_factory=ExitStack)


class Profiler:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._step = 0
        self._num_given: dict[int, int] = {}  # by slot, the tokens that its sequence was admitted with
        self._session: ProfileSession | None = None
        self._trace: OpenTrace | None = None
        self._num_steps = 0
        self._paths: list[str] = []
        self._failure: str | None = None

    def handle(self, command: Profile) -> ProfileStatus:
        refusal = None
        try:
            if command.tracing:
                self.start(command.tracing, "" if command.replica is None else f"-DP-{command.replica}")
            elif command.stop and not (self._session or self._paths or self._failure):
                raise RequestError("profile", "none is running; start one first")
            elif command.stop:
                self.stop()
        except RequestError as error:
            refusal = error.field, error.problem
        is_active = self._session is not None
        return ProfileStatus(command.ticket, is_active, self._num_steps, self._paths[:], self._failure, refusal)

    def start(self, tracing: ProfileOptions, suffix: str = "") -> None:
        """Recording begins with the next step."""
        if self._session:
            raise RequestError("profile", "one is running already; stop it first")
        if not self._choose_activities(tracing):
            raise RequestError("activities", f"nothing would be recorded on {self._device.type}; add CPU")
        limit = MAX_STEPS_WITH_STACK if tracing.with_stack else MAX_STEPS
        if (num_steps := tracing.num_steps or limit) > limit:
            raise RequestError("num_steps", f"may be at most {limit}")
        folder = tracing.output_dir or os.environ.get(FOLDER_VARIABLE) or tempfile.gettempdir()
        try:
            os.makedirs(folder := os.path.abspath(os.path.expanduser(folder)), exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise RequestError("output_dir", f"the server cannot write there ({cause}); choose another") from None
        stem = Path(folder, f"{datetime.now():%Y%m%d-%H%M%S-%f}-TP-0{suffix}")
        self._session = ProfileSession(tracing, stem, num_steps, list(STAGES) if tracing.profile_by_stage else [""])
        self._num_steps, self._paths, self._failure = 0, [], None

    def stop(self) -> None:
        with self._guard():
            self._write()
        self._session = None

    def mark(self, phase: str) -> None:
        """Name what the host does from here to the next mark."""
        if self._trace:
            self._trace.phase.close()
            self._trace.phase.enter_context(record_function(phase))

    def begin_step(self, plan: Plan | None) -> None:
        """Between planning and the forward pass."""
        if plan is None or not plan.spans:
            return
        self._step += 1
        for admission in plan.admissions:
            self._num_given[admission.slot] = len(admission.tokens)
        if self._session and self._step >= self._session.tracing.start_step:
            with self._guard():
                self._record(self._session, plan)

    def end_step(self) -> None:
        if self._trace and self._session:
            self._trace.phase.close()
            if self._trace.num_steps >= self._session.num_steps_per_trace:
                with self._guard():
                    self._write()

    def _record(self, session: ProfileSession, plan: Plan) -> None:
        num_tokens = sum(span.length for span in plan.spans)
        kind = "EXTEND" if any(span.start < self._num_given[span.slot] for span in plan.spans) else "DECODE"
        stage = kind if session.tracing.profile_by_stage else ""
        if self._trace and self._trace.stage != stage:
            self._write()
        if stage in session.stages:
            session.stages.remove(stage)
            self._trace = self._open(session, stage)
        if self._trace:
            self._trace.num_steps += 1
            self._num_steps += 1
            self.mark(f"forward {kind}: {len(plan.spans)} sequences, {num_tokens} tokens")

    def _open(self, session: ProfileSession, stage: str) -> OpenTrace:
        tracing = session.tracing
        if torch.autograd.profiler._is_profiler_enabled:
            raise RuntimeError("this process is being profiled already")
        recorder = profile(
            activities=self._choose_activities(tracing),
            with_stack=tracing.with_stack,
            record_shapes=tracing.record_shapes,
            profile_memory="MEM" in tracing.activities,
        )
        self._wait_for_device()  # or the trace would begin with the end of the step before
        recorder.start()
        return OpenTrace(stage, f"{session.stem}{stage and '-'}{stage}.trace.json.gz", recorder)

    def _write(self) -> None:
        trace, self._trace = self._trace, None
        if self._session and not self._session.stages:
            self._session = None
        if trace:
            trace.phase.close()
            self._wait_for_device()
            trace.recorder.stop()
            trace.recorder.export_chrome_trace(trace.path)
            self._paths.append(trace.path)
            logger.info("Wrote a trace of %d steps to %s", trace.num_steps, trace.path)

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _choose_activities(self, tracing: ProfileOptions) -> list[ProfilerActivity]:
        on_host = [ProfilerActivity.CPU] if {"CPU", "MEM"} & set(tracing.activities) else []
        return on_host + [ProfilerActivity.CUDA] * ("GPU" in tracing.activities and self._device.type == "cuda")

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failure = f"the profile failed: {one_line(error)}"
            logger.error(self._failure)
            self._session = self._trace = None
