"""Alignment losses, one to a file."""

PLUGINS = {
    "symmetric_kl": "symmetric_kl:SymmetricKL",
    "coral": "coral:CoralLoss",
    "mmd": "mmd:MMDLoss",
}
