"""Run from the repository root, as `python -m benchmarks.NAME`. Results go to results/."""

import os

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
