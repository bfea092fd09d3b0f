"""`python -m radixlm.test.few_shot_gsm8k`: SGLang's spelling of `radixlm eval gsm8k`."""

import sys

from radixlm.cli import main

if __name__ == "__main__":
    main(["eval", "gsm8k", *sys.argv[1:]])
