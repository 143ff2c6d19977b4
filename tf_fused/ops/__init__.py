"""The native ops: one module each, with its call and its registered gradient."""
