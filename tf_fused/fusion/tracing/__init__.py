"""Watches and edits a graph that is being traced. All use of TensorFlow's private API is here."""
