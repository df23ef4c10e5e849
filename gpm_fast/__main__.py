import sys

from gpm_fast._cli.main import main

sys.exit(main())
