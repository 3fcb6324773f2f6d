"""The words of the tiny tokenizer. A word's id is its place in `WORDS`."""

SPECIAL = ("<pad>", "<bos>", "<eos>", "<end>", "<user>", "<assistant>")
PAD, BOS, EOS, END_OF_TURN, USER, ASSISTANT = range(len(SPECIAL))
# 61 is prime, so no block or chunk divides the vocabulary evenly.
WORDS = (*SPECIAL, *(f"w{index}" for index in range(len(SPECIAL), 61)))
ORDINARY = range(len(SPECIAL), len(WORDS))
