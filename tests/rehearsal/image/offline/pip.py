"""Takes pip's place, so that a rehearsal needs no index and leaves the test environment as it is."""

import os
import sys

if __name__ == "__main__" and "--target" in sys.argv:
    sys.exit(int(os.environ.get("REHEARSAL_PIP_EXIT", "0")))
