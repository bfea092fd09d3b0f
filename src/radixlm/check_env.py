"""`python -m radixlm.check_env`: SGLang's spelling of `radixlm check-env`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("check-env")
