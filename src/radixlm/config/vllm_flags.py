"""What to say about a flag that vLLM has and we do not. None is taken as it is, since most differ in some detail."""

_ADVICE = {
    "use --context-length": "max_model_len",
    "use --mem-fraction-static": "gpu_memory_utilization",
    "use --max-total-tokens, which counts tokens": "kv_cache_memory_bytes num_gpu_blocks_override",
    "use --max-running-requests": "max_num_seqs",
    "use --chunked-prefill-size": "max_num_batched_tokens long_prefill_token_threshold",
    "use --chunked-prefill-size -1": "no_enable_chunked_prefill",
    "use --page-size": "block_size",
    "use --disable-cuda-graph": "enforce_eager",
    "use --cuda-graph-max-bs": "max_cudagraph_capture_size",
    "use --cuda-graph-bs": "cudagraph_capture_sizes cuda_graph_sizes compilation_config",
    "use --disable-radix-cache": "no_enable_prefix_caching",
    "use --disable-overlap-schedule": "no_async_scheduling",
    "use --disable-shared-prefix-attention": "disable_cascade_attn",
    "use --schedule-policy or --enable-priority-scheduling": "scheduling_policy",
    "use --random-seed": "seed",
    "use --tokenizer-path": "tokenizer",
    "use --revision": "tokenizer_revision code_revision",
    "use --json-model-override-args": "hf_overrides rope_scaling rope_theta",
    "use --is-embedding, if the model is not recognised as one that pools": "task runner convert",
    "use --sampling-defaults": "generation_config",
    "use --preferred-sampling-params": "override_generation_config",
    "use --quantization": "q",
    "use --tp-size": "tp",
    "use --pp-size": "pp",
    "use --dp-size": "dp",
    "use --ep-size": "enable_expert_parallel",
    "use --nnodes, or --use-ray for replicas": "distributed_executor_backend",
    "use --dist-init-addr": "master_addr master_port",
    "use --lora-paths": "lora_modules",
    "use --speculative-algorithm, --speculative-draft-model-path and --speculative-num-steps": "speculative_config",
    "use --speculative-draft-model-path": "speculative_model",
    "use --speculative-num-steps": "num_speculative_tokens",
    "use --enable-hierarchical-cache and --hicache-size": "swap_space kv_offloading_size kv_offloading_backend",
    "use --disaggregation-mode": "kv_transfer_config",
    "use --limit-mm-data-per-request": "limit_mm_per_prompt",
    "use --mm-process-config": "mm_processor_kwargs media_io_kwargs",
    "use --media-cache-mb": "mm_processor_cache_gb",
    "use --log-requests": "enable_log_requests",
    "use --log-level": "uvicorn_log_level disable_log_stats disable_uvicorn_access_log",
    "use --constrained-json-disable-any-whitespace, or remove it": "structured_outputs_config",
    "set HF_TOKEN in the environment": "hf_token",
    "remove it, as that is the default": "enable_prefix_caching enable_chunked_prefill async_scheduling "
    "enable_prompt_tokens_details "
    "enable_auto_tool_choice enable_reasoning enable_sleep_mode enable_prompt_embeds disable_log_requests "
    "no_enable_log_requests",
    "remove it, as the server chooses this": "guided_decoding_backend chat_template_content_format reasoning_config",
}
ADVICE = {name: advice for advice, names in _ADVICE.items() for name in names.split()}


def explain_vllm_flag(spelling: str) -> str | None:
    """vLLM also takes one key of a JSON flag, as in `--speculative-config.method`."""
    advice = ADVICE.get(spelling.lstrip("-").partition(".")[0].replace("-", "_"))
    return advice and f"{spelling} is vLLM's flag; here, {advice}"
