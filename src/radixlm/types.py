"""The messages between the frontend and the engine core: commands go in, and events come out.

Everything here is a msgspec struct, so it passes between threads as it is and between processes as MessagePack.
The core does not validate a `Request`: the frontend checked every field when it built it.
"""

from __future__ import annotations

import struct
from array import array
from itertools import starmap
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from radixlm.admin_tasks import DEFAULT_VERSION, Task


class TranscriptRules(Struct, frozen=True):
    """Which tokens a speech model may write next, as `sampling/timestamps.py` applies them."""

    suppressed_first: tuple[int, ...]  # as the first token of the output
    eos_token_id: int  # the tokens below it are text
    first_timestamp_id: int | None  # the tokens from it on are times; None for a transcript without them
    max_first_timestamp: int  # counted from that token


class Sampling(Struct, frozen=True):
    """How to choose each token."""

    temperature: float = 1.0  # 0 is greedy; otherwise at least 1e-6
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias), ids distinct
    bad_words: tuple[tuple[int, ...], ...] = ()  # token sequences that the output may not complete
    processors: tuple[tuple[str, bytes], ...] = ()  # registered logit processors: the name, and its arguments as JSON
    transcript: TranscriptRules | None = None


class Stopping(Struct, frozen=True):
    """When to end. The prompt plus `max_new_tokens` is at most `EngineInfo.max_length`."""

    max_new_tokens: int = 128
    min_new_tokens: int = 0  # stop tokens are masked until then
    token_ids: frozenset[int] = frozenset()  # the model's own included; empty under `ignore_eos`
    strings: tuple[str, ...] = ()
    keep_match: bool = False  # leave the stop string or token in the text
    patterns: tuple[str, ...] = ()  # regular expressions; their match stays in the text


class LogprobQuery(Struct, frozen=True):
    """Which log-probabilities to report."""

    prompt_start: int | None = None  # score the prompt tokens after this index; None scores none
    num_top: int = 0
    token_ids: tuple[int, ...] = ()
    wants_ranks: bool = False
    wants_entropy: bool = False
    # If not 0: list the tokens that top-k, top-p and min-p keep, up to so many in all, and normalise over those.
    max_kept_tokens: int = 0


class Grammar(Struct, frozen=True):
    """A structured-output constraint. The engine core compiles it, and refuses the request if that fails."""

    text: str  # llguidance's Lark, or GBNF
    field: str  # the API field that it came from, for error messages
    eos_token_ids: tuple[int, ...]  # allowed once the output matches; the same for every request


class ReasoningLimit(Struct, frozen=True):
    """When to close the model's reasoning, so that it answers. Markers are written without whitespace."""

    max_tokens: int
    closes_loops: bool
    # For each block of reasoning that the reply may begin with: its opener, or "" if the prompt has opened it, and the
    # tokens that close it.
    blocks: tuple[tuple[str, tuple[int, ...]], ...]
    ends: tuple[str, ...]  # the markers with which the model ends a block by itself


MediaKind = Literal["image", "video", "audio"]
MediaLayout = list[str | int]  # how a file appears in a prompt: as text, and runs of so many features


class Media(Struct, frozen=True):
    """A file, and how it is to be preprocessed."""

    digest: bytes  # the SHA-256 of the file and its options
    kind: MediaKind
    data: bytes  # for audio, one window's samples
    is_low_detail: bool = False  # OpenAI's `detail: "low"`
    is_alone: bool = False  # it is its prompt's only picture; set only for models that then preprocess it differently
    num_frames: int | None = None
    num_pixels: int = 0  # of a picture, as its header gives them


class PlacedMedia(Struct, frozen=True):
    """Where a file's features go in a prompt."""

    media: Media
    runs: tuple[tuple[int, int], ...]  # (start, end)
    filler_id: int  # the token at those positions


class MediaPlaceholder(Struct, frozen=True):
    """How a model's prompts hold one kind of file."""

    text: str  # the placeholder
    token_id: int
    before: str  # what chat puts around it, if the template does not
    after: str
    feature: str  # the token that transformers' processor writes for each feature
    feature_id: int
    filler_id: int  # the same, if that is inside the vocabulary
    replaces_frame: bool = False  # a file's `MediaLayout` replaces `before` and `after` too
    depends_on_image_count: bool = False  # see `Media.is_alone`

    @property
    def written(self) -> str:
        return self.before + self.text + self.after


class Bootstrap(Struct, frozen=True):
    """Pairs a request on a prefill server with its counterpart on a decode server, by their common `room` number."""

    room: int
    peer: tuple[str, int] | None = None  # on a decode server: the prefill server, at an address that is allowed
    is_first: bool = True  # of its prompt's samples, which share the room


class Request(Struct, frozen=True, tag=True):
    """One prompt to continue once. `rid` is unique among the requests in the engine."""

    rid: str
    prompt: array  # type: ignore[type-arg]  # of typecode "i", not empty
    sampling: Sampling = Sampling()
    stopping: Stopping = Stopping()
    logprobs: LogprobQuery | None = None
    stream_interval: int = 0  # tokens per `Output`; 0 sends a single one at the end
    skip_special_tokens: bool = True
    priority: int = 0  # larger goes first
    cache_salt: str = ""  # requests share cached prefixes only under equal salts
    grammar: Grammar | None = None
    reasoning: ReasoningLimit | None = None
    embeddings: bytes | None = None  # float32 [position, hidden], in place of those of the prompt's tokens
    hidden_states: Literal["all", "last"] | None = None  # of the positions computed, those to report
    routed_experts_start: int | None = None  # report the experts of the positions from here on; None reports none
    unbroken: tuple[tuple[int, int], ...] = ()  # (start, end) of runs of the prompt inside which no chunk may end
    branch_points: tuple[int, ...] = ()  # positions at which later prompts are likely to leave this one
    media: tuple[PlacedMedia, ...] = ()  # in the order of the prompt
    bootstrap: Bootstrap | None = None
    adapter: int = 0  # the LoRA adapter's id, which is new each time that it is loaded; 0 for the base model
    replica: int | None = None  # the data-parallel rank that the caller asked for
    call: str = ""  # shared by the prompts and samples of one API call; empty if it has only this request
    index: int = 0  # among the requests of that call


class Abort(Struct, frozen=True, tag=True):
    """End one request, or all of them if `rid` is None. An unknown id does nothing."""

    rid: str | None


class Flush(Struct, frozen=True, tag=True):
    """Empty the prefix cache, unless a request is active. Answered by `Flushed`."""

    ticket: int


class GetStatus(Struct, frozen=True, tag=True):
    """Answered by `Status` between two steps, which makes it the health check too."""

    ticket: int


class PreprocessMedia(Struct, frozen=True, tag=True):
    """Preprocess a file for the requests to come. Answered by `MediaPreprocessed`."""

    ticket: int
    media: Media
    stop: bool = False  # cancel the work on this file instead: nobody waits for it any more


class AdminCommand(Struct, frozen=True, tag=True):
    """Answered by `AdminResult`."""

    ticket: int
    task: Task


class Pause(Struct, frozen=True, tag=True):
    """Compute nothing until `Resume`. New requests wait; running ones keep their pages, or go back to the queue."""

    mode: Literal["in_place", "retract"]


class Resume(Struct, frozen=True, tag=True):
    pass


class Shutdown(Struct, frozen=True, tag=True):
    """Abort every request and stop the engine core."""


class DescribeTree(Struct, frozen=True, tag=True):
    """Answered by `TreeDescription`."""

    ticket: int


class ProfileOptions(Struct, frozen=True):
    """What a profile records. These are the fields of `/start_profile`."""

    output_dir: str | None = None
    start_step: Annotated[int, Meta(ge=0, le=2**62)] = 0  # counted from the engine's start
    num_steps: Annotated[int, Meta(ge=1, le=2**62)] | None = None  # of each trace; None records until it is stopped
    activities: tuple[Literal["CPU", "GPU", "MEM"], ...] = ("CPU", "GPU")
    with_stack: bool = False
    record_shapes: bool = False
    profile_by_stage: bool = False


class Profile(Struct, frozen=True, tag=True):
    """Start a profile with `tracing`, stop it, or with neither only ask about it. Answered by `ProfileStatus`."""

    ticket: int
    tracing: ProfileOptions | None = None
    stop: bool = False
    replica: int | None = None  # goes into the names of the traces


Query = Flush | GetStatus | DescribeTree | Profile | PreprocessMedia | AdminCommand  # each gets one answer, by ticket
Command = Request | Abort | Pause | Resume | Shutdown | Query


RULED_OUT = -(2.0**100)  # the logprob of a token that a grammar forbids: finite for JSON, and exact in float32
RANKED = struct.Struct("=fi")  # a logprob and its token id


class Logprob(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """The distribution at one position, as far as a `LogprobQuery` asked for it.

    Its lists are packed, because a request may hold millions of entries, and as Python objects each takes 120 bytes.
    """

    token_id: int
    value: float
    packed_top: bytes = b""
    packed_chosen: bytes = b""
    rank: int = 0  # 1 for the best token; 0 unless the query wants ranks
    entropy: float = 0.0
    packed_kept: bytes = b""  # int32 token ids; empty if they are not wanted, or if a grammar forced the token

    @classmethod
    def of(cls, token_id: int, value: float, top: list[tuple[float, int]], chosen: list[float]) -> Logprob:
        return cls(token_id, value, b"".join(starmap(RANKED.pack, top)), array("f", chosen).tobytes())

    @property
    def top(self) -> list[tuple[float, int]]:
        """(logprob, token id), best first; without those that are ruled out."""
        return list(RANKED.iter_unpack(self.packed_top))

    @property
    def chosen(self) -> list[float]:
        """The logprobs of `LogprobQuery.token_ids`, in that order."""
        return array("f", self.packed_chosen).tolist()


class Finish(Struct, frozen=True, gc=False):
    """Why a request ended."""

    reason: Literal["length", "stop", "abort"]
    matched: int | str | None = None  # the stop token or string
    message: str = ""  # of an abort
    status_code: int | None = None  # of an abort that is a failure: 500, 503 for a full queue, or 400
    field: str | None = None  # that a 400 is about


class Output(Struct, frozen=True, tag=True, omit_defaults=True, gc=False):
    """What a request produced since its previous `Output`. Exactly one, its last, has `finish`.

    With `max_new_tokens=0` there are no tokens, and `logprobs` has one entry that describes the next position.
    """

    rid: str
    token_ids: list[int]
    text: str
    num_cached_tokens: int = 0
    num_retractions: int = 0
    logprobs: list[Logprob] | None = None  # one per token id
    prompt_logprobs: list[Logprob] | None = None  # whole, in the first output: tokens `prompt_start` + 1 onwards
    finish: Finish | None = None
    # In the first output, if the request ran: `time.monotonic()` at its admission and at its first token.
    times: tuple[float, float] | None = None
    hidden_states: bytes | None = None  # whole, in the last output: float32 [position, hidden]
    num_accepted: int | None = None  # under speculation: how many of its tokens so far were drafts
    weight_version: str = DEFAULT_VERSION
    routed_experts: bytes | None = None  # whole, in the last output: int16 [position, layer, pick]


class Flushed(Struct, frozen=True, tag=True):
    ticket: int
    success: bool


class AdminResult(Struct, frozen=True, tag=True):
    ticket: int
    error: str = ""
    value: Any = None


class MediaPreprocessed(Struct, frozen=True, tag=True):
    ticket: int
    pieces: MediaLayout
    failure: Finish | None = None


class Status(Struct, frozen=True, tag=True):
    ticket: int
    num_running: int
    num_waiting: int
    num_used_tokens: int  # KV cache tokens that running requests hold
    num_cached_tokens: int  # KV cache tokens that only the prefix cache holds
    tokens_per_second: float  # generated, over the last logging interval
    num_waiting_tokens: int  # the waiting requests' tokens
    num_compiling: int  # requests that wait for their grammar or their files, and are not yet among the waiting
    # With speculative decoding, the mean accept length: since the start, and over recent steps.
    accept_lengths: tuple[float, float] | None = None
    shares: tuple[ReplicaStatus, ...] = ()  # each replica's own status, if this is their sum
    num_host_tokens: int = 0  # that the host tier holds
    num_host_pool_tokens: int = 0  # that it can hold
    disk_bytes: tuple[int, int] | None = None  # the disk tier's use and limit; replicas share it
    problem: str = ""  # why it cannot compute, apart from a pause


class ReplicaStatus(Struct, frozen=True):
    """One data-parallel replica's status."""

    rank: int
    num_pool_tokens: int
    status: Status


class TreeBranch(Struct, frozen=True, array_like=True):
    """A node of the radix tree. It has only sizes, so that no prompt is revealed."""

    parent: int  # the index of an earlier branch, or -1 for the root
    num_tokens: int
    num_readers: int  # running requests


class TreeDescription(Struct, frozen=True, tag=True):
    ticket: int
    status: Status
    num_generated: int  # tokens, since the start
    branches: list[TreeBranch]  # a bounded part of the tree, depth first
    num_nodes: int  # of the whole tree


class ProfileStatus(Struct, frozen=True, tag=True):
    """The state of the latest profile."""

    ticket: int
    is_active: bool
    num_steps: int  # recorded so far
    traces: list[str]  # the files written so far
    failure: str | None  # why it ended early
    refusal: tuple[str, str] | None = None  # of the command: a field, and its problem


class Pooling(Struct, frozen=True):
    """A model that turns each prompt into one vector, and generates nothing.

    Its requests have `max_new_tokens=0` and `hidden_states="last"`, and the vector comes back as that state.
    """

    size: int  # of the vector
    is_normalized: bool = False
    labels: tuple[str, ...] = ()  # of a classifier, whose vector holds their logits
    is_multi_label: bool = False
    squashes_scores: bool = False  # a pair's score is the sigmoid of its logit
    prefix: str = ""  # goes before every text
    lowercases: bool = False
    has_segments: bool = False  # a token in a pair's second segment is written as its id plus the vocabulary's size
    pad_token_id: int | None = None  # a decoder's head reads the last token that is not this one


class Speech(Struct, frozen=True):
    """A model that transcribes. Each of its requests has one window of audio, placed as an empty run."""

    window_samples: int
    samples_per_timestamp: int
    is_multilingual: bool
    suppressed: tuple[int, ...]  # tokens that it must not write, such as those of sound effects
    suppressed_first: tuple[int, ...]
    max_first_timestamp: int


class EngineInfo(Struct, frozen=True, tag=True):
    """The model's properties and the sizes that start-up chose. The core sends it once, when it is ready."""

    model_type: str
    architectures: list[str]
    vocab_size: int
    hidden_size: int
    eos_token_ids: list[int]  # from the model's config and generation config
    sampling_defaults: dict[str, float]  # those of temperature, top_k, top_p, min_p, repetition_penalty that it sets
    context_length: int
    max_length: int  # of one request, prompt and output: the context length, or less if the pool is smaller
    num_pool_tokens: int
    memory_bytes: dict[str, int]  # "weight", "kvcache", "graph"
    chosen: dict[str, int | str]  # the values of the settings that were left to the engine, by field name
    pooling: Pooling | None = None  # None: the model generates
    markers: dict[MediaKind, MediaPlaceholder] = {}  # for each kind of file that it takes
    needs_token_ids: bool = False  # besides their embeddings, so that it cannot take `input_embeds`
    has_snapshots: bool = False  # it has recurrent layers, whose prefixes are reused only up to a snapshot
    num_routed_values: int = 0  # under --enable-return-routed-experts: the layers times the experts that each picks
    speech: Speech | None = None

    @property
    def max_prompt_length(self) -> int:
        """A model that generates needs room for one token."""
        return self.max_length - (self.pooling is None)


Event = Output | Flushed | MediaPreprocessed | AdminResult | Status | TreeDescription | ProfileStatus
