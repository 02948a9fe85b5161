# Sourced by the scripts here. A version is written as 3.12, or as 3.14t for a free-threaded build.

SUPPORTED=(3.10 3.11 3.12 3.13 3.14 3.14t 3.15)
PYTHONS=${SCALEPROF_PYTHONS:-${XDG_CACHE_HOME:-$HOME/.cache}/scaleprof/pythons}

is_version() { # PYTHON VERSION
    "$1" -c 'import sys; sys.exit("%d.%d%s" % (*sys.version_info[:2], sys.abiflags) != sys.argv[1])' \
        "$2" 2>/dev/null
}

# Installs into a folder from conda-forge, and leaves none if that fails.
conda_install() { # FOLDER MICROMAMBA_ARGUMENT...
    local folder=$1
    shift
    command -v micromamba >/dev/null || return
    micromamba create -q -y -p "$folder" -c conda-forge "$@" >&2 && return
    rm -rf "$folder"
    return 1
}

conda_spec() { # VERSION
    case $1 in
    *t) echo "python=${1%t}.*=*_cp${1/./}" ;;
    3.1[0-2]) echo "python=$1.*=*_cpython" ;;
    *) echo "python=$1.*=*_cp${1/./}" ;;
    esac
}

# Prints the interpreter's path: pyenv's, or else conda-forge's.
find_python() { # VERSION
    local python own=$PYTHONS/$1/bin/python
    for python in "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"${1%t}".*/bin/python "$own"; do
        if is_version "$python" "$1"; then
            echo "$python"
            return
        fi
    done
    conda_install "$PYTHONS/$1" "$(conda_spec "$1")" && is_version "$own" "$1" && echo "$own"
}
