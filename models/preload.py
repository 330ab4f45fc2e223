"""Importing this module imports torch and transformers with the garbage collector paused.

They create a million long-lived objects, which the collector would otherwise scan repeatedly.
"""

import gc

_was_enabled = gc.isenabled()
gc.disable()
try:
    import transformers.modeling_utils
    import transformers.models.auto.modeling_auto
    import transformers.models.auto.tokenization_auto  # noqa: F401
finally:
    if _was_enabled:
        gc.enable()
