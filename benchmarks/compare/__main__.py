import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)  # where `compare` and `probes` are

from compare.command import main  # noqa: E402

sys.exit(main())
