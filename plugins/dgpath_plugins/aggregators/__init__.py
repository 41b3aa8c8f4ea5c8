"""Aggregators, one to a file."""

PLUGINS = {
    "mean": "mean:MeanSoftmax",
    "confident": "confident:Confident",
    "majority": "majority:Majority",
    "abmil": "abmil:ABMIL",
}
