"""Metric losses, one to a file."""

PLUGINS = {
    "triplet": "triplet:SemiHardTriplet",
    "contrastive": "contrastive:Contrastive",
    "supcon": "supcon:SupCon",
}
