"""`python -m radixlm.bench_offline_throughput`: SGLang's spelling of `radixlm bench offline`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["bench", "offline", *sys.argv[1:]])
