import sys

from stopline.app.cli.main import main

sys.exit(main())
