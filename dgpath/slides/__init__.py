"""Read slides, find tissue, and write and read the patch store."""
