"""`python -m opengf_lib`: the `opengf` command, wherever its script was installed."""

from opengf_lib.cli import main

if __name__ == "__main__":
    main()
