"""The agent: the program that runs on a device to build, run and time engines.

The host sends this package's source over stdin, so it must use relative imports and import nothing else from
bench. It must work with Python 3.6 and numpy 1.13, which are the versions on a Jetson TX2.
"""
