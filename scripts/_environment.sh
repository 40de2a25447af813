# Sourced by the scripts beside it. Keeps the virtual environment $venv in step with pyproject.toml.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
minor_versions=11  # $venv gets Python 3.N or later, for the first N here that the machine has

find_python() {
    local minor python candidates=(${preferred_python:-} python3 python3.14 python3.13 python3.12 python3.11 python)
    candidates+=("${PYENV_ROOT:-${HOME:-}/.pyenv}"/versions/*/bin/python)
    [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
    for minor in $minor_versions; do
        for python in "${candidates[@]}"; do
            if "$python" -c "import ensurepip, sys; sys.exit(sys.version_info < (3, $minor))" 2>/dev/null; then
                echo "$python"
                return
            fi
        done
    done
    echo "$venv needs Python 3.$minor or later with its venv package; install it, or set PYTHON to its path" >&2
    return 1
}

# install_once NAME COMMAND...: runs the command unless it has already succeeded for this pyproject.toml.
install_once() {
    local stamp="$venv/installed-$1" wanted python
    wanted="$root $(cksum <"$root/pyproject.toml")"
    shift
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    if [ ! -x "$venv/bin/pip" ]; then
        python=$(find_python)
        "$python" -m venv "$venv" >&2
    fi
    echo "Installing into $venv; later runs skip this" >&2
    "$@" >&2
    echo "$wanted" >"$stamp"
}

pip_install() {
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

has_compiler() {
    local name
    [ -z "${CXX:-}" ] || return 0
    for name in c++ g++ clang++; do
        "$name" -std=c++17 -include optional -E -x c++ /dev/null && return
    done
    return 1
} >/dev/null 2>&1

install_jaxinfer() {
    local extras=parquet,serve gpus
    venv=${JAXINFER_VENV:-$root/.venv}
    if gpus=$(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null); then
        # CUDA 13 needs driver 580 and compute capability 7.5.
        extras+=$(echo "$gpus" | awk -F, 'NF && NR == 1 { print ($1 + 0 >= 580 && $2 + 0 >= 7.5) ? ",cuda13" : ",cuda12" }')
        minor_versions="12 11"  # the JAX of Python 3.11 is too old for the Mosaic GPU kernels
    fi
    has_compiler || extras+=,compiler
    install_once "$extras" pip_install --editable "$root[$extras]"
}
