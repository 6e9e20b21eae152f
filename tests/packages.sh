# shellcheck shell=bash
# Installs Debian packages, for the scripts that set a machine up.

install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "Please install these with your system's package manager, and run this again: $*" >&2
    exit 1
  fi
  local as_root=()
  [ "$(id -u)" = 0 ] || as_root=(sudo)
  echo "Installing $*" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}
