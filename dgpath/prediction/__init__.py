"""A saved model on new slides, patches or features."""
