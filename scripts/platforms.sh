#!/usr/bin/env bash
# Run this tree's ops on another platform: platforms.sh free-threaded|arm|windows [DTYPE...]
#
# Each platform's Python is fetched once, into $PLATFORMS_DIR. See docs/maintainers/platforms.md.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
platform=${1:?name a platform: free-threaded, arm or windows}
shift
home=${PLATFORMS_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/numbarope-platforms}/$platform
check=$root/scripts/platform_check.py
tree=$root:$root/cpu:$root/cuda:$root/cli

needs() {
    for tool in "$@"; do
        command -v "$tool" >/dev/null || { echo "$platform needs $tool on the PATH" >&2; exit 2; }
    done
}

# Install the package's dependencies; the arguments go to pip.
dependencies() {
    python3 -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <"$root/pyproject.toml" >"$home/requirements.txt"
    "$@" --quiet --only-binary :all: --requirement "$home/requirements.txt"
}

set_up_free-threaded() {
    needs micromamba
    micromamba create --quiet --yes --prefix "$home/python" --channel conda-forge \
        'python=3.14.*=*_cp314t' pip
    dependencies "$home/python/bin/python" -m pip install
}

run_free-threaded() {
    PYTHONPATH=$tree "$home/python/bin/python" "$check" "$@"
}

# Debian's arm64 packages are unpacked here, and nothing is installed on the host.
set_up_arm() {
    needs qemu-aarch64 apt-get dpkg
    mkdir -p "$home/lists/partial" "$home/apt/archives/partial"
    : >"$home/status"
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o "Dir::State::Lists=$home/lists" -o "Dir::State::status=$home/status"
        -o "Dir::Cache=$home/apt" -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1
    for package in "$home"/apt/archives/*.deb; do dpkg --extract "$package" "$home/root"; done
    local version
    version=$(basename "$(readlink "$home/root/usr/bin/python3")")
    dependencies python3 -m pip install --target "$home/site" --python-version "${version#python}" \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64
}

run_arm() {
    # The host's OpenBLAS settings name x86 cores.
    env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE \
        PYTHONHOME="$home/root/usr" PYTHONPATH="$tree:$home/site" \
        qemu-aarch64 -L "$home/root" -cpu cortex-a72 "$home/root/usr/bin/python3" "$check" "$@"
}

set_up_windows() {
    needs micromamba wine
    micromamba create --quiet --yes --prefix "$home/python" --platform win-64 \
        --channel conda-forge python=3.12
    rm "$home/python/DLLs/_wmi.pyd"  # wine 8 hangs in it, and Python does without
    dependencies python3 -m pip install --target "$home/site" --python-version 3.12 \
        --platform win_amd64
}

run_windows() {
    local path="$tree:$home/site"
    # wine 8 needs pipes for the standard streams, and conda-forge's C runtime in place of its own.
    : | WINEPREFIX=$home/prefix WINEDEBUG=-all WINEPATH=Z:$home/python/Library/bin \
        WINEDLLOVERRIDES='mscoree,mshtml=;winedbg.exe=d;ucrtbase=n,b' \
        PYTHONPATH="Z:${path//:/;Z:}" NUMBAROPE_CACHE_DIR=Z:$NUMBAROPE_CACHE_DIR \
        wine "$home/python/python.exe" "$check" "$@" 2>&1 | cat
}

if ! declare -F "run_$platform" >/dev/null; then
    echo "unknown platform '$platform': use free-threaded, arm or windows" >&2
    exit 2
fi
if [ ! -e "$home/ready" ]; then
    rm -rf "$home"
    mkdir -p "$home"
    "set_up_$platform"
    touch "$home/ready"
fi
export NUMBAROPE_CACHE_DIR=$home/kernels
"run_$platform" "$@"
