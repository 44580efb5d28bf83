# shellcheck shell=bash
# Sourced by the other scripts.

# What the library and the programs are built from.
# shellcheck disable=SC2034
build_packages=(g++ cmake ninja-build libeigen3-dev libfmt-dev nlohmann-json3-dev libcli11-dev libpcre2-dev
  libutf8proc-dev libxxhash-dev libstb-dev libexif-dev zlib1g-dev libopenmpi-dev openmpi-bin 'libdnnl-dev?')

# Installs those of the named Debian or Ubuntu packages that are missing, after printing their names. A name that ends in
# "?" is optional, and is skipped where the distribution lacks it. Failing to install is not an error: a user
# without root may have the packages from conda or a prefix of their own.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu, so install the equivalents of these yourself: ${*%\?}" >&2
    return
  fi
  local name missing=() requested=() as_root=()
  for name in "$@"; do
    if [[ $(dpkg-query -W -f='${db:Status-Status}\n' "${name%\?}" 2>/dev/null) != installed* ]]; then
      missing+=("$name")
    fi
  done
  ((${#missing[@]} > 0)) || return 0

  echo "Installing missing packages with apt-get: ${missing[*]%\?}"
  ((EUID == 0)) || as_root=(sudo)
  if ((EUID == 0)) || command -v sudo >/dev/null; then
    "${as_root[@]}" apt-get update -qq || echo "Some package lists did not update; using the cached lists." >&2
    for name in "${missing[@]}"; do
      if [[ $name != *\? ]] || apt-cache show "${name%\?}" >/dev/null 2>&1; then requested+=("${name%\?}"); fi
    done
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${requested[@]}" &&
      return
  fi
  echo "They were not installed. Continuing, in case you have them from elsewhere." >&2
  echo "If that fails, run as root: apt-get install ${missing[*]%\?}" >&2
}
