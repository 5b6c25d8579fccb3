"""The figures of docs/performance.md."""

import os

# TRL's trainers would otherwise report each use to the Hugging Face Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
