"""The report's figures. Each function gives sheets one column wide, with their numbers."""
