"""`python -m radixlm.bench_one_batch`: SGLang's spelling of `radixlm bench one-batch`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("bench one-batch")
