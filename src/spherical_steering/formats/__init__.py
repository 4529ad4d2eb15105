"""Reads and writes the files of other tools: sparse autoencoders and control vectors."""
