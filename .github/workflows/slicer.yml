# Runs the extension in the real application: the first click, both panels and the batch scripts.
name: Slicer

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  application:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, package: linux }
          - { runner: windows-2025, package: win }
          - { runner: macos-15, package: macosx } # Apple silicon
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - name: Provide a display and software OpenGL
        uses: pyvista/setup-headless-display-action@v4.2
        with:
          qt: true

      - name: Download Slicer's stable release
        env:
          URL: https://download.slicer.org/download?os=${{ matrix.package }}&stability=release
        run: curl --fail --location --retry 3 --output "$RUNNER_TEMP/slicer-package" "$URL"

      - name: Install Slicer on Linux
        if: runner.os == 'Linux'
        working-directory: ${{ runner.temp }}
        run: |
          sudo apt-get update
          sudo apt-get install --yes libglu1-mesa libpulse-mainloop-glib0 libnss3 libasound2t64 qt5dxcb-plugin
          mkdir slicer
          tar --extract --file slicer-package --directory slicer --strip-components 1
          echo "SLICER=$PWD/slicer/Slicer" >> "$GITHUB_ENV"

      - name: Install Slicer on Windows
        if: runner.os == 'Windows'
        working-directory: ${{ runner.temp }}
        shell: pwsh
        run: |
          Rename-Item slicer-package slicer-package.exe
          Start-Process .\slicer-package.exe -ArgumentList '/S', '/D=C:\Slicer' -Wait
          Add-Content $env:GITHUB_ENV 'SLICER=C:/Slicer/Slicer.exe'

      - name: Install Slicer on macOS
        if: runner.os == 'macOS'
        working-directory: ${{ runner.temp }}
        run: |
          arch -x86_64 /usr/bin/true || sudo softwareupdate --install-rosetta --agree-to-license
          mv slicer-package slicer.dmg
          PAGER="cat" hdiutil attach -nobrowse -readonly -mountpoint "$PWD/image" slicer.dmg <<< Y
          ditto image/Slicer.app Slicer.app
          echo "SLICER=$PWD/Slicer.app/Contents/MacOS/Slicer" >> "$GITHUB_ENV"

      - name: Install the packages by a first click, and run both self-tests through their panels
        timeout-minutes: 30
        run: |
          mkdir results
          for module in TRACE ImplantCompletion; do
            "$SLICER" --no-splash --additional-module-paths "$GITHUB_WORKSPACE/$module" --exit-after-startup \
              --python-script "$GITHUB_WORKSPACE/Testing/support/self_test_runner.py" \
              -- "$module" "$GITHUB_WORKSPACE/results" 2>&1 | tee "results/$module.log"
            # Slicer only prints what a signal's handler raises, and exits with 0 if a script is missing.
            if grep Traceback "results/$module.log"; then exit 1; fi
            test -s "results/$module-passed.png"
          done

      - name: Run the batch scripts
        if: ${{ !cancelled() }}
        timeout-minutes: 20
        run: |
          mkdir -p results && cd results
          slicer=("$SLICER" --no-splash --no-main-window --exit-after-startup)
          run_batch() {
            "${slicer[@]}" --python-script "$GITHUB_WORKSPACE/$1/Resources/Batch/batch_$2.py" -- "${@:3}" 2>&1 |
              tee -a batch.log
          }
          "${slicer[@]}" --additional-module-paths "$GITHUB_WORKSPACE/TRACE" --python-code \
            "import sys; from cranioshape.scene.batch import run_command; sys.exit(run_command('demo', ['--out', 'demo']))" 2>&1 |
            tee batch.log
          run_batch TRACE model demo/scans --out model
          run_batch TRACE rebuild model --exclude head_1
          run_batch TRACE score model demo/scans/head_1.ply --out scores
          run_batch ImplantCompletion implant demo/bones/skull.nrrd --out implant
          ls model/report.html scores/report.html implant/skull/report.html
          status=0
          run_batch TRACE model --no-such-option || status=$?
          test "$status" = 2

      - name: Keep the screenshots, logs and reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: slicer-${{ matrix.package }}
          path: |
            results/*.png
            results/*.log
            results/**/report.html
