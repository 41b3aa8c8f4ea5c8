"""Run independent jobs on this machine or on a cluster."""
