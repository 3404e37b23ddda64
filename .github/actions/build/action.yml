name: Build gradparity
description: Installs the dependencies and builds the programs. Later jobs of the same commit find both in the caches.
runs:
  using: composite
  steps:
    - uses: actions/cache@v5
      with:
        path: ~/.cache/gradparity/env
        key: env-${{ runner.os }}-${{ runner.arch }}-${{ hashFiles('third_party/conda-packages.txt') }}
    - uses: actions/cache@v5
      with:
        path: ~/.cache/gradparity/ccache
        key: ccache-${{ runner.os }}-${{ runner.arch }}-${{ github.sha }}
        restore-keys: ccache-${{ runner.os }}-${{ runner.arch }}-
    - shell: bash
      run: |
        scripts/gradparity --version
        echo "$HOME/.cache/gradparity/env/bin" >>"$GITHUB_PATH"
