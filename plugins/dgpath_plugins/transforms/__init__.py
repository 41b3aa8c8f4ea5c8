"""Transforms, one to a file."""

PLUGINS = {
    "flips": "flips:Flips",
    "hed": "hed:HED",
    "randstainna": "randstainna:RandStainNA",
    "jitter": "jitter:ColourJitter",
    "macenko": "macenko:Macenko",
    "reinhard": "reinhard:Reinhard",
    "balance": "balance:ColourBalance",
}
