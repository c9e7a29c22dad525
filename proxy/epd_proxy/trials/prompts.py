"""The prompts of trials.

Each is a list of words, and the start of a copy of it. A model goes on copying with near certainty,
so rounding seldom changes its text. And it reads from the prompt's first blocks, so wrong KV does.
"""

import random

# Most tokenizers have one token for each of these.
_WORDS = """air arm art bag ball bank bed bird boat book box boy bread car cat chair city cloud coat
corn cup day desk dog door egg eye farm field fire fish floor food foot game glass gold grass hair
hand hat head heart hill home horse house ice iron key king lake land leaf light line lion map milk
moon night oil page paper park pen rain river road rock room salt sand sea ship shoe sky snow song
star stone street sun table tea town train tree wall water wheel wind window wood"""
_CUE_WORDS = 12


def copying_prompt(seed: int, words: int, fork_at: int | None = None) -> str:
    chosen = random.Random(seed).choices(_WORDS.split(), k=words)
    if fork_at is not None:
        chosen[fork_at:] = ["and", *reversed(chosen[fork_at + 1 :])]
    return f"List: {' '.join(chosen)}\nThe same list again.\nList: {' '.join(chosen[:_CUE_WORDS])}"
