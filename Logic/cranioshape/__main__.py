import sys

from cranioshape.cli import main

sys.exit(main())
