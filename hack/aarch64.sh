# shellcheck shell=sh
# Puts on PATH a Rust that builds for 64-bit Arm Linux. Source it from the project's root. It needs micromamba.
#
# A standard library fits only its own compiler, so both come from conda-forge.
version=1.94.0
target=aarch64-unknown-linux-gnu
folder=${CARGO_TARGET_DIR:-$PWD/target}/aarch64
toolchain=$folder/rust-$version

[ -d "$toolchain/lib/rustlib/$target" ] ||
	micromamba create --quiet --yes --no-deps --prefix "$toolchain" --channel conda-forge \
		"rust=$version" "rust-std-$(uname -m)-unknown-linux-gnu=$version" "rust-std-$target=$version"

export PATH="$toolchain/bin:$PATH" CARGO_BUILD_TARGET="$target" CARGO_TARGET_DIR="$folder"
