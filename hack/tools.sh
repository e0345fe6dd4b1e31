# shellcheck shell=bash
# Installs the programs that tests and benchmarks need. Source it from the project's root.

# Ordinary users run what is in here, and the checkout may be closed to them.
cache=${SRT_TEST_CACHE:-/var/tmp/srt-runtime-tools-$(id -u)}
mkdir -p "$cache"
if [ ! -O "$cache" ] || [ -L "$cache" ]; then
    echo "$cache is not yours; name another folder in SRT_TEST_CACHE" >&2
    exit 1
fi
chmod 755 "$cache"
export SRT_TEST_PATH=$cache/conda/bin
export SRT_TEST_REFERENCE=$cache/reference/node_modules/@anthropic-ai/sandbox-runtime

# Each line of the given lists is "apt PACKAGE [PROGRAM]", "conda PACKAGE", "conda-apart PACKAGE" or
# "npm PACKAGE". An apt package is left out if its PROGRAM is already on the system's PATH from
# elsewhere. The last two kinds stay off SRT_TEST_PATH, where they would hide the system's programs.
install_needs() {
    local kind package program from_apt=() from_conda=() apart=() from_npm=()
    while read -r kind package program; do
        case $kind in
        apt)
            [ -n "$program" ] && PATH=/usr/local/bin:/usr/bin:/usr/sbin command -v "$program" >/dev/null && continue
            dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || from_apt+=("$package")
            ;;
        conda) from_conda+=("$package") ;;
        conda-apart) apart+=("$package") ;;
        npm) from_npm+=("$package") ;;
        esac
    done < <(sort -u "$@")
    [ ${#from_apt[@]} -eq 0 ] || install_from_apt "${from_apt[@]}"
    [ ${#from_conda[@]} -eq 0 ] || install_from_conda conda "${from_conda[@]}"
    [ ${#apart[@]} -eq 0 ] || install_from_conda apart "${apart[@]}"
    [ ${#from_npm[@]} -eq 0 ] || install_from_npm "${from_npm[@]}"
}

install_from_apt() {
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600)
    if ! command -v apt-get >/dev/null; then
        echo "Not a Debian system. Install these yourself, or their tests are passed over: $*" >&2
        return
    fi
    [ "$(id -u)" -eq 0 ] || apt=(sudo "${apt[@]}")
    echo "Installing $*" >&2
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

install_from_conda() {
    local package prefix=$cache/$1 verb=create missing=()
    shift
    for package; do
        grep -qsxF "$package" "$prefix/needs" || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "Without micromamba, the tests that need these are passed over: ${missing[*]}" >&2
        return
    fi
    echo "Installing ${missing[*]}" >&2
    [ ! -d "$prefix/conda-meta" ] || verb=install
    micromamba "$verb" --quiet --yes --prefix "$prefix" --channel conda-forge "${missing[@]}"
    printf '%s\n' "${missing[@]}" >>"$prefix/needs"
}

install_from_npm() {
    [ "$(cat "$cache/npm/needs" 2>/dev/null)" != "$*" ] && [ -x "$SRT_TEST_PATH/node" ] || return 0
    echo "Installing $*" >&2
    PATH=$SRT_TEST_PATH:$PATH npm install --silent --no-fund --no-audit --prefix "$cache/npm" "$@"
    echo "$*" >"$cache/npm/needs"
}

# The npm srt, which needs Node 22.
install_reference() {
    [ ! -d "$SRT_TEST_REFERENCE" ] && [ -x "$SRT_TEST_PATH/node" ] || return 0
    PATH=$SRT_TEST_PATH:$PATH npm install --silent --no-fund --no-audit --prefix "$cache/reference" \
        @anthropic-ai/sandbox-runtime@0.0.84
}

# Copies the programs of a cargo profile's folder to where any user can run them, until we exit.
stage_binaries() {
    local built=${CARGO_TARGET_DIR:-target}/$1
    SRT_TEST_BIN=$(mktemp -d "$cache/bin.XXXXXX")
    export SRT_TEST_BIN
    trap 'rm -rf "$SRT_TEST_BIN"' EXIT
    chmod 755 "$SRT_TEST_BIN"
    find "$built" -maxdepth 1 -type f -perm -u+x -exec install -m 755 -t "$SRT_TEST_BIN" {} +
}

# Puts the optimised product in place of the one that was staged.
stage_release() {
    cargo build --locked --release
    install -m 755 -t "$SRT_TEST_BIN" "${CARGO_TARGET_DIR:-target}"/release/{srt,srt-runtime}
}
