"""An OpenAI-compatible server that steers each request on its own, and its two engines."""
