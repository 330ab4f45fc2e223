"""Seeds derived from names, so that no sample depends on the order of other samples."""

import hashlib
import json
import random

# With one bit added for the split, a seed is still exact in JavaScript and in a float column.
SEED_BITS = 52


def derive_seed(*keys: str | int) -> int:
    digest = hashlib.blake2b(json.dumps(keys).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> (64 - SEED_BITS)


def create_rng(*keys: str | int) -> random.Random:
    return random.Random(derive_seed(*keys))
