# Sourced by the other scripts. make_venv DIR PIP_ARGUMENTS... installs into DIR, unless it is up to date.
# It uses the program that $UV names, if any, and else pip.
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
  [ -x "$folder/bin/python" ] || "$python" -m venv --without-pip "$folder"
  # uv takes a fifth of pip's time, but does not read pip's settings, which may name the only index within reach.
  if [ -z "${UV-}" ] || ! "$UV" pip install --python "$folder/bin/python" --quiet --upgrade "$@"; then
    [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
    "$folder/bin/pip" install --quiet --upgrade "$@"
  fi
  echo "$stamp" >"$folder/.installed"
}

# Prints python3; or the system's, if that has the same version and python3 lacks its profile-guided optimization.
# pyenv builds without it, and the tests then take a seventh longer.
quickest_python() {
  local version='import ensurepip, sys; print(sys.version_info[:2])'
  local optimized='import sys, sysconfig; sys.exit("optimizations" not in sysconfig.get_config_var("CONFIG_ARGS"))'
  if ! python3 -c "$optimized" && [ "$(/usr/bin/python3 -c "$version" 2>&1)" = "$(python3 -c "$version")" ]; then
    echo /usr/bin/python3
  else
    echo python3
  fi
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
