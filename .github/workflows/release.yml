name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-15-intel, target: x86_64-apple-darwin }
          - { runner: macos-15, target: aarch64-apple-darwin }
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with: { node-version: 22 }
      - uses: astral-sh/setup-uv@v6
      - name: Build for glibc 2.28, and package
        if: runner.os == 'Linux'
        run: |
          uvx --with ziglang cargo-zigbuild zigbuild --locked --release --target "$TARGET.2.28"
          hack/package --binaries "target/$TARGET/release" out
      - name: Build and package
        if: runner.os == 'macOS'
        run: |
          cargo build --locked --release
          hack/package-bindings target/release out
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: out
