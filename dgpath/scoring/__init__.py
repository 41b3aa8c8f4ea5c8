"""`dgpath score`: the statistics of a study, for predictions from anywhere."""
