# Shared by ./install and ./test, which source it from the repository's root.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# An unreachable third-party source fails the update, but not the install that follows.
apt_update() {
    as_root apt-get update -qq || true
}

apt_install() {
    echo "Installing $*"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 \
        install -qq --no-install-recommends "$@" >/dev/null
}

find_python() {
    for python in python3 python3.14 python3.13 python3.12 python3.11; do
        "$python" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null &&
            return
    done
    return 1
}

has_venv() {
    .venv/bin/python -c 'import pip' 2>/dev/null
}

install_python() {
    if ! has_venv && ! find_python && command -v apt-get >/dev/null; then
        apt_update
        apt_install python3 python3-venv ca-certificates
    fi
}

make_venv() {
    if ! has_venv; then
        if ! find_python; then
            echo "codriver needs Python 3.11 or later, with venv; install it and try again." >&2
            exit 3
        fi
        "$python" -m venv --clear .venv
    fi
    PATH="$PWD/.venv/bin:$PATH"
}

# pip_install STAMP REQUIREMENT: skipped until pyproject.toml changes or the directory moves.
pip_install() {
    stamp="$PWD $(cksum <pyproject.toml)"
    if [ "$(cat ".venv/$1" 2>/dev/null)" != "$stamp" ]; then
        echo "Installing codriver into .venv"
        .venv/bin/python -m pip install --quiet --editable "$2"
        .venv/bin/python -m compileall -q bridge containers prompts sandbox src
        echo "$stamp" >".venv/$1"
    fi
}
