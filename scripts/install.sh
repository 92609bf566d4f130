#!/bin/sh
# Usage: install.sh VENV PIP_ARGUMENTS...
# Installs into VENV, which it creates if need be, at the versions in constraints.txt.
set -eu
venv=$1
shift
pins=$(dirname "$0")/../constraints.txt

if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=
    for candidate in "${PYTHON:-python3.11}" "${PYTHON:-python3}"; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            python=$candidate
            break
        fi
    done
    if [ -z "$python" ]; then
        echo "Python 3.11 or later was not found. Install it, or name it: make demo PYTHON=/path/to/python" >&2
        exit 2
    fi
    "$python" -m venv "$venv"
fi

install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --constraint "$pins" "$@" >&2
}

echo "Installing pinned versions into $venv. The first time, this takes a minute or two." >&2

# On Linux, plain torch is the CUDA build, of several GB. Without a GPU, look for the CPU build first:
# wherever pip already looks, and then at PyTorch's own index.
if [ "$(uname -s)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 \
    && ! "$venv/bin/python" -m pip show torch >/dev/null 2>&1; then
    torch=$(grep '^torch==' "$pins")+cpu
    install --no-deps "$torch" 2>/dev/null \
        || install --no-deps --retries 1 --timeout 20 --index-url https://download.pytorch.org/whl/cpu "$torch" 2>/dev/null \
        || echo "The CPU build of torch is out of reach, so the much larger default build is used." >&2
fi

install "$@"
