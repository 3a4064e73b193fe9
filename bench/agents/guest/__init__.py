"""The agents themselves. This package runs inside the sandboxes."""
