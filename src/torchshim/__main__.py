import sys

from torchshim.cli import main

sys.exit(main())
