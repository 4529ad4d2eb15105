"""Steering inside stock vLLM. Its entry point is `plugin.register`."""
