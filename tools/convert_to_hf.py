"""Turn a checkpoint into a Hugging Face model: the same as `largepref export`.

python tools/convert_to_hf.py CHECKPOINT_OR_RUN DIR
"""

import sys

from largepref.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "export")
    main()
