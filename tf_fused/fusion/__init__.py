"""Finds attention in a traced graph, and replaces it by the op. See docs/architecture.md."""
