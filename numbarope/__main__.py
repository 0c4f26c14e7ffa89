"""`python -m numbarope` is the `numbarope` command."""

from numbarope_cli.app import main

if __name__ == "__main__":
    main()
