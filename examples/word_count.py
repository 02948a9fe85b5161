"""A small job with one line of each kind: interpreted, native, system and waiting."""

import os
import random
import time
import zlib
from collections import Counter


def make_text(word_count):
    rng = random.Random(0)
    vocabulary = [f"word{number}" for number in range(5_000)]
    return " ".join(rng.choices(vocabulary, k=word_count))


def checksum(text):
    total = 0
    for letter in text:
        total = (total * 31 + ord(letter)) % 1_000_003
    return total


def upload(payload):
    nonce = os.urandom(20_000_000)
    time.sleep(0.2)  # stands for the network
    return len(payload) + len(nonce)


def main():
    text = make_text(300_000)
    for batch in range(3):
        counts = Counter(text.split())
        payload = zlib.compress(text.encode())
        print(f"batch {batch}: {len(counts)} words, checksum {checksum(text)}")
        upload(payload)


if __name__ == "__main__":
    main()
