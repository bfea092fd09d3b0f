"""`python -m radixlm.launch_server`: SGLang's spelling of `radixlm serve`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("serve")
