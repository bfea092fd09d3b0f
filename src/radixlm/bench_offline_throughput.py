"""`python -m radixlm.bench_offline_throughput`: SGLang's spelling of `radixlm bench offline`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("bench offline")
