"""Watches and edits a graph that is being traced.

All that the rewriter needs of TensorFlow's private API is in `private` and `bodies`.
"""
