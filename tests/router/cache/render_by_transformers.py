"""Reads calls of `apply_chat_template` as JSON, and writes what each renders.

It runs in an environment of its own, which test_rendering.py makes.
"""

import json
import sys
from functools import cache

from transformers import AutoTokenizer

if __name__ == "__main__":
    load = cache(AutoTokenizer.from_pretrained)
    calls = json.load(sys.stdin)
    texts = [load(folder).apply_chat_template(tokenize=False, **call) for folder, call in calls]
    json.dump(texts, sys.stdout)
