import sys

from ipuverify._cli import main

sys.exit(main())
