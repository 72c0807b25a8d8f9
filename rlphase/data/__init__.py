"""Transitions, the buffers that keep them, the batches that updates see, and demonstrations."""
