"""`python -m radixlm.test.run_eval`: SGLang's spelling of `radixlm eval`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("eval")
