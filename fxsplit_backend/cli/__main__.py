import sys

from fxsplit_backend.cli import main

sys.exit(main())
