"""`python -m radixlm.compile_deep_gemm`: SGLang's spelling of `radixlm warmup`."""

from radixlm.cli import run_command

if __name__ == "__main__":
    run_command("warmup")
