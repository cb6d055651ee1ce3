"""The steps around an engine, from a file's bytes to the inputs, and from the outputs to the answer.

The agent times these functions, and `bench engine` copies the same ones into `run.py`.
"""
