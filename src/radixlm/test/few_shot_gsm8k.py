"""`python -m radixlm.test.few_shot_gsm8k`: SGLang's spelling of `radixlm eval gsm8k`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("eval gsm8k")
