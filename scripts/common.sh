# shellcheck shell=bash
# What scripts/quickstart, scripts/test and .ci/run share. Moves to the repository's root.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
unset PYTHONDONTWRITEBYTECODE # uv writes none, and without it vLLM takes minutes to start

step() {
    printf '\n== %s\n' "$*" >&2
}

# Installs those of the Debian packages that are missing.
install_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "There is no apt-get here, so these or their equivalents must be installed: $*" >&2
        return
    fi
    local package missing=() as_root=()
    for package in "$@"; do
        if [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) != installed* ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]})) || return 0
    step "Installing ${missing[*]}"
    ((EUID == 0)) || as_root=(sudo)
    # apt fails instead of waiting for another script's turn to end.
    local in_turn=(flock scripts/common.sh "${as_root[@]}")
    "${in_turn[@]}" apt-get update -q
    "${in_turn[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qy --no-install-recommends "${missing[@]}"
}

install_build_packages() {
    install_packages build-essential ca-certificates cmake ninja-build libcurl4-openssl-dev \
        libffi-dev libjson-c-dev libmsgpack-dev libpcre2-dev libutf8proc-dev libxxhash-dev \
        libyajl-dev "$@"
}

# Sets $python to an interpreter that has a dependency group of pyproject.toml.
use_python_with() {
    python=${FERRULE_TEST_PYTHON:-$PWD/.venv/bin/python}
    [[ -z ${FERRULE_TEST_PYTHON:-} ]] || return 0
    install_packages python3-venv
    step "Installing the Python $1 tools in .venv"
    [[ -x .venv/bin/pip ]] || python3 -m venv .venv
    "$python" -m pip install --quiet uv
    .venv/bin/uv pip install --quiet --python "$python" --group "$1"
}

# Makes pytest run two files at a time, except beside a GPU, most of which a test may take.
test_in_parallel() {
    command -v nvidia-smi >/dev/null ||
        export PYTEST_ADDOPTS="-n 2 --dist loadfile" OMP_NUM_THREADS=1
}

# Installs packages into an environment of a host's own, FOLDER/NAME, and sets $python to its
# interpreter and $uv to the installer, which takes a minute where pip takes many.
#
#     make_host_environment FOLDER NAME PACKAGE...
make_host_environment() {
    local folder=$1 name=$2
    shift 2
    uv=$folder/uv/bin/uv
    python=$folder/$name/bin/python
    install_packages python3-venv
    step "Installing $* in $folder/$name"
    [[ -x $uv ]] || { python3 -m venv "$folder/uv" && "$folder/uv/bin/pip" install -q uv; }
    [[ -x $python ]] || python3 -m venv "$folder/$name"
    "$uv" pip install --quiet --python "$python" "$@"
}

# Builds a preset of CMakePresets.json into build/PRESET.
build() {
    step "Building in build/$1"
    cmake --preset "$1"
    cmake --build --preset "$1"
}

# Runs a command without address randomisation, where that is allowed. Older sanitizers cannot
# start under as much of it as newer kernels use.
with_fixed_addresses() {
    if setarch -R true 2>/dev/null; then
        setarch -R "$@"
    else
        "$@"
    fi
}
