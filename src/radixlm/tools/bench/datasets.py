"""The prompts that every benchmark sends. Equal flags and an equal seed give equal prompts."""

from __future__ import annotations

import io
import logging
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from radixlm.config import ServerArgs
from radixlm.errors import StartupError
from radixlm.server.launch import hide_torch
from radixlm.text.messages import ContentPart, Message
from radixlm.tools import flags, mmmu, reports
from radixlm.tools.data_files import DataRecord, HubFiles, read_records
from radixlm.types import MediaPlaceholder

if TYPE_CHECKING:
    from radixlm.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

SHAREGPT = HubFiles("anon8231489123/ShareGPT_Vicuna_unfiltered", "ShareGPT_V3_unfiltered_cleaned_split.json")
MMMU = HubFiles(mmmu.REPOSITORY, "Math/test-*.parquet")
ADVICE = "name a file with --dataset-path, or use --dataset-name random-ids, which needs none"
RESOLUTIONS = {"4k": "2160x3840", "1080p": "1080x1920", "720p": "720x1280", "360p": "360x640"}
MOONCAKE_BLOCK_TOKENS = 512


class AgentTurn(NamedTuple):
    """Its prompt is the previous turn's prompt and reply, and then a tool's result."""

    pause: float  # seconds for which the tool runs
    result: list[int]
    num_output_tokens: int


class BenchPrompt(NamedTuple):
    content: str | list[int]
    num_tokens: int  # of the text alone
    num_output_tokens: int
    images: Sequence[str] = ()  # data URIs
    arrival: float = 0.0  # seconds after the first, in a trace
    token_ids: NDArray[np.int32] = np.empty(0, np.int32)  # of the text, as the client's tokenizer gives them
    later_turns: Sequence[AgentTurn] = ()

    @classmethod
    def of(cls, ids: list[int], num_output_tokens: int) -> BenchPrompt:
        return cls(ids, len(ids), num_output_tokens, token_ids=np.array(ids, np.int32))


def add_dataset_flags(parser: ArgumentParser, *, has_turns: bool = False) -> None:
    """`has_turns` says that the command can send an agent's later turns."""
    group = parser.add_argument_group("dataset")
    add_source_flags(group, "sharegpt", [name for name in DATASETS if has_turns or name != "agents"], seed=1)
    flags.add_number(group, "--num-prompts", 1000, "How many prompts to send.")
    flags.add_switch(group, "--apply-chat-template", "Send each text as a user's turn.")
    flags.add_switch(group, "--tokenize-prompt", "Send token ids instead of text.")
    flags.add_number(group, "--sharegpt-output-len", None, "A fixed length for every output.", low=4)
    flags.add_number(group, "--sharegpt-context-len", None, "Leave out prompts that are longer with their output.")
    flags.add_number(group, "--random-input-len", 1024, "The longest prompt.")
    flags.add_number(group, "--random-output-len", 1024, "The longest output.")
    flags.add_number(
        group, "--random-range-ratio", 0.0, "The shortest length as a share of the longest; 1 fixes it.", 0.0, 1
    )
    flags.add_number(group, "--random-image-num-images", 1, "Pictures in each prompt.")
    sizes = f"{', '.join(RESOLUTIONS)} or HEIGHTxWIDTH. Default: 1080p."
    group.add_argument("--random-image-resolution", type=_resolution, default="1080p", metavar="SIZE", help=sizes)
    flags.add_number(group, "--gsp-num-groups", 64, "The number of shared prefixes.")
    flags.add_number(group, "--gsp-prompts-per-group", 16, "Prompts that share each prefix.")
    flags.add_number(group, "--gsp-system-prompt-len", 2048, "Tokens of a prefix.")
    flags.add_number(group, "--gsp-question-len", 128, "Tokens after the prefix.")
    flags.add_number(group, "--gsp-output-len", 256, "Tokens of output.")
    flags.add_number(group, "--mooncake-scale", 1.0, "mooncake: multiplies the trace's lengths.", 1 / 512, 1)
    if not has_turns:
        return
    flags.add_number(group, "--agent-count", 16, "The number of agents.")
    flags.add_number(group, "--agent-turns", 20, "Requests of each agent.")
    flags.add_number(group, "--agent-system-prompt-len", 8192, "Tokens that all agents begin with.")
    flags.add_number(group, "--agent-tool-result-len", 2048, "Mean tokens of an agent's task, and of a tool's result.")
    flags.add_number(group, "--agent-output-len", 256, "Mean tokens of a reply.")
    flags.add_number(group, "--agent-pause", 2.0, "Mean seconds for which a tool runs.", 0.0, 3600)


def add_source_flags(group: Any, default: str, names: list[str], seed: int) -> None:
    meaning = f"One of {', '.join(names)}. Default: {default}."
    group.add_argument("--dataset-name", choices=names, default=default, metavar="NAME", help=meaning)
    group.add_argument("--dataset-path", metavar="FILE", help="Read this instead of downloading.")
    flags.add_number(group, "--seed", seed, "Seeds the prompts and their arrival times.", low=0)


def load_tokenizer(name: str, *, trust_remote_code: bool = False) -> Tokenizer:
    """Load a tokenizer without importing PyTorch, for a process that runs no model."""
    if not trust_remote_code:
        hide_torch()
    from radixlm.text.tokenizer import Tokenizer

    try:
        return Tokenizer(ServerArgs(model_path=name, trust_remote_code=trust_remote_code))
    except StartupError as error:
        raise StartupError(f"the prompts need a tokenizer; name one with --tokenizer-path ({error})") from None


class DatasetSampler:
    """Makes prompts as the flags of `add_dataset_flags` say. For a chat route, no template is applied."""

    def __init__(
        self, options: Namespace, tokenizer: Tokenizer, *, for_chat: bool = False, placeholder: str | None = None
    ) -> None:
        """`placeholder` stands for a picture where the chat template writes nothing for one."""
        self.options = options
        self.random = np.random.RandomState(options.seed)
        self._tokenizer = tokenizer
        self._for_chat = for_chat
        self._marker = MediaPlaceholder(placeholder or "<image>", 0, "", "", "", 0, 0)
        self._vocab_size: int = tokenizer.backend.get_vocab_size(with_added_tokens=False)
        self._special_ids = set(tokenizer.backend.get_added_tokens_decoder())
        self._records: list[DataRecord] = []

    def sample(self) -> list[BenchPrompt]:
        options = self.options
        count = options.agent_count if options.dataset_name == "agents" else options.num_prompts
        if options.dataset_name == "generated-shared-prefix":
            count = options.gsp_num_groups * options.gsp_prompts_per_group
        prompts = []
        with reports.progress(count, "Making prompts") as bar:
            for prompt in islice(DATASETS[options.dataset_name](self), count):
                prompts.append(prompt)
                bar.update()
        if not prompts:
            raise StartupError("no record of the data set is usable; check --dataset-path and --sharegpt-context-len")
        if len(prompts) < count:
            logger.warning("The data set has only %d usable prompts, not %d", len(prompts), count)
        return prompts

    def sharegpt(self) -> Iterator[BenchPrompt]:
        options = self.options
        for question, reply in self._conversations():
            prompt = self._prompt(question, options.sharegpt_output_len or len(self._encode(reply)))
            lengths = prompt.num_tokens, prompt.num_output_tokens
            if min(lengths) >= 2 and sum(lengths) <= (options.sharegpt_context_len or np.inf):
                yield prompt

    def random_text(self) -> Iterator[BenchPrompt]:
        lengths = self._draw_lengths()
        texts = filter(None, (self._encode(question) for question, _ in self._conversations()))
        for (num_tokens, num_output_tokens), ids in zip(lengths, cycle(texts), strict=False):
            yield self._prompt(list(islice(cycle(ids), num_tokens)), num_output_tokens)

    def random_ids(self) -> Iterator[BenchPrompt]:
        lengths = self._draw_lengths()
        offsets = self.random.randint(0, self._vocab_size, len(lengths)) + np.arange(len(lengths))
        for (num_tokens, num_output_tokens), offset in zip(lengths, offsets, strict=True):
            yield self._prompt(((offset + np.arange(num_tokens)) % self._vocab_size).tolist(), num_output_tokens)

    def shared_prefix(self) -> Iterator[BenchPrompt]:
        options = self.options
        prefixes = [self._draw_text(options.gsp_system_prompt_len) for _ in range(options.gsp_num_groups)]
        for index in self.random.permutation(len(prefixes) * options.gsp_prompts_per_group):
            text = f"{prefixes[index % len(prefixes)]}\n\n{self._draw_text(options.gsp_question_len)}"
            yield self._prompt(text, options.gsp_output_len)

    def mmmu_questions(self) -> Iterator[BenchPrompt]:
        for problem in map(mmmu.read_problem, self._shuffled(MMMU)):
            if problem.images:
                question = re.sub(r"<(image \d+)>", r"\1", problem.question)
                text = f"Question: {question}\n\nAnswer: "
                yield self._prompt(text, self.options.random_output_len, problem.images[:1])

    def random_images(self) -> Iterator[BenchPrompt]:
        for num_tokens, num_output_tokens in self._draw_lengths():
            images = [self._draw_image() for _ in range(self.options.random_image_num_images)]
            yield self._prompt(self._draw_text(num_tokens), num_output_tokens, images)

    def mooncake(self) -> Iterator[BenchPrompt]:
        """A trace gives lengths, times, and a hash for each block of a prompt. Equal hashes become equal tokens."""
        if not self.options.dataset_path:
            raise StartupError("give --dataset-path a trace from the Mooncake project's FAST25-release folder")
        records = read_records([self.options.dataset_path])
        calls = sorted((record.read(_MooncakeCall) for record in records), key=lambda call: call.timestamp)
        scale = (block_tokens := round(MOONCAKE_BLOCK_TOKENS * self.options.mooncake_scale)) / MOONCAKE_BLOCK_TOKENS
        for call in calls:
            sources = (np.random.default_rng([self.options.seed, block]) for block in call.hash_ids)
            ids = np.concatenate([source.integers(self._vocab_size, size=block_tokens) for source in sources])
            lengths = [max(math.ceil(length * scale), 1) for length in (call.input_length, call.output_length)]
            prompt = self._prompt(ids[: lengths[0]].tolist(), lengths[1])
            yield prompt._replace(arrival=(call.timestamp - calls[0].timestamp) / 1000)

    def agents(self) -> Iterator[BenchPrompt]:
        """Each prompt is an agent's first. Lengths are uniform around their means, and pauses are exponential."""
        options, random = self.options, self.random
        system_prompt = random.randint(self._vocab_size, size=options.agent_system_prompt_len).tolist()

        def draw_turn() -> AgentTurn:
            result = random.randint(self._vocab_size, size=random.randint(1, 2 * options.agent_tool_result_len))
            num_output_tokens = random.randint(1, 2 * options.agent_output_len)
            return AgentTurn(random.exponential(options.agent_pause), result.tolist(), num_output_tokens)

        while True:
            first, *later = (draw_turn() for _ in range(options.agent_turns))
            yield BenchPrompt.of(system_prompt + first.result, first.num_output_tokens)._replace(later_turns=later)

    def _prompt(self, content: str | list[int], num_output_tokens: int, images: Sequence[str] = ()) -> BenchPrompt:
        """Make one prompt, as text or token ids and with the chat template if the flags ask for it."""
        options, tokenizer = self.options, self._tokenizer
        if images and options.tokenize_prompt:
            raise StartupError("prompts with images are sent as text; remove --tokenize-prompt")
        text = content if isinstance(content, str) else tokenizer.decode(content, skip_special_tokens=False)
        if (images or options.apply_chat_template) and not self._for_chat:
            parts = [*(ContentPart("image_url", image_url=url) for url in images), ContentPart("text", text)]
            files = tokenizer.chat.open_parts({"image": self._marker}) if images else None
            text = tokenizer.chat.render([Message("user", parts)], parts=files)
            start = tokenizer.decode(next(tokenizer.encode([""])), skip_special_tokens=False)
            content = text = text.removeprefix(start)  # which the server adds
        ids = next(tokenizer.encode([content])) if isinstance(content, str) else content
        prompt = BenchPrompt.of(ids, num_output_tokens)
        return prompt._replace(content=ids if options.tokenize_prompt else text, images=images)

    def _conversations(self) -> Iterator[tuple[str, str]]:
        for record in self._shuffled(SHAREGPT):
            turns = record._replace(fields=_respell(record.fields)).read(_Conversation).conversations
            if len(turns) >= 2:
                yield turns[0].text, turns[1].text

    def _shuffled(self, source: HubFiles) -> Iterator[DataRecord]:
        path = self.options.dataset_path
        self._records = self._records or read_records([path] if path else source.fetch(ADVICE))
        return (self._records[index] for index in self.random.permutation(len(self._records)))

    def _encode(self, text: str) -> list[int]:
        return next(self._tokenizer.encode([text], add_special_tokens=False))

    def _draw_lengths(self) -> list[tuple[int, int]]:
        options = self.options
        inputs, outputs = (
            self.random.randint(max(int(most * options.random_range_ratio), 1), most + 1, options.num_prompts).tolist()
            for most in (options.random_input_len, options.random_output_len)
        )
        return list(zip(inputs, outputs, strict=True))

    def _draw_text(self, num_tokens: int) -> str:
        """Random text without special tokens, since one of those could be an image placeholder."""
        ids = self.random.randint(0, self._vocab_size, num_tokens).tolist()
        return self._tokenizer.decode([id for id in ids if id not in self._special_ids], skip_special_tokens=True)

    def _draw_image(self) -> str:
        from PIL import Image

        pixels = self.random.randint(0, 256, (*self.options.random_image_resolution, 3), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=85)
        return mmmu.image_uri(file.getvalue())


DATASETS: dict[str, Callable[[DatasetSampler], Iterator[BenchPrompt]]] = {
    "sharegpt": DatasetSampler.sharegpt,
    "random": DatasetSampler.random_text,
    "random-ids": DatasetSampler.random_ids,
    "generated-shared-prefix": DatasetSampler.shared_prefix,
    "mmmu": DatasetSampler.mmmu_questions,
    "random-image": DatasetSampler.random_images,
    "mooncake": DatasetSampler.mooncake,
    "agents": DatasetSampler.agents,
}


class _ShareGptTurn(Struct):
    value: str = ""
    content: str = ""

    @property
    def text(self) -> str:
        return (self.value or self.content).encode(errors="replace").decode()  # JSON may hold half a surrogate pair


class _Conversation(Struct):
    conversations: list[_ShareGptTurn]


class _MooncakeCall(Struct):
    timestamp: float  # ms
    input_length: Annotated[int, Meta(ge=1)]
    output_length: int
    hash_ids: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]


def _respell(fields: dict[str, Any]) -> dict[str, Any]:
    return {"conversations" if name in ("conversation", "messages") else name: value for name, value in fields.items()}


def _resolution(text: str) -> tuple[int, int]:
    if not (size := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", RESOLUTIONS.get(text.lower(), text.lower()))):
        raise ArgumentTypeError(f"must be {', '.join(RESOLUTIONS)} or HEIGHTxWIDTH, not {text!r}")
    return int(size[1]), int(size[2])
