"""`python -m radixlm.benchmark.one_batch_server`: SGLang's spelling of `radixlm bench one-batch-server`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["bench", "one-batch-server", *sys.argv[1:]])
