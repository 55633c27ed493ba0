# This workflow has been linted with actionlint, but has not run.
name: Wheels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist

  demo:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-24.04, wheel: manylinux_2_17_x86_64 }
          - { system: ubuntu-24.04-arm, wheel: manylinux_2_17_aarch64 }
          - { system: windows-2025, wheel: win_amd64 }
          - { system: macos-15, wheel: macosx_11_0_arm64 }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: wheels
      # The runners have no GPU. Windows has Direct3D on the CPU, and macOS a virtual Metal device.
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install -y pocl-opencl-icd
      - run: python -m pip install ./*-${{ matrix.wheel }}.whl
      - run: gingham devices
      - run: gingham demo
        env:
          GINGHAM_HOST: never
