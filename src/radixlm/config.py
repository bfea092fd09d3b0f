"""The engine's settings: one frozen object, named as SGLang names its flags. None means "choose for me"."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ServerArgs:
    model_path: str
    tokenizer_path: str | None = None
    skip_tokenizer_init: bool = False
    trust_remote_code: bool = False
    revision: str | None = None
    download_dir: str | None = None
    context_length: int | None = None
    json_model_override_args: str = "{}"
    load_format: str = "auto"  # auto, safetensors, dummy
    dtype: str = "auto"  # auto, half, float16, bfloat16, float, float32
    quantization: str | None = None
    device: str | None = None
    base_gpu_id: int = 0
    attention_backend: str | None = None  # "torch_native" selects the PyTorch kernels

    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    page_size: int | None = None
    disable_radix_cache: bool = False

    max_running_requests: int | None = None
    max_queued_requests: int | None = None
    chunked_prefill_size: int | None = None  # -1: `max_prefill_tokens` alone limits a step
    max_prefill_tokens: int = 16384
    schedule_policy: str = "fcfs"  # fcfs, lpm, priority
    enable_priority_scheduling: bool = False
    schedule_conservativeness: float = 1.0
    enable_mixed_chunk: bool = False
    disable_overlap_schedule: bool = False

    disable_cuda_graph: bool = False
    cuda_graph_max_bs: int | None = None
    cuda_graph_bs: tuple[int, ...] | None = None
    disable_shared_prefix_attention: bool = False

    log_level: str = "info"
    decode_log_interval: int = 40
