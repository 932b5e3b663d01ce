"""Draws of a rounding error. Equal numbers round alike, so the draw is a hash of the number."""

import functools

import numpy as np

from ipuverify._budget.formats import Array

MOST = 32


@functools.cache
def _signs() -> Array:
    return 2 * np.random.default_rng(0).integers(2, size=(MOST, 1 << 16), dtype=np.int8) - 1


def _hashed(bits: Array) -> Array:
    """Two rounds of multiplicative hashing, since many keys end in a run of zero bits."""
    bits = bits * np.uint32(0x9E3779B1)
    bits ^= bits >> np.uint32(15)
    bits *= np.uint32(0x85EBCA6B)
    return bits >> np.uint32(16)


def draw(key: Array, variance: Array, count: int, stochastic: bool = False) -> Array:
    """[count, *shape] errors of one standard deviation each. Opposite keys get opposite signs.

    Stochastic rounding takes equal numbers apart, and so does every other draw of it. The rest
    stand for the ops that round to nearest all the same.
    """
    key = np.asarray(key, np.float32)
    bits = np.abs(key).reshape(-1).view(np.uint32)
    signs = _signs()[:count].take(_hashed(bits), 1)
    if stochastic:
        places = np.arange(bits.size, dtype=np.uint32) * np.uint32(0x27D4EB2F)
        signs[1::2] = _signs()[1:count:2].take(_hashed(bits ^ places), 1)
    size = np.copysign(np.sqrt(variance).astype(np.float32), key)
    return signs.reshape(count, *key.shape) * size


def affordable(value: Array, cost: float = 0.0) -> int:
    """How many samples to keep of a tensor, given the multiplications that each one costs.

    In a large tensor the many rows stand in for more samples, unless its values repeat.
    """
    load = max(value.size, cost / 2**11)
    if load <= 2**18:
        return MOST if load <= 2**12 else 16
    if value.size <= 2**24 and 0 < _distinct(value) <= 32:
        return 16
    return max(2, int(2**22 / load))


def _distinct(value: Array) -> int:
    """Among the first elements, zeros aside."""
    first = value.flat[:256]
    return len(np.unique(np.abs(first[first != 0])))
