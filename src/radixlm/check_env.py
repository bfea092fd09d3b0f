"""`python -m radixlm.check_env`: SGLang's spelling of `radixlm check-env`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["check-env", *sys.argv[1:]])
