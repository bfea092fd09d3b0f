"""`python -m radixlm.profiler`: SGLang's spelling of `radixlm profile`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("profile")
