"""The only part that imports DeepSpeed: ranks, their config, and the training and inference engines."""

import logging
import os

# DeepSpeed warns as it is imported and set up, about nothing that a user can act on. It resets its logger's level on
# import, but leaves a filter alone.
if not os.environ.get("LARGEPREF_DEBUG"):
    logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)
