# Sourced by the scripts beside it. Keeps the virtual environment $venv in step with pyproject.toml.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_python() {
    local python
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo "jaxinfer needs Python 3.11 or later; install it, or set PYTHON to its path" >&2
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
