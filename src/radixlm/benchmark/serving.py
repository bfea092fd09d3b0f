"""`python -m radixlm.benchmark.serving`: SGLang's spelling of `radixlm bench serving`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("bench serving")
