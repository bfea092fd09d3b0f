"""`python -m radixlm`."""

from radixlm.cli import main

if __name__ == "__main__":
    main()
