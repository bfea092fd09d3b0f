"""`python -m radixlm.benchmark.one_batch_server`: SGLang's spelling of `radixlm bench one-batch-server`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("bench one-batch-server")
