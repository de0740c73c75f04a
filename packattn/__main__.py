import sys

from packattn.cli import main

sys.exit(main())
