"""Patch samplers, one to a file."""

PLUGINS = {
    "otsu": "otsu:Otsu",
    "random": "random:RandomSubset",
    "autoencoder": "autoencoder:AutoencoderFilter",
}
