"""Pretrained models and real text."""

import warnings

# transformers imports this, and in a notebook it asks for a widget that we have no use for.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "IProgress not found")
    import tqdm.auto  # noqa: F401
