"""What can be shown about a traced graph: its constants, sizes and axes, and who sees a tensor."""
