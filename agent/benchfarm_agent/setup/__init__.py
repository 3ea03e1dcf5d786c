"""What runs on a board to install its agent, over SSH or from a bundle. It needs only the standard library."""
