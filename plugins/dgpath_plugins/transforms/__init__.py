"""Transforms, one to a file."""

PLUGINS = {
    "flips": "flips:Flips",
    "affine": "affine:Affine",
    "blur": "blur:Blur",
    "hed": "hed:HED",
    "randstainna": "randstainna:RandStainNA",
    "jitter": "jitter:ColourJitter",
    "macenko": "macenko:Macenko",
    "reinhard": "reinhard:Reinhard",
    "balance": "balance:ColourBalance",
}
