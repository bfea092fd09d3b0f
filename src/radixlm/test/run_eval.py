"""`python -m radixlm.test.run_eval`: SGLang's spelling of `radixlm eval`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["eval", *sys.argv[1:]])
