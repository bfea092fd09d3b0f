"""`python -m radixlm.profiler`: SGLang's spelling of `radixlm profile`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["profile", *sys.argv[1:]])
