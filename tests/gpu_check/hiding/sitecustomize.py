"""Python imports this as it starts. A module that is None cannot be imported or found."""

import os
import sys

sys.modules.update(dict.fromkeys(os.environ["PYKERNELS_HIDDEN_MODULES"].split()))
