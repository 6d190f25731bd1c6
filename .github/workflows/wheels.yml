name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: .ci/run

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: dist-source
          path: dist/*.tar.gz

  wheels:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15-intel, macos-15, windows-2025, windows-11-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist-source
          path: dist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install "cibuildwheel>=4,<5"
      - name: Build the wheels from the sdist, and test each
        shell: bash
        run: python -m cibuildwheel dist/*.tar.gz --output-dir wheelhouse
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.os }}
          path: wheelhouse/*.whl

  release:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: [check, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      GH_TOKEN: ${{ github.token }}
      GH_REPO: ${{ github.repository }}
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Check that the tag is the package's version
        run: test -f "dist/knn_native-${GITHUB_REF_NAME#v}.tar.gz"
      - name: Attach the wheels and the sdist to the release
        run: |
          gh release view "$GITHUB_REF_NAME" || gh release create "$GITHUB_REF_NAME" --verify-tag --notes "See CHANGELOG.md."
          gh release upload "$GITHUB_REF_NAME" dist/* --clobber

  # To enable this job, register this workflow and the environment `pypi` as a trusted publisher on PyPI, and set the
  # repository variable PUBLISH_TO_PYPI to true.
  publish:
    if: vars.PUBLISH_TO_PYPI == 'true'
    needs: release
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
