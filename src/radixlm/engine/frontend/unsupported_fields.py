"""Request fields that change the reply in SGLang, vLLM or llama.cpp, and that a route here may not implement.

Unknown fields are ignored, because routers and proxies add their own. Ignoring one of these would give a wrong answer
with a 200, so it gets a 400 instead. A table applies only to fields that the route's body does not declare.
"""

from collections.abc import Container, Mapping
from typing import Any

from radixlm.errors import RequestError

Refusals = dict[str, tuple[str, Any]]  # field: (the error's text, a value that asks for nothing)
NO_VALUE = object()  # for a field of which every value asks for something


def refusals(problem: str, names: str = "", /, **neutral: Any) -> Refusals:
    """`names` are separated by spaces. Keywords give the other fields, each with the value that turns it off."""
    return {name: (problem, value) for name, value in (dict.fromkeys(names.split()) | neutral).items()}


def unsupported(advice: str, names: str = "", /, **neutral: Any) -> Refusals:
    return refusals(f"is not supported; {advice}", names, **neutral)


def refuse_unsupported(fields: Mapping[str, Any], declared: Container[str], table: Refusals) -> None:
    for name, value in fields.items():
        if name in table and name not in declared:
            problem, neutral = table[name]
            if value is not None and not _asks_for_nothing(value, neutral):
                raise RequestError(name, problem)


def is_given(value: Any) -> bool:
    """Clients say "none" with a null, with false, or with a list of those."""
    return any(each is not None and each is not False for each in (value if isinstance(value, list) else [value]))


def _asks_for_nothing(value: Any, neutral: Any) -> bool:
    if neutral is True or neutral is NO_VALUE:
        return value is neutral
    return not is_given(value) or (isinstance(value, int | float | str | list | dict) and value in (neutral, ""))


_ANY_MODEL = {
    **unsupported("send text, pictures or video", "audio_data use_audio_in_video"),
    **unsupported("choose the template with --chat-template", "chat_template"),
    **unsupported("send input_embeds to /generate", "input_embeds prompt_embeds positional_embed_overrides"),
    **unsupported("name the adapter in model or lora_path", "lora"),
    **unsupported(
        "a file's only options are detail and num_frames",
        "max_dynamic_patch min_dynamic_patch",
        **{name: {} for name in ("mm_processor_kwargs", "media_io_kwargs", "images_config", "video_config")},
    ),
}

GENERATION = {
    **_ANY_MODEL,
    # Sampling
    **unsupported("use repetition_penalty, which covers the whole sequence", repeat_penalty=1, repeat_last_n=-1),
    **unsupported("use repetition_penalty or frequency_penalty", "repetition_detection", dry_multiplier=0),
    **unsupported(
        "the samplers are temperature, top_k, top_p and min_p, in that order",
        "samplers",
        **dict.fromkeys(("dynatemp_range", "mirostat", "xtc_probability", "min_keep"), 0),
        **dict.fromkeys(("top_n_sigma", "adaptive_target"), -1),
        **dict.fromkeys(("typical_p", "typ_p", "tfs_z"), 1),
    ),
    **unsupported("use n for several samples", "use_beam_search", beam_width=1, best_of=1, n_cmpl=1),
    **unsupported("use logit_bias, or a regex", "allowed_token_ids"),
    **unsupported("choose one of --logit-processors in custom_params", "custom_logit_processor logits_processors"),
    **unsupported("leave it out", "watermark watermarking task", vllm_xargs={}),
    # Stopping
    **unsupported("use max_tokens", n_predict=-1, t_max_predict_ms=-1, n_indent=0),
    **unsupported("a prompt must fit the context", n_keep=0, n_discard=0),
    # Structured output
    **unsupported("use structural_tag", "grammar_lazy grammar_triggers"),
    **unsupported("use --constrained-json-whitespace-pattern", "guided_whitespace_pattern"),
    # Chat
    **unsupported("use tools and tool_choice", "functions function_call", parse_tool_calls=True),
    **unsupported("use separate_reasoning", "thinking_forced_open", reasoning_format="auto", include_reasoning=True),
    **unsupported("only text can be generated", "audio", modalities=["text"]),
    **unsupported("the server runs no tools; offer a function and run it yourself", "web_search_options"),
    **unsupported("the server moderates nothing", "moderation"),
    **unsupported("ask for the length in the prompt", verbosity="medium"),
    **refusals("is a field of /v1/completions and /api/generate", "suffix"),
    # Additions to the reply
    **unsupported(
        "use return_logprob on /generate, logprobs on /v1/completions (with echo for the prompt's) or in chat",
        "echo logprobs logprob_token_ids post_sampling_probs return_logprob token_ids_logprob",
        top_logprobs=0,
        n_probs=0,
    ),
    **unsupported(
        "/generate returns output_ids and meta_info, and /tokenize the prompt's ids",
        "return_tokens return_tokens_as_token_ids return_prompt_token_ids return_prompt_text "
        "return_input_ids_in_sglext return_output_ids_in_sglext return_meta_info return_hidden_states "
        "return_cached_tokens_details return_spec_tokens_details",
    ),
    **unsupported("leave it out", "return_indexer_topk response_fields"),
    **unsupported('send {"return_top_p_token_ids": true} in custom_params to /generate', "return_sampling_mask"),
    **unsupported("pair servers with bootstrap_host and bootstrap_room", kv_transfer_params={}, ec_transfer_params={}),
    # Our own, on the wrong route
    **refusals("is a field of /v1/completions and /v1/chat/completions", "prompt_logprobs return_token_ids"),
    **refusals("is a field of /generate, /v1/completions and /v1/chat/completions", "return_routed_experts"),
    **refusals("is a field of /generate; here, sampling parameters go at the top level", sampling_params={}),
    **refusals("is a field of /generate; in chat, put files into the messages", "image_data video_data"),
    **refusals("is a field of /generate and of chat; /v1/completions takes token ids in prompt", "input_ids"),
    **refusals("is a field of /generate", "return_entropy"),
    **refusals("sessions work with /generate only", "session_params"),
}

POOLING = {
    **_ANY_MODEL,
    **refusals("only text and token ids can be pooled; leave it out", "image_data video_data input_embeds"),
    **unsupported("render the conversation with /tokenize, and send its ids", "messages"),
    **unsupported("put the instruction into the text", "instruct instruction"),
    **unsupported("use truncate_prompt_tokens", max_tokens_per_doc=0, max_tokens_per_query=0),
    **unsupported("send token ids", add_special_tokens=True),
    **unsupported(
        "the checkpoint's pooling configuration decides this",
        **dict.fromkeys(("normalize", "use_activation", "activation", "softmax", "embd_normalize"), NO_VALUE),
        temperature=1,
    ),
    **unsupported("numbers are little-endian float32", embed_dtype="float32", endianness="native"),
    **unsupported("use /v1/embeddings", "dimensions", encoding_format="float"),
    **unsupported(
        "leave it out", "embed_overrides query_embed_overrides item_embed_overrides return_pooled_hidden_states"
    ),
}

TOKENIZATION = {
    **unsupported("use add_special_tokens", add_special=True),
    **unsupported("special tokens in a text are always recognised", parse_special=True),
    **unsupported("use /detokenize, with a list for each token", "with_pieces return_token_strs"),
}
