bin := ".venv/bin"

# List the recipes
default:
    @just --list

# Make .venv, with all that development needs
setup:
    python3 -m venv .venv
    {{bin}}/pip install -e ".[dev]"

# Run the tests; arguments go to pytest
test *args:
    {{bin}}/pytest -n auto {{args}}

# Run the tests that take under a minute once their kernels are cached
test-quick *args:
    {{bin}}/pytest -n auto tests/ops tests/entry tests/docs/test_layers.py -k "not emulated and not large and not random" {{args}}

# Run the property tests for much longer, with new random inputs
fuzz *args:
    {{bin}}/pytest -n auto tests/fuzz --hypothesis-profile=fuzz {{args}}

# Check style and types
lint:
    {{bin}}/ruff check
    {{bin}}/ruff format --check
    {{bin}}/mypy --strict

# Check every op against the reference
verify *args:
    {{bin}}/numbarope verify {{args}}

# Time every op beside a copy and the installed peers
bench *args:
    {{bin}}/numbarope bench {{args}}

# Run the ops on free-threaded Python 3.14; arguments are dtypes
free-threaded *dtypes:
    scripts/platforms.sh free-threaded {{dtypes}}

# Run the ops on aarch64, under qemu
arm *dtypes:
    scripts/platforms.sh arm {{dtypes}}

# Run the ops on Windows, under wine
windows *dtypes:
    scripts/platforms.sh windows {{dtypes}}
