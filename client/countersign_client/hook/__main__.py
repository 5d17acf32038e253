import sys

from countersign_client.hook.command import main

sys.exit(main())
