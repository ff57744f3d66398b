"""The Slicer executable, as far as batch scripts and CTest use it.

As in a fresh Slicer, this process cannot import what Slicer does not bundle. Its worker can.
"""

import argparse
import runpy
import sys
import tempfile
from pathlib import Path

from slicer_host.application import Application

_UNBUNDLED_PACKAGES = (
    "filelock",
    "ftfy",
    "h5py",
    "jinja2",
    "lxml",
    "matplotlib",
    "nibabel",
    "nrrd",
    "python_calamine",
    "safetensors",
    "torch",
    "tqdm",
    "trimesh",
)

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--no-splash", "--no-main-window", "--exit-after-startup"):
    parser.add_argument(flag, action="store_true")
parser.add_argument("--additional-module-paths", nargs="+", default=[])
parser.add_argument("--python-script")
options, script_arguments = parser.parse_known_args()

with tempfile.TemporaryDirectory() as home_directory:
    app = Application(Path(home_directory), not options.no_main_window)
    sys.modules.update(dict.fromkeys(_UNBUNDLED_PACKAGES))
    # The package must be found by the modules and scripts themselves.
    sys.path[:] = [path for path in sys.path if not Path(path, "cranioshape").exists()]
    for directory in options.additional_module_paths:
        app.load_modules(directory)
    if options.python_script:
        sys.argv = [options.python_script, *script_arguments]
        try:
            runpy.run_path(options.python_script, run_name="__main__")
        finally:
            app.close_panels()
            assert not app.dialogs
