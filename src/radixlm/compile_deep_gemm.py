"""`python -m radixlm.compile_deep_gemm`: SGLang's spelling of `radixlm warmup`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["warmup", *sys.argv[1:]])
