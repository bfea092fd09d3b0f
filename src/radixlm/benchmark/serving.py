"""`python -m radixlm.benchmark.serving`: SGLang's spelling of `radixlm bench serving`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["bench", "serving", *sys.argv[1:]])
