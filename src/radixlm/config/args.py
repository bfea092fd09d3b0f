"""`ServerArgs`: every setting with its help text and range. A default of None means off, or chosen at start-up."""

from __future__ import annotations  # errors name a setting's type from its annotation's text

import json
from dataclasses import MISSING, dataclass, fields
from typing import Any, get_type_hints

from radixlm.config.access import check_access
from radixlm.config.combinations import check_combinations
from radixlm.config.kv_events import KVEventsConfig
from radixlm.config.logit_processors import parse_processors
from radixlm.config.options import flag, sort_options
from radixlm.config.ranks import check_ranks
from radixlm.config.values import convert, option
from radixlm.errors import StartupError

# The last three are newer SGLang's names for the first three.
BALANCE_METHODS = (
    "cache_aware",
    "shortest_queue",
    "minimum_tokens",
    "round_robin",
    "auto",
    "total_requests",
    "total_tokens",
)


@dataclass(frozen=True, kw_only=True, init=False)
class ServerArgs:
    """Values may be given as they are typed on a command line; they are converted and checked here, once."""

    # Model
    model_path: str = option(
        MISSING,
        "A checkpoint folder, a GGUF file, or a Hugging Face id (for GGUF, ORG/REPO:Q4_K_M).",
        aliases=("model",),
    )
    tokenizer_path: str | None = option(None, "Load the tokenizer from here instead of from the model's checkpoint.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: token ids in, token ids out.")
    trust_remote_code: bool = option(False, "Run the Python code that a checkpoint ships for its tokenizer or model.")
    revision: str | None = option(None, "The branch, tag or commit to download.")
    resolved_revisions: str = option(
        "{}", "A JSON object from ID@REVISION to the commit to download. Start-up adds what it resolves.", is_json=True
    )
    download_dir: str | None = option(None, "Keep downloads in this folder instead of the Hugging Face cache.")
    context_length: int | None = option(None, "Maximum tokens in a request, prompt and output together.", low=2)
    is_embedding: bool = option(False, "Serve a generative model as an embedding model.")
    json_model_override_args: str = option("{}", "A JSON object merged over the model's config.", is_json=True)
    load_format: str = option(
        "auto",
        "The weight files to read: pt reads .bin files, and dummy uses random weights.",
        choices=("auto", "safetensors", "pt", "gguf", "dummy"),
    )
    model_impl: str = option(
        "auto",
        "sglang selects radixlm's own model code. auto falls back to transformers for other architectures.",
        choices=("auto", "sglang", "transformers"),
    )
    dtype: str = option(
        "auto",
        "The data type of weights and activations.",
        choices=("auto", "half", "float16", "bfloat16", "float", "float32"),
    )
    quantization: str | None = option(
        None,
        "Quantize the weights as they load: fp8, int8 or int4. A quantized checkpoint needs no flag.",
        choices=(
            *("int8", "int4", "fp8", "w8a8_fp8", "w8a8_int8", "compressed-tensors"),
            *("awq", "awq_marlin", "gptq", "gptq_marlin", "mxfp4", "gguf"),
            *("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"),
        ),
    )
    torchao_config: str | None = option(
        None,
        "Quantize the weights as they load, by torchao's names.",
        choices=(
            *("int8wo", "int8dq", "fp8wo", "fp8dq-per_row", "fp8dq-per_tensor"),
            *("int4wo-32", "int4wo-64", "int4wo-128", "int4wo-256"),
        ),
    )
    kv_cache_dtype: str = option(
        "auto",
        "The data type of the KV cache. The FP8 types take one byte per value.",
        choices=("auto", "fp8_e4m3", "fp8_e5m2"),
    )

    # Device
    device: str | None = option(None, "A PyTorch device type, such as cuda or cpu.")
    base_gpu_id: int = option(0, "The index of the first GPU to use.", low=0)
    gpu_id_step: int = option(1, "The distance between the GPUs of neighbouring ranks: 2 uses GPUs 0, 2, 4.", low=1)
    tp_size: int = option(
        1,
        "Tensor parallelism: the number of devices that each layer is split across.",
        aliases=("tp", "tensor_parallel_size"),
        low=1,
        high=1024,
    )
    pp_size: int = option(
        1,
        "Pipeline parallelism: the number of stages, each with --tp-size devices.",
        aliases=("pp", "pipeline_parallel_size"),
        low=1,
        high=1024,
    )
    ep_size: int = option(
        1,
        "Expert parallelism: the number of device groups that the experts are split across. It must divide --tp-size.",
        aliases=("ep", "expert_parallel_size"),
        low=1,
    )
    moe_dense_tp_size: int | None = option(
        None, "Set to 1 to replicate an MoE model's dense MLPs instead of sharding them.", low=1, high=1
    )
    nnodes: int = option(1, "The number of machines that the model runs across.", low=1)
    node_rank: int = option(0, "This machine's index, from 0. Machine 0 serves HTTP.", low=0)
    dist_init_addr: str | None = option(
        None, "The rendezvous address of all ranks: a host:port on machine 0.", aliases=("nccl_init_addr",)
    )
    dist_timeout: float = option(600.0, "Wait this long for all ranks to start, in seconds.", low=0.1)
    rank_timeout: float = option(10.0, "Stop the engine if a rank sends no heartbeat for this long, in seconds.", low=1)
    dp_size: int = option(
        1,
        "Data parallelism: the number of replicas of the model.",
        aliases=("dp", "data_parallel_size"),
        low=1,
        high=1024,
    )
    enable_dp_attention: bool = option(
        False,
        "Data-parallel attention: split the --tp-size ranks into --dp-size groups, each with its own requests and KV "
        "cache.",
    )
    load_balance_method: str = option("cache_aware", "How requests are routed to replicas.", choices=BALANCE_METHODS)
    use_ray: bool = option(False, "Place the replicas and their ranks on a running Ray cluster.")
    attention_backend: str | None = option(None, "torch_native selects the plain PyTorch kernels.")
    disable_cuda_graph: bool = option(False, "Run eagerly, without CUDA graphs.")
    cuda_graph_max_bs: int | None = option(
        None, "The largest batch to capture in a CUDA graph.", aliases=("cuda_graph_max_bs_decode",), low=1
    )
    cuda_graph_bs: tuple[int, ...] | None = option(
        None, "The batch sizes to capture in CUDA graphs.", aliases=("cuda_graph_bs_decode",), low=1
    )
    disable_shared_prefix_attention: bool = option(
        False, "Turn off cascade attention, which reads a shared prefix's KV once for all sequences that share it."
    )
    enable_deterministic_inference: bool = option(False, "Make results independent of batching.")

    # Memory
    mem_fraction_static: float | None = option(
        None, "The fraction of device memory for the weights and the KV cache.", low=0.001, high=1
    )
    max_total_tokens: int | None = option(None, "Maximum size of the KV cache, in tokens.", low=2)
    page_size: int | None = option(None, "Tokens per page (block) of the KV cache: 16 on a GPU and 1 on a CPU.", low=1)
    disable_radix_cache: bool = option(False, "Turn off prefix caching.")
    max_mamba_cache_size: int | None = option(
        None,
        "Recurrent states to allocate for a hybrid model, for running requests and cached snapshots together.",
        low=1,
    )
    mamba_full_memory_ratio: float = option(
        0.9, "Memory for recurrent states, as a multiple of the KV cache's.", low=0.001
    )
    mamba_track_interval: int = option(32, "Output tokens between cached snapshots of a recurrent state.", low=1)

    # Host memory
    enable_hierarchical_cache: bool = option(False, "Keep a larger copy of the prefix cache in host memory.")
    hicache_ratio: float | None = option(
        None,
        "Size of the host cache as a multiple of the KV cache: 2, if that fits in half of the free host memory.",
        low=0.001,
    )
    hicache_size: float = option(0.0, "Size of the host cache in GB. It overrides --hicache-ratio.", low=0)
    hicache_storage_backend: str | None = option(
        None,
        "Keep the prefix cache on disk or in Valkey, as well as in host memory.",
        choices=("file", "valkey"),
    )
    hicache_storage_dir: str | None = option(
        None, "The disk tier's folder. The default is SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR, or else ~/.cache."
    )
    hicache_storage_size: float = option(100.0, "Maximum size of the disk tier in GB.", low=1e-6)
    hicache_storage_url: str | None = option(None, "The Valkey server's address, as a URL.", is_secret=True)
    kv_events_config: str | None = option(
        None, "A JSON object that says where to publish the prefix cache's events for a router.", is_json=True
    )
    cpu_offload_gb: float = option(0.0, "GB of weights to keep in host memory and copy to the GPU in each step.", low=0)

    # Prefill and decode on separate servers
    disaggregation_mode: str = option(
        "null", "Run as a prefill server or a decode server.", choices=("null", "prefill", "decode")
    )
    disaggregation_bootstrap_port: int = option(
        8998, "The port on which a prefill server listens for decode servers.", low=1, high=65535
    )
    disaggregation_host: str = option(
        "127.0.0.1",
        "The address at which other prefill and decode servers reach this one. The network must be trusted.",
    )
    disaggregation_allowed_hosts: tuple[str, ...] | None = option(
        None, "Prefill servers, as host or host:port, that bootstrap_host may name besides loopback addresses."
    )
    disaggregation_timeout: float = option(
        30.0, "Fail a request if the other server is silent this long, in seconds.", low=0.5
    )

    # Scheduling
    max_running_requests: int | None = option(None, "Maximum requests in the running batch.", low=1)
    max_queued_requests: int | None = option(None, "Answer 503 once this many requests are waiting.", low=1)
    chunked_prefill_size: int | None = option(
        None, "Maximum prompt tokens in one step. With -1, only --max-prefill-tokens limits them.", low=-1
    )
    max_prefill_tokens: int = option(16384, "Upper bound on prompt tokens in one step, whatever the chunk size.", low=1)
    schedule_policy: str = option(
        "fcfs",
        "The order of the waiting queue: by arrival, longest cached prefix, busiest cached prefix, largest token "
        "limit, chance or priority.",
        choices=("fcfs", "lpm", "dfs-weight", "lof", "random", "priority"),
    )
    enable_priority_scheduling: bool = option(False, "Start requests with a larger priority first.")
    schedule_low_priority_values_first: bool = option(False, "Start requests with a smaller priority first instead.")
    priority_scheduling_preemption_threshold: int = option(
        10, "A request that cannot start preempts running ones whose priority is lower by more than this.", low=0
    )
    disable_priority_preemption: bool = option(False, "Let priorities only order the waiting requests.")
    schedule_conservativeness: float = option(
        1.0, "Higher values admit fewer requests at once, so that fewer are retracted (preempted).", low=0
    )
    enable_mixed_chunk: bool = option(False, "Batch prefill chunks together with decoding requests.")
    disable_overlap_schedule: bool = option(
        False, "Do not schedule the next step while the device runs the current one."
    )

    # Speculative decoding
    speculative_algorithm: str | None = option(
        None,
        "The method that proposes draft tokens.",
        choices=("NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN", "DFLASH"),
    )
    speculative_draft_model_path: str | None = option(
        None, "The folder or Hugging Face id of the draft model or head.", aliases=("speculative_draft_model",)
    )
    speculative_draft_model_revision: str | None = option(None, "The draft model's branch, tag or commit.")
    speculative_num_steps: int | None = option(
        None, "Maximum draft tokens for one request in one step.", low=1, high=31
    )
    speculative_num_draft_tokens: int | None = option(
        None, "Maximum tokens to verify for one request in one step: the draft tokens plus one.", low=2
    )
    speculative_dflash_block_size: int | None = option(
        None, "For DFLASH, another name for --speculative-num-draft-tokens. The default is the head's own.", low=2
    )
    speculative_eagle_topk: int | None = option(
        None, "Branching of the draft tree. radixlm always drafts a single chain.", low=1
    )
    disable_auto_speculation: bool = option(
        False, "Do not draft with the checkpoint's own multi-token head unless --speculative-algorithm asks for it."
    )
    disable_adaptive_speculation: bool = option(
        False,
        "Always draft the maximum number of tokens, even when that is slower, and only with the chosen algorithm.",
    )

    # LoRA
    enable_lora: bool = option(False, "Serve LoRA adapters; --lora-paths implies it.")
    lora_paths: tuple[str, ...] | None = option(
        None, "Adapters to load: each a path, name=path, or JSON with lora_name, lora_path and pinned."
    )
    max_loras_per_batch: int = option(
        8, "Maximum adapters in one batch, not counting the base model.", low=1, high=1024
    )
    max_lora_rank: int | None = option(
        None, "Maximum adapter rank. The default is the largest in --lora-paths.", low=1, high=1024
    )
    lora_target_modules: tuple[str, ...] | None = option(
        None, "Modules that adapters may target, such as q_proj or all. The default is those in --lora-paths."
    )

    # Double sparsity
    enable_double_sparsity: bool = option(
        False, "Let each output token attend to only some of a long context. This changes the answers."
    )
    ds_channel_config_path: str | None = option(None, "The model's channel config, as `radixlm calibrate` writes it.")
    ds_heavy_channel_num: int = option(32, "The channels of each key that positions are scored by.", low=1)
    ds_heavy_token_num: int = option(256, "The positions that a token attends to.", low=1)
    ds_heavy_channel_type: str = option("qk", "Which of the config's rankings to use.", choices=("q", "k", "qk"))
    ds_sparse_decode_threshold: int = option(4096, "Attention stays dense in a context shorter than this.", low=0)

    # Requests
    chat_template: str | None = option(None, "A name, or a Jinja or JSON file, in place of the model's chat template.")
    tool_call_parser: str | None = option(
        None, "The format of tool calls. By default (auto) it is detected from the chat template."
    )
    reasoning_parser: str | None = option(
        None, "The format of reasoning. By default (auto) it is detected from the chat template."
    )
    default_chat_template_kwargs: str = option("{}", "A JSON object of chat template variables.", is_json=True)
    preferred_sampling_params: str | None = option(None, "A JSON object of default sampling parameters.", is_json=True)
    sampling_defaults: str = option(
        "model",
        "Take the sampling defaults of chat requests from the model's generation config, or use OpenAI's.",
        choices=("model", "openai"),
    )
    allow_auto_truncate: bool = option(
        False, "Truncate a request that exceeds the context length, instead of refusing it."
    )
    random_seed: int | None = option(None, "Seeds the requests that have no seed of their own.", low=0, high=2**64 - 1)
    stream_interval: int = option(1, "Tokens per streamed event.", low=1)
    incremental_streaming_output: bool = option(
        False, "Stream /generate as deltas, not as the whole text so far.", aliases=("stream_output",)
    )
    enable_return_hidden_states: bool = option(False, "Let requests ask for hidden states.")
    enable_return_routed_experts: bool = option(False, "Let requests ask which experts each token was routed to.")
    logit_processors: tuple[str, ...] | None = option(
        None, "Logit processors that requests may choose in custom_params, each as name=module:class."
    )

    # Pictures and video
    mm_process_config: str = option("{}", "A JSON object of options for the image and video processors.", is_json=True)
    limit_mm_data_per_request: str = option(
        "{}", "A JSON object with the most files of each kind in a prompt.", is_json=True
    )
    media_cache_mb: int | None = option(None, "Size of the encoder cache for images and video, in MiB.", low=1)
    media_timeout: float | None = option(None, "Give up on a download that stalls this long, in seconds.", low=0.1)
    allowed_private_media_hosts: tuple[str, ...] | None = option(
        None, "Hosts, with or without a port, whose URLs are fetched even if their addresses are not public."
    )
    allowed_local_media_path: str | None = option(None, "A folder from which requests may load images and video.")

    # Structured output
    constrained_json_whitespace_pattern: str | None = option(
        None, "A regex for the whitespace allowed between JSON tokens."
    )
    constrained_json_disable_any_whitespace: bool = option(False, "Write JSON on one line, as Python's json does.")
    constrained_json_lenient: bool = option(
        False, "Skip JSON Schema keywords that cannot be enforced, with a warning, instead of answering 400."
    )
    disable_jump_forward: bool = option(
        False, "Decode the tokens that a grammar forces one by one, instead of appending them at once."
    )

    # Server
    host: str = option("127.0.0.1", "The address to listen on.")
    port: int = option(30000, "The port to listen on; 0 picks a free one.", low=0, high=65535)
    api_key: str | None = option(
        None, "Require this key on every route but the health checks and metrics.", is_secret=True
    )
    admin_api_key: str | None = option(None, "Require this key, instead of --api-key, on admin routes.", is_secret=True)
    network_is_trusted: bool = option(False, "Let other machines call admin routes without a key.")
    allowed_origins: tuple[str, ...] | None = option(
        None, "Origins of the web pages that may call the server, as scheme://host[:port], or * for all."
    )
    allowed_hosts: tuple[str, ...] | None = option(
        None, "Names accepted in the Host header besides localhost, or * for all."
    )
    ssl_certfile: str | None = option(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = option(None, "The certificate's private key, if it is in a file of its own.")
    ssl_keyfile_password: str | None = option(None, "The password of an encrypted private key.", is_secret=True)
    served_model_name: str | None = option(None, "The model's name in the API. The default is --model-path.")
    max_loaded_models: int | None = option(
        None, "With `models` in a config file: the most that are loaded at once. The default is up to 4.", low=1
    )
    model_idle_timeout: float | None = option(
        None, "With `models`: unload one after this many idle seconds, or never with -1. The default is 300.", low=-1
    )
    file_storage_path: str | None = option(None, "The folder for files and batches. The default is ./radixlm_storage.")
    max_file_storage_gb: float = option(10.0, "Maximum disk space for files and batches, in GB.", low=0)
    shutdown_timeout: float = option(10.0, "Seconds that requests in flight get to finish after SIGTERM.", low=0)
    watchdog_timeout: float = option(300.0, "Stop the engine if a step takes longer, in seconds.", low=0.1)
    health_check_timeout: float = option(
        20.0, "Answer /health with 503 if the scheduler takes longer to respond, in seconds.", low=0.1
    )

    # Logs
    log_level: str = option(
        "info", "The lowest level of message to log.", choices=("debug", "info", "warning", "error", "critical")
    )
    log_format: str = option(
        "text", "With json, each message is one object.", choices=("text", "json"), aliases=("log_requests_format",)
    )
    log_requests: bool = option(False, "Log each request as it arrives and as it ends.")
    enable_metrics: bool = option(False, "Serve Prometheus metrics at /metrics.")
    enable_trace: bool = option(False, "Export OpenTelemetry spans for each request.")
    otlp_traces_endpoint: str = option("localhost:4317", "The collector that gets them, as host:port or a URL.")
    decode_log_interval: int = option(40, "Steps between throughput lines in the log.", low=1)
    ignored_flags: str = option(
        "{}", "A JSON object of SGLang's flags that have no effect here. Those that you give are added.", is_json=True
    )

    def __init__(self, **options: Any) -> None:
        """Takes whatever the command line takes, under any spelling. None selects a setting's default."""
        settings, ignored = sort_options(options, FIELD_NAMES)
        if "model_path" not in settings:
            raise StartupError("name a model: a checkpoint folder or a Hugging Face id (--model-path)")
        for setting in fields(self):
            value = convert(setting, TYPES[setting.name], settings.get(setting.name, setting.default))
            object.__setattr__(self, setting.name, value)
        if ignored:
            object.__setattr__(self, "ignored_flags", json.dumps(json.loads(self.ignored_flags) | ignored, default=str))
        check_ranks(self)
        check_access(self)
        KVEventsConfig.parse(self.kv_events_config)
        parse_processors(self.logit_processors)
        check_combinations(self)

    @property
    def num_ranks(self) -> int:
        """The number of ranks in one replica."""
        return self.tp_size * self.pp_size

    @property
    def num_replicas(self) -> int:
        return 1 if self.enable_dp_attention else self.dp_size

    @property
    def attention_dp_size(self) -> int:
        """The number of data-parallel attention groups, each of which computes attention for its own requests."""
        return self.dp_size if self.enable_dp_attention else 1

    @property
    def uses_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    @property
    def keeps_prefixes(self) -> bool:
        """Disaggregation hands a prompt over as a cached prefix, even if no other request may reuse it."""
        return not self.disable_radix_cache or self.disaggregation_mode != "null"

    @property
    def tier_flag(self) -> str | None:
        """The flag that asks for prefixes to be kept outside the device, if one does."""
        names = "enable_hierarchical_cache", "hicache_storage_backend"
        return next((flag(name) for name in names if getattr(self, name)), None)

    @property
    def has_host_tier(self) -> bool:
        return self.enable_hierarchical_cache or self.exports_pages

    @property
    def exports_pages(self) -> bool:
        """Whether KV pages leave the process, for a disk or another server."""
        return bool(self.hicache_storage_backend) or self.disaggregation_mode != "null"


TYPES: dict[str, Any] = get_type_hints(ServerArgs)
FIELD_NAMES = {
    name: setting.name for setting in fields(ServerArgs) for name in (setting.name, *setting.metadata["option"].aliases)
}
SECRETS = tuple(setting.name for setting in fields(ServerArgs) if setting.metadata["option"].is_secret)
