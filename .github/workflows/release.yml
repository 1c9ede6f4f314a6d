# Builds the archives and the images of a tag such as v0.2.0, and drafts a release with them and their checksums.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        # A binary needs the C library of the system that built it, or a later one, so Linux builds on an old one.
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-15]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: make release
      - name: Check the version, and run the examples' fixtures with the packed binary
        run: |
          mkdir unpacked dist
          tar -xzf target/pipeline-*.tar.gz -C unpacked --strip-components 1
          test "v$(unpacked/pipeline --version | cut -d' ' -f2)" = "$GITHUB_REF_NAME"
          unpacked/pipeline test unpacked/pipelines/tests/*.yaml
          mv target/pipeline-*.tar.gz* dist/
      - name: Build the image from the same binary
        if: runner.os == 'Linux'
        run: |
          version=${GITHUB_REF_NAME#v}
          archive=pipeline-$version-$(uname -m)-image.tar.gz
          docker build --build-context build=unpacked --tag "pipeline:$version" .
          docker run --rm "pipeline:$version" --version
          docker save "pipeline:$version" | gzip > "dist/$archive"
          (cd dist && shasum -a 256 "$archive" > "$archive.sha256")
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --draft --verify-tag --notes "See CHANGELOG.md in the archive." dist/*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
