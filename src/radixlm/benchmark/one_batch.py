"""`python -m radixlm.benchmark.one_batch`: SGLang's spelling of `radixlm bench one-batch`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["bench", "one-batch", *sys.argv[1:]])
