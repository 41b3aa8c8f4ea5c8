"""Random streams named by what they are for, so that no draw depends on what was drawn before."""

import hashlib

import numpy as np


def derive_seed(*names: object) -> int:
    """A 32-bit seed that depends on ``names`` alone."""
    return int.from_bytes(hashlib.blake2s(repr(names).encode(), digest_size=4).digest())


def stream(*names: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*names))
