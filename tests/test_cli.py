import re
import runpy
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from radixlm import ServerArgs, StartupError, __version__
from radixlm.cli import COMMANDS, main, parse
from radixlm.config import resolve
from radixlm.config.compat import canonical
from radixlm.config.ignored_flags import IGNORED
from radixlm.config.options import flag
from radixlm.config.vllm_flags import ADVICE
from radixlm.tools.flags import LAUNCH_NAMES


def settings(line, *more):
    return resolve(parse(["serve", *line.split(), *more])[1])


def test_sglangs_spellings_and_prefixes_are_understood():
    args, notices = settings(
        "--model m --tp 1 --dp 1 --mem-frac 0.7 --context-len 4096 --quant int8 --trust-remote --cuda-graph-bs 1 8 "
        "--chunked-prefill-size -1 --kv-cache-dtype auto --nnodes 1 --log-level WARNING "
        "--tool-call-parser auto --reasoning-parser auto"
    )
    assert notices == []
    assert args == ServerArgs(
        model_path="m",
        mem_fraction_static=0.7,
        context_length=4096,
        quantization="int8",
        trust_remote_code=True,
        cuda_graph_bs=(1, 8),
        chunked_prefill_size=-1,
        log_level="warning",
    )


def test_flags_for_another_engines_internals_get_a_notice():
    args, notices = settings("--disable-flashinfer m --mamba-ssm-dtype bfloat16 --attention-backend fa3")
    assert args == ServerArgs(model_path="m", disable_flashinfer=True, mamba_ssm_dtype="bfloat16")
    assert [notice.split()[0] for notice in notices] == [
        "--disable-flashinfer",
        "--mamba-ssm-dtype",
        "--attention-backend",
    ]


def test_a_tuned_launch_line_gets_a_notice_for_each_flag():
    line = "--sleep-on-idle m --gc-threshold 700 10 10 --moe-a2a deepep --tokenizer-worker-num=4 --stream-output"
    args, notices = settings(line)
    assert args == ServerArgs(model_path="m", incremental_streaming_output=True, ignored_flags=args.ignored_flags)
    assert '"tokenizer_worker_num": 4' in args.ignored_flags
    named = [notice.split()[0] for notice in notices]
    assert named == ["--sleep-on-idle", "--gc-threshold", "--moe-a2a-backend", "--tokenizer-worker-num"]


def test_flags_without_effect_spoil_no_abbreviation():
    args, notices = settings("m --decode 7 --disable-cuda --tokenizer-p t")
    assert notices == []
    assert (args.decode_log_interval, args.disable_cuda_graph, args.tokenizer_path) == (7, True, "t")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a model"),
        ("a --model b", "two models"),
        ("m --tp 2 --ep 4", "--ep-size 4 must divide"),
        ("m --enable-lora", "--enable-lora needs --lora-paths"),
        ("m --speculative-algo EAGLE3", "needs --speculative-draft-model-path"),
        ("m --kv-cache-dtype fp4_e2m1", "--kv-cache-dtype"),
        ("m --quantization hqq", "one of int8, int4"),
        ("m --port 70000", "--port must be at most 65535"),
        ("m --port http", "--port must be a whole number"),
        ("m --mem-fraction-static nan", "--mem-fraction-static"),
        ("m --chunked-prefill-size 0", "positive, or -1"),
        ("m --json-model-override-args [1]", "a JSON object"),
        ("m --api-key=", "--api-key must not be empty"),
        ("m --admin-api-key=", "--admin-api-key must not be empty"),
        ("m --api-key=$(API_KEY)", "a variable that was not substituted"),
        ("m --allowed-origins null", "--allowed-origins takes origins such as"),
        ("m --allowed-origins example.com", "--allowed-origins takes origins such as"),
        ("m --allowed-hosts http://example.com", "--allowed-hosts takes names such as"),
        ("m --frobnicate", "no flag --frobnicate; remove it (see `radixlm serve --help`)"),
        ("m --enable-fp32-lm-head", "no flag --enable-fp32-lm-head"),
        ("m --max-model-len 4096", "--max-model-len is vLLM's flag; here, use --context-length"),
        ("m -tp 2", "use --tp-size"),
        ("m --speculative-config.method=ngram", "use --speculative-algorithm"),
        ("m --prot 1", "no flag --prot; remove it, unless you meant --port"),
        ("m --api_key=secret", "no flag --api_key; remove it, unless you meant --api-key"),
        ("m --enable-metrics true", "'true'; a switch takes no value"),
        ("m --config missing.yaml", "missing.yaml could not be read"),
    ],
)
def test_what_cannot_work_is_refused_in_one_line(line, message):
    with pytest.raises(SystemExit) as exit:
        main(["serve", *line.split()])
    assert message in exit.value.code
    assert "\n" not in exit.value.code


def test_the_advice_for_vllms_flags_names_flags_that_exist():
    for name, advice in ADVICE.items():
        assert name not in LAUNCH_NAMES
        assert all(canonical(flag) in LAUNCH_NAMES for flag in re.findall(r"--[\w-]+", advice)), advice
    with pytest.raises(StartupError, match="use --mem-fraction-static"):
        resolve({"model_path": "m", "gpu_memory_utilization": 0.9})


@pytest.mark.parametrize(
    ("name", "value"), [("SGLANG_RETURN_ORIGINAL_LOGPROB", "true"), ("SGLANG_IMAGE_MAX_PIXELS", "1048576")]
)
def test_a_variable_that_would_change_results_is_refused(monkeypatch, name, value):
    monkeypatch.setenv(name, "0")
    settings("m")
    monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=f"unset {name}"):
        settings("m")


def test_version(capsys):
    main(["version"])
    assert capsys.readouterr().out == f"radixlm {__version__}\n"


def test_no_arguments_show_the_commands(capsys):
    with pytest.raises(SystemExit, match="0"):
        main([])
    assert "check-env" in capsys.readouterr().out


def test_help_loads_nothing_heavy():
    script = """
import contextlib, sys
from radixlm.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([*name.split(), "--help"])
    assert not sys.modules.keys() & {"torch", "transformers", "fastapi", "aiohttp", "matplotlib", "pyarrow"}, name
    assert name != "serve" or "numpy" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True)
    assert "--mem-fraction-static" in result.stdout
    assert result.stdout.count("usage: radixlm") == len(COMMANDS)


def test_warmup_loads_the_model_and_exits(tiny_llama, caplog):
    main(["warmup", str(tiny_llama), "--max-total-tokens", "512"])
    assert "kernels are cached" in caplog.text


def test_every_flag_is_documented():
    documented = set(re.findall(r"--[a-z0-9-]+", (Path(__file__).parents[1] / "docs/flags.md").read_text()))
    assert {flag(name) for name in (*(setting.name for setting in fields(ServerArgs)), *IGNORED)} <= documented


@pytest.mark.parametrize(
    ("module", "command"),
    [
        *((name, "bench serving") for name in ("bench_serving", "benchmark.serving")),
        *((name, "bench offline") for name in ("bench_offline_throughput", "benchmark.offline_throughput")),
        *((name, "bench one-batch") for name in ("bench_one_batch", "bench_latency", "benchmark.one_batch")),
        *((name, "bench one-batch-server") for name in ("bench_one_batch_server", "benchmark.one_batch_server")),
        *((name, "eval") for name in ("test.run_eval", "test.few_shot_gsm8k")),
        ("profiler", "profile"),
        ("check_env", "check-env"),
        ("compile_deep_gemm", "warmup"),
    ],
)
def test_sglangs_module_names_run_the_commands(module, command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [module, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module(f"radixlm.{module}", run_name="__main__")
    assert capsys.readouterr().out.startswith(f"usage: radixlm {command} ")
