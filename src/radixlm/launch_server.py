"""`python -m radixlm.launch_server`: SGLang's spelling of `radixlm serve`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
