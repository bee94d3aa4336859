# Sourced by the other scripts. make_venv DIR PIP_ARGUMENTS... installs into DIR, unless it is up to date.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

make_venv() {
  local folder=$1 python=${PYTHON:-python3} stamp
  shift
  stamp="$* $(cksum <pyproject.toml) $PWD"
  [ "$(cat "$folder/.installed" 2>/dev/null)" = "$stamp" ] && return
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "accel-opt needs Python 3.11 or later. Set PYTHON to one." >&2
    return 1
  }
  echo "Installing into $folder ..."
  [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
  "$folder/bin/pip" install --quiet --upgrade "$@"
  echo "$stamp" >"$folder/.installed"
}

# Prints a Python of 3.12 or later, which the newest JAX needs: NEWER_PYTHON, one on PATH, or one of pyenv's.
newer_python() {
  local python
  for python in ${NEWER_PYTHON-} "${PYTHON:-python3}" python3.{12..14} "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))' &>/dev/null && echo "$python" && return
  done
  echo "There is no Python 3.12 or later. Set NEWER_PYTHON to one." >&2
  return 1
}
