"""Checks sublace on every type of model in transformers and every type of adapter in peft."""

import os

# Some models would otherwise look for kernels to download.
os.environ.setdefault("HF_HUB_OFFLINE", "1")
