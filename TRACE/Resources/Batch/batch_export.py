"""`cranioshape export` within Slicer, with the command's options and exit statuses.

Slicer --no-splash --no-main-window --exit-after-startup --python-script batch_export.py -- --help
"""

import sys
from pathlib import Path

_MODULE_DIRECTORY = Path(__file__).resolve().parents[2]
# The package lies beside an installed module, and in Logic/ in a source checkout.
sys.path[:0] = [
    str(p)
    for p in (_MODULE_DIRECTORY, _MODULE_DIRECTORY.parent / "Logic")
    if (p / "cranioshape").is_dir()
]

from cranioshape.scene.batch import run_command

sys.exit(run_command("export", sys.argv[1:]))
