"""Steerings in other projects: lm-eval, llama.cpp and the Hub."""
